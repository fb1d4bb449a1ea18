"""What every adapter is made of: functions of a framework, and how to read their variables."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeAlias

from commcheck._base import name_exception
from commcheck._guard.model.label import Label
from commcheck._guard.model.sites import is_users
from commcheck._status import findings

Variables: TypeAlias = Mapping[str, Any]
# Gets a frame's variables and the call's first tensor.
LabelReader: TypeAlias = Callable[[Variables, Any], Label | None]


class Adapter:
    def __init__(self, framework: str, package: str, readers: Mapping[str, LabelReader]) -> None:
        """`readers` are by `module:function`, of the functions through which calls pass."""
        self.framework = framework
        self.package = package
        self.readers = readers
        self.off = False

    def reader_for(self, frame: FrameType) -> LabelReader | None:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        for name, reader in self.readers.items():
            owner, _, path = name.partition(":")
            if owner == module and not self.off:
                function = self.attempt(_code_of, owner, path)
                if function is code:
                    return reader
        return None

    def attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """None if the framework is not as expected. Then the adapter stands down."""
        if self.off:
            return None
        try:
            return step(*arguments)
        except Exception as error:
            self.stand_down(error)
            return None

    def stand_down(self, error: Exception) -> None:
        trace = error.__traceback__
        while trace:  # A signal handler raises in whatever code it interrupts.
            if is_users[trace.tb_frame.f_code.co_filename]:
                raise error
            trace = trace.tb_next
        if self.off:
            return
        self.off = True
        release = getattr(sys.modules.get(self.package), "__version__", "")
        text = (
            f"the guard does not understand {self.framework} in {self.package} {release}, and "
            f"checks its calls like any others ({name_exception(error)})"
        )
        findings.warn("unchecked", text, topic=self.framework)


def _code_of(module: str, path: str) -> Any:
    found: Any = sys.modules[module]
    for name in path.split("."):
        found = getattr(found, name)
    return inspect.unwrap(found).__code__


def read_frame(frame: FrameType, reader: Callable[[Variables, Any], Any], tensor: Any) -> Any:
    variables = frame.f_locals
    try:
        return reader(variables, tensor)
    finally:
        # Before Python 3.13 this is a copy, which would keep deleted tensors alive.
        is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and frame.f_trace is None:
            variables.clear()


def own_dict(value: object) -> dict[str, Any]:
    """Without running any code of its class."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def is_readable(frame: FrameType) -> bool:
    """A function that uses `locals()` shares that copy, and would see it change."""
    code = frame.f_code
    uses_copy = not {"locals", "vars", "exec", "eval", "f_locals"}.isdisjoint(code.co_names)
    return not (uses_copy and code.co_flags & inspect.CO_OPTIMIZED)
