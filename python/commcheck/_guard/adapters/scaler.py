"""torch's GradScaler: when infinity and NaN are its ordinary overflow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from commcheck._guard.adapters.adapter import Adapter
from commcheck._torch import untraced

ADAPTER = Adapter("GradScaler", "torch", {})


def follow(scaled: Callable[[Any, Any], None], updated: Callable[[], None]) -> None:
    """Of enabled scalers only. `scaled` gets a loss and the scale, each a tensor or not."""

    def after_scale(scaler: Any, outputs: Any = None, *_: Any) -> None:
        scaled(outputs, scaler._scale)

    # A later stage of a pipeline scales the loss, so a scaler that is only updated counts too.
    steps = {
        "__init__": lambda *_: scaled(None, None),
        "scale": after_scale,
        "update": lambda *_: updated(),
    }

    def wrap(method: Any, step: Callable[..., None]) -> Any:
        @untraced
        @functools.wraps(method)
        def call(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(scaler, *args, **kwargs)
            if getattr(scaler, "_enabled", False):
                ADAPTER.attempt(step, scaler, *args)
            return result

        return call

    def cover(kind: Any) -> None:
        for name in steps.keys() & vars(kind).keys():
            setattr(kind, name, wrap(vars(kind)[name], steps[name]))
        for subclass in kind.__subclasses__():
            cover(subclass)

    base: Any = torch.amp.GradScaler
    cover(base)
    base.__init_subclass__ = classmethod(cover)
