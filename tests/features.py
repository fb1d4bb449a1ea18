"""What the torch under test has. A test skips by these, and never by a version number."""

import pytest
import torch

from commcheck import _torch

GUARD = _torch.allows_guard()


def needs(present, what):
    return pytest.mark.skipif(not present, reason=f"this torch has no {what}")


def dtypes(*names):
    """Those that this torch has."""
    return [getattr(torch, name) for name in names if hasattr(torch, name)]


needs_guard = needs(GUARD, "dispatcher that allows the guard")
