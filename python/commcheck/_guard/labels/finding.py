"""Finds, once for each place, where on the stack the labels of its calls can be read."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeAlias

from commcheck._guard.adapters import ADAPTERS, ddp
from commcheck._guard.adapters.adapter import LabelReader, is_readable, read_frame
from commcheck._guard.labels import keys
from commcheck._guard.model.label import OBJECT, Label, named
from commcheck._guard.model.sites import is_users

# Gets a call's first tensor. It must be called on the stack of that call.
Labeller: TypeAlias = Callable[[Any], Label | None]

_OBJECT_CALL = re.compile(r"_?((?:all_gather|gather|broadcast|scatter|send|recv)_object)(_list)?")
_MOST_FRAMES = 60
_MOST_KEYS = 512

_keys: set[Label | None] = set()


def find_labeller(tensor: Any, in_backward: bool = False) -> Labeller | None:
    """For the call that this thread is making, and its repetitions."""
    if ddp.of_bucket(tensor) or in_backward:
        return ddp.of_bucket
    frames = _frames()
    for frame in reversed(frames):  # An outer framework knows the better name.
        for adapter in ADAPTERS:
            if reader := adapter.reader_for(frame):
                return functools.partial(adapter.attempt, _read, frame.f_code, reader)
    for frame in frames[:6]:
        if found := _OBJECT_CALL.fullmatch(frame.f_code.co_name):
            label = named(OBJECT, found[1].replace("recv", "send"))
            return lambda tensor: label
    for frame in filter(is_readable, frames):
        if "bucket" in frame.f_code.co_varnames and read_frame(frame, ddp.of_hook, tensor):
            return functools.partial(_read, frame.f_code, ddp.of_hook)
    for frame in frames:
        if _package(frame) != "torch" and (reader := keys.reader_for(frame, tensor)):
            return functools.partial(_read_key, frame.f_code, reader)
    return None


def key_of_group() -> Label | None:
    """For a group that this thread is making in a loop over names."""
    frames = [each for each in _frames() if _package(each) != "torch"]
    return next(filter(None, map(keys.of_loop, frames)), None)


def _read_key(code: CodeType, reader: LabelReader, tensor: Any) -> Label | None:
    """Each label costs a plan, so a program with ever new keys gets no more of them."""
    label = _read(code, reader, tensor)
    if len(_keys) < _MOST_KEYS:
        _keys.add(label)
    return label if label in _keys else None


def _frames() -> list[FrameType]:
    """Those that make up the call's place, from the innermost to the caller of the user's first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and len(frames) < _MOST_FRAMES:
        if frames or _package(frame) != "commcheck":
            frames.append(frame)
        if len(frames) > 1 and is_users[frames[-2].f_code.co_filename]:
            break
        frame = frame.f_back
    return frames


def _read(code: CodeType, reader: LabelReader, tensor: Any) -> Label | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    label: Label | None = frame and read_frame(frame, reader, tensor)
    return label


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
