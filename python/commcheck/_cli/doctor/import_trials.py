"""Imports modules in fresh processes, and narrows a crash or a hang down to its cause."""

import contextlib
import math
from dataclasses import dataclass

from commcheck._base import clock
from commcheck._cli.doctor.children import Probe, ProbeServer
from commcheck._cli.doctor.deadline import RunDeadline
from commcheck._cli.doctor.facts import ProbeFault, Section


@dataclass
class ImportTrial:
    modules: list[str]
    probe: Probe

    def imported(self) -> int:
        return int(self.probe.facts().get("imported", 0))

    def reached(self) -> list[str]:
        """The modules up to and including the one being imported."""
        return self.modules[: self.imported() + 1]


class ImportSearch:
    def __init__(self, server: ProbeServer, deadline: RunDeadline, modules: list[str]) -> None:
        self.facts: Section = {"failures": [], "libraries": {}, "starts_cuda": None}
        """Kept up to date, so that a search cut short still reports what it knows."""
        self._server = server
        self._deadline = deadline
        self._modules = modules
        self._stall = deadline.remaining / 4

    def run(self) -> None:
        modules = self._modules
        while modules and (failure := self._examine(modules, given=True)):
            if self._deadline.expired:
                return
            modules = [name for name in modules if name != failure["modules"][-1]]
        # The reverse puts every pair in its other order.
        if len(modules) > 1 and not self.facts["failures"]:
            self._examine(modules[::-1], given=False)

    def _examine(self, modules: list[str], given: bool) -> Section | None:
        trial = self._start(modules)
        while fault := self._settle(trial):
            self._note_loads(trial)
            stuck_at = trial.imported()
            failure = {"modules": trial.reached(), "fault": fault, "given": given}
            self.facts["failures"].append(failure)
            self._narrow(failure, at_exit=stuck_at == len(modules))
            if fault["kind"] != "hang" or not self._moves_on(trial, stuck_at):
                return failure
            self.facts["failures"].pop()  # slow, not hung
        self._note_loads(trial)
        return None

    def _narrow(self, failure: Section, at_exit: bool) -> None:
        """Drops every module without which the fault still occurs, then tries the other order."""
        kind, stall = failure["fault"]["kind"], self._stall

        def fails(modules: list[str]) -> bool:
            nonlocal stall
            trial, start = self._start(modules), clock.now()
            fault = self._settle(trial, last_stall=stall)
            trial.probe.stop()
            self._note_loads(trial)
            if self._deadline.expired:
                raise TimeoutError
            if fault is None:
                stall = min(stall, 1 + 3 * (clock.now() - start))
                return False
            return fault["kind"] == kind and trial.reached() == modules

        with contextlib.suppress(TimeoutError):
            last = failure["modules"][-1:]
            if failure["modules"] != last and fails(last):
                failure["modules"] = last
            for name in failure["modules"][: None if at_exit else -1]:
                rest = [other for other in failure["modules"] if other != name]
                if rest and rest != last and fails(rest):
                    failure["modules"] = rest
            failure["smallest"] = True
            if len(failure["modules"]) > 1:
                other = self._start(failure["modules"][-1:] + failure["modules"][:-1])
                if self._settle(other) is None:
                    failure["working_order"] = other.modules
                other.probe.stop()

    def _start(self, modules: list[str]) -> ImportTrial:
        return ImportTrial(modules, self._server.start("imports", modules=modules))

    def _settle(self, trial: ImportTrial, last_stall: float = math.inf) -> ProbeFault | None:
        """Waits until the trial ends, or stalls on one module."""
        while not trial.probe.done():
            imported = trial.imported()
            stall = last_stall if imported >= len(trial.modules) - 1 else math.inf
            if not self._moves_on(trial, imported, min(stall, self._stall)):
                break
        return trial.probe.fault()

    def _moves_on(self, trial: ImportTrial, imported: int, at_most: float = math.inf) -> bool:
        return self._deadline.wait_for(
            lambda: trial.probe.done() or trial.imported() > imported, at_most=at_most
        )

    def _note_loads(self, trial: ImportTrial) -> None:
        """Pools all trials: a crash hides the library that caused it from its own trial."""
        found = trial.probe.facts()
        self.facts["libraries"] = found.get("libraries", {}) | self.facts["libraries"]
        self.facts["starts_cuda"] = self.facts["starts_cuda"] or found.get("starts_cuda")
