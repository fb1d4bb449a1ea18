"""What the guard of this process has been asked to do."""

from dataclasses import dataclass


@dataclass(slots=True)
class Modes:
    strict: bool = False
    data: bool = False


modes = Modes()
