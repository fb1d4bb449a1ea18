"""TCP links between hosts. csrc/links/*.h documents each method."""

from collections.abc import Sequence
from typing import Any

from commcheck._native.host import SegmentRounds

class Tree:
    def __init__(self, parent: int, children: Sequence[int], patience: float, /) -> None: ...
    def decided(self) -> int:
        """The number of the latest round whose verdict has come."""
    def close(self) -> None: ...
    def closed(self) -> bool: ...
    def failure(self) -> str: ...
    def wait_closed(self) -> None: ...

class TreeRounds:
    def __init__(
        self, host: SegmentRounds | None, tree: Tree | None, local: Sequence[int], /
    ) -> None: ...
    def meet(
        self,
        number: int,
        signature: bytes,
        payload: bytes,
        site: bytes,
        source: int,
        failed: bool,
        /,
    ) -> list[bytes] | None:
        """Posts, waits for a moment, and returns `payloads()`."""
    def wait(self, seconds: float, /) -> bool: ...
    def payloads(self) -> list[bytes] | None:
        """None unless this round's verdict has come, and all ranks agree."""
    def latest(self) -> tuple[int, list[bytes]]: ...

class Flow:
    def __init__(
        self, hops: Sequence[tuple[int, Sequence[int], Sequence[Any], int]], /
    ) -> None: ...
    def pump(self, seconds: float, /) -> bool: ...
    def digests(self) -> list[list[int]]: ...
