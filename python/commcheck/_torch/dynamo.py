"""Keeps torch.compile out of commcheck's functions. torch is never imported here."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_unmarked: list[CodeType] = []


def untraced(function: F) -> F:
    """Makes a call of `function` one graph break, and runs all that it calls uncompiled.

    Unlike `torch.compiler.disable` it adds no frame, and works before torch is imported.
    """
    vars(function)["_torchdynamo_disable"] = True
    _unmarked.append(function.__code__)
    if hasattr(sys.modules.get("torch._C"), "_dynamo"):
        _mark()
    elif _BeforeDynamo not in sys.meta_path:
        sys.meta_path.insert(0, _BeforeDynamo)
    return function


def unseen_by_compiler(function: F) -> F:
    """Like `untraced`, but no graph break: in a graph it must return if `is_compiling()`."""
    del vars(untraced(function))["_torchdynamo_disable"]
    return function


def _mark() -> None:
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    while _unmarked:
        frames.set_code_exec_strategy(_unmarked.pop(), frames._FrameExecStrategy(skip, skip))


class _BeforeDynamo:
    """A finder that finds nothing. It only learns that the compiler is being imported."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "torch._dynamo":
            _mark()
