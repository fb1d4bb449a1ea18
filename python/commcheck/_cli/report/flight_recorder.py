"""Which calls had finished, from the dumps of torch's Flight Recorder.

NCCL's calls end on the GPU, where a rank's own record may not have seen it.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import json
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from commcheck._status import Certainty, RankRecord, RecordedCall, Wait, job_model

# TORCH_FR_DUMP_TEMP_FILE gives the name, and torch appends the rank.
_DUMP = re.compile(r".*(?:trace|dump|fr|flight|rank).*?(\d+)(?:\.json|\.pkl|\.pickle)?", re.I)
_FOLDERS = re.compile(r".*(trace|dump|flight|nccl).*|fr", re.I)
_LARGEST = 256 << 20
_LAUNCH = 60.0  # the longest from a call to its launch, as where NCCL first has to connect


def with_dumps(records: Mapping[int, RankRecord], folders: Iterable[Path]) -> dict[int, RankRecord]:
    result, members = dict(records), _members(records)
    for rank, path in _candidates(folders):
        if rank in result and result[rank].calls:
            with contextlib.suppress(Exception):  # unpickling another file can raise anything
                result[rank] = _with_dump(result[rank], _load(path)["entries"], members)
    return result


def _candidates(folders: Iterable[Path]) -> Iterator[tuple[int, Path]]:
    for folder in folders:
        with contextlib.suppress(OSError):
            inner = [each for each in folder.iterdir() if _FOLDERS.fullmatch(each.name)]
            for path in [*folder.iterdir(), *(p for d in inner if d.is_dir() for p in d.iterdir())]:
                found = _DUMP.fullmatch(path.name)
                if found and path.name != f"rank-{found[1]}.json" and path.is_file():
                    yield int(found[1]), path


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a dump holds only plain data")


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(1)
        if start not in (b"{", pickle.PROTO) or os.fstat(file.fileno()).st_size > _LARGEST:
            raise ValueError("not a dump")
        data = start + file.read()
    return json.loads(data) if start == b"{" else _PlainData(io.BytesIO(data)).load()


def _members(records: Mapping[int, RankRecord]) -> dict[str, list[int]]:
    """The ranks that are known to take part in each sequence."""
    members: dict[str, set[int]] = {}
    for rank, record in records.items():
        counted = record.status.answer.get("counts", {}).values()
        for name in {*(call.sequence for call in record.calls), *(n for c in counted for n in c)}:
            members.setdefault(name, set()).add(rank)
    return {name: sorted(ranks) for name, ranks in members.items()}


def _with_dump(
    record: RankRecord, entries: Iterable[Mapping[str, Any]], members: Mapping[str, list[int]]
) -> RankRecord:
    """The two count calls differently, but both time them on this rank's clock.

    So a launch belongs to the last call made before it, and another job's dump fits no call.
    """
    calls, times = list(record.calls), [call.time for call in record.calls]
    finished: dict[int, bool] = {}
    for entry in entries:
        launched = int(entry["time_created_ns"]) / 1e9
        index = bisect.bisect_right(times, launched) - 1
        if index < 0 or launched > times[index] + _LAUNCH or not _fits(calls[index], entry):
            continue
        # Gloo has no events, and retires a call when it ends. NCCL also retires one that failed.
        is_gloo = str(entry.get("profiling_name")).startswith("gloo")
        done = entry.get("state") == "completed" or (is_gloo and bool(entry.get("retired")))
        finished[index] = finished.get(index, True) and done
    for index, done in finished.items():
        if done or calls[index].state != job_model.FINISHED:  # an earlier dump may have said so
            state = job_model.FINISHED if done else job_model.UNFINISHED
            calls[index] = calls[index]._replace(state=state)
    return _with_wait(record._replace(calls=calls), members) if finished else record


def _fits(call: RecordedCall, entry: Mapping[str, Any]) -> bool:
    group, name = call.sequence.partition("-")[0], str(entry["process_group"][0])
    return group == name or (group.startswith("split") and not name.isdecimal())


def _with_wait(record: RankRecord, members: Mapping[str, list[int]]) -> RankRecord:
    """A rank waits for its oldest unfinished call, wherever its program has run on to."""
    status, wait = record.status, record.status.wait
    states = {call[:2]: call.state for call in record.calls}
    if wait and states.get(wait.call[1:]) == job_model.FINISHED:
        wait = None
    counts = status.answer.get("counts", {})
    for call in record.calls:
        numbering = next((name for name, each in counts.items() if call.sequence in each), None)
        if call.state == job_model.UNFINISHED and numbering:
            needs = (
                wait.needs if wait and wait.sequence == call.sequence else members[call.sequence]
            )
            facts = call.title, call.site, record.time - call.time, Certainty.BLOCKED
            wait = Wait(numbering, call.sequence, call.number, needs, *facts)
            break
    answer = status.answer.copy()
    answer["wait"] = wait.pack() if wait else None
    return record._replace(status=status._replace(answer=answer))
