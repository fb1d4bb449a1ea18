"""The key under which the program's own frame holds a tensor."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from commcheck._guard.adapters.adapter import (
    LabelReader,
    Variables,
    is_readable,
    own_dict,
    read_frame,
)
from commcheck._guard.model.label import KEY, Label, named

# Any other string may be the program's data, which is never shown.
_NAME = re.compile(r"[\w./@:-]{1,80}")
_LARGEST_DICT = 256
_MOST_VARIABLES = 512


def reader_for(frame: FrameType, tensor: Any) -> LabelReader | None:
    """Searches once for each place, so that a repeated call only has to look."""
    if not is_readable(frame):
        return None
    reader: LabelReader | None = read_frame(
        frame, functools.partial(_search, _loop_variables(frame.f_code, frame.f_lasti)), tensor
    )
    return reader


def of_loop(frame: FrameType) -> Label | None:
    looped = _loop_variables(frame.f_code, frame.f_lasti) if is_readable(frame) else ()
    labels = (read_frame(frame, functools.partial(_of_variable, name), None) for name in looped)
    return next(filter(None, labels), None)


def _search(looped: tuple[str, ...], variables: Variables, tensor: Any) -> LabelReader | None:
    tables = list(_tables(variables))
    for name in looped:  # This also finds a copy, as in `all_reduce(torch.tensor(sums[name]))`.
        if type(key := variables.get(name)) is str:
            is_pair = len(looped) > 1 and name == looped[-2]  # as from `items()`
            if is_pair or any(dict.__contains__(table, key) for _, table in tables):
                return functools.partial(_of_variable, name)
    for path, table in tables:
        if path[-1] != "__dict__" and _key_of(table, tensor) is not None:
            return functools.partial(_of_table, path)
    return None


def _tables(variables: Variables) -> Iterator[tuple[tuple[str, ...], dict[Any, Any]]]:
    """The dicts among the variables and the attributes of `self`. No code of theirs is run."""
    own = own_dict(variables.get("self"))
    yield ("self", "__dict__"), own
    for path, values in (((), variables), (("self",), own)):
        for name, value in list(itertools.islice(values.items(), _MOST_VARIABLES)):
            if issubclass(type(value), dict) and str(name)[:2] != "__":
                yield (*path, name), value


def _of_variable(name: str, variables: Variables, tensor: Any) -> Label | None:
    return _label(variables.get(name))


def _of_table(path: tuple[str, ...], variables: Variables, tensor: Any) -> Label | None:
    table = (own_dict(variables.get("self")) if len(path) > 1 else variables).get(path[-1])
    return _label(_key_of(table, tensor)) if issubclass(type(table), dict) else None


def _key_of(table: Any, tensor: Any) -> object:
    if dict.__len__(table) <= _LARGEST_DICT:
        for key, value in list(dict.items(table)):
            if value is tensor:
                return key
    return None


def _label(key: object) -> Label | None:
    return named(KEY, key) if type(key) is str and _NAME.fullmatch(key) else None


@functools.lru_cache(maxsize=256)
def _loop_variables(code: CodeType, offset: int) -> tuple[str, ...]:
    """The targets of the innermost `for` around an instruction."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    loops = [
        at
        for at, each in enumerate(instructions)
        if each.opname == "FOR_ITER" and each.offset < offset < each.argval
    ]
    names: list[str] = []
    for each in instructions[loops[-1] + 1 :] if loops else ():
        if each.opname == "STORE_FAST_STORE_FAST":
            names += each.argval
        elif each.opname == "STORE_FAST_LOAD_FAST":
            return (*names, each.argval[0])
        elif each.opname in ("STORE_FAST", "STORE_NAME", "STORE_DEREF"):
            names.append(each.argval)
        elif each.opname != "UNPACK_SEQUENCE":
            break
    return tuple(names)
