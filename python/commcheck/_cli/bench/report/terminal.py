"""Lines on standard output, and a progress bar below them when a person is watching."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text


class Terminal:
    def __init__(self, total: float | None) -> None:
        self._console = Console(soft_wrap=True) if sys.stdout.isatty() else None
        # The bar is drawn between measurements only: a drawing thread would disturb them.
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console or Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (self._console or sys.stderr.isatty()),
        )
        self._task = self._progress.add_task("", total=total)
        self._progress.start()

    def print(self, line: str = "", style: str = "") -> None:
        if self._console:
            self._console.print(Text(line, style))
        else:
            print(line, flush=True)

    def advance(self, activity: str, steps: int, completed: float | None) -> None:
        self._progress.update(
            self._task, description=activity, advance=steps, completed=completed, refresh=True
        )

    def close(self) -> None:
        if not self._progress.disable:
            self._progress.stop()
