"""The error family. docs/errors.md says what each error leaves behind."""

from collections.abc import Iterable


class CommCheckError(RuntimeError):
    """A checked call failed.

    Attributes:
        ranks: The global ranks at fault, sorted.
        group_usable: Whether the group accepts further checked calls.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), group_usable: bool = True) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(set(ranks)))
        self.group_usable = group_usable

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "commcheck"  # tracebacks and pickles use the public name


CommCheckError.__module__ = "commcheck"


class MismatchError(CommCheckError):
    """Ranks disagree on the call, root, tag, dtype, shape or value."""


class CorruptionError(CommCheckError):
    """Bytes changed between the sender and a receiver."""


class RankError(CommCheckError):
    """A rank failed locally. On that rank, its own exception is `__cause__`."""


class SharedDirError(CommCheckError):
    """A directory is not shared by all ranks."""


class MissingRankError(CommCheckError):
    """Ranks are late or dead, or the store is unreachable."""

    def __init__(self, message: str, ranks: Iterable[int] = (), group_usable: bool = False) -> None:
        super().__init__(message, ranks, group_usable)
