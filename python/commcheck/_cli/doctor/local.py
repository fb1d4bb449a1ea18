"""Starts this rank's probes, all at once, and reads their facts."""

import os
from typing import Any, cast

from commcheck._base import Deadline, start_thread
from commcheck._cli.doctor.children import Probe, ProbeServer
from commcheck._cli.doctor.deadline import RunDeadline
from commcheck._cli.doctor.facts import Facts, ProbeFault
from commcheck._cli.doctor.import_trials import ImportSearch
from commcheck._cli.doctor.interfaces import COMM_ID, comm_id_host
from commcheck._cli.doctor.options import DoctorOptions

_SHORTEST_HANG = 1.5  # a step that began just before the deadline is not to blame


class LocalProbes:
    def __init__(self, me: Facts, options: DoctorOptions, deadline: RunDeadline) -> None:
        self._deadline = deadline
        self.with_torch = ProbeServer(deadline, preload="torch")
        self.plain = ProbeServer(deadline)
        launch = me["launch"]
        local_rank = me["rank"] if launch["local_rank"] is None else launch["local_rank"]
        self._probes = [
            self.plain.start("system"),
            self.plain.start("environment"),
            self.plain.start("network"),
            self.with_torch.start("build"),
            self.with_torch.start(
                "gpu",
                local_rank=local_rank,
                every_device=launch["size"] == 1,
                exercise=options.backend != "gloo" or launch["size"] == 1,
            ),
        ]
        if host := comm_id_host(me["settings"].get(COMM_ID, "")):
            self._probes.append(self.plain.start("resolve", name=host))
        self._directories = {
            path: self.plain.start("directory", path=path, name=marker_name(me["id"]))
            for path in options.directories
        }
        # One rank a host is enough, and imports are slow.
        modules = [] if launch["local_rank"] else options.modules
        self._imports = ImportSearch(self.plain, deadline, modules)
        self._importer = start_thread(self._imports.run)

    def wait(self) -> None:
        def finished() -> bool:
            writers = self._directories.values()
            return (
                all(probe.done() for probe in self._probes)
                and all(probe.done() or _holds_marker(probe) for probe in writers)
                and not self._importer.is_alive()
            )

        self._deadline.wait_for(finished)
        self._importer.join(0.2)

    def facts(self, count_hangs: bool = True) -> Facts:
        faults: dict[str, ProbeFault] = {}
        by_name = {probe.name: probe for probe in self._probes}
        by_name |= {f"dir {p}": w for p, w in self._directories.items() if not _holds_marker(w)}
        for name, probe in by_name.items():
            if (count_hangs or probe.done()) and (fault := probe.fault()):
                if fault["kind"] == "hang" and probe.quiet_for() < _SHORTEST_HANG:
                    fault["kind"] = "no-time"
                faults[name] = fault
        sections: dict[str, Any] = {probe.name: probe.facts() for probe in self._probes}
        sections["directories"] = {path: w.facts() for path, w in self._directories.items()}
        return cast(Facts, sections | {"imports": self._imports.facts, "faults": faults})

    def find_unshared(self, writers: dict[str, str], seconds: float) -> dict[str, str]:
        """Of `writers` (directory: process id), those whose file this rank cannot see."""
        lookers = {
            path: self.plain.start("marker", path=os.path.join(path, marker_name(writer)))
            for path, writer in writers.items()
            if path in self._directories and _holds_marker(self._directories[path])
        }
        Deadline(seconds).poll(lambda: all(p.done() for p in lookers.values()), longest_pause=0.1)
        return {path: writers[path] for path, probe in lookers.items() if not probe.facts()}

    def close(self) -> None:
        self.with_torch.hang_up()
        self.plain.close()
        self.with_torch.close(seconds=0.1)


def marker_name(member_id: str) -> str:
    return f".commcheck-doctor-{member_id}"


def _holds_marker(writer: Probe) -> bool:
    return bool(writer.facts().get("written"))
