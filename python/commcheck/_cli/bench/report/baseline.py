"""Reads an earlier run's JSON."""

import json
import statistics
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from commcheck._base import clip
from commcheck._cli.bench.findings import USAGE, Abort
from commcheck._cli.bench.plan import BenchPlan, Case
from commcheck._cli.bench.results import FORMAT, VERSION

_LARGEST_FILE = 256 << 20
# Beyond any real size, time or speed, and narrow enough that no ratio overflows or becomes 0.
_SMALLEST, _LARGEST = 1e-18, 1e18


@dataclass(frozen=True)
class Baseline:
    path: Path
    ranks: int
    backend: str
    median_us: dict[tuple[Case, str], float]
    pair_bytes: int | None
    pair_gbs: float | None
    """The median link. Hosts change between allocations, so links are not matched by name."""

    def require_comparable(self, plan: BenchPlan, ranks: int, backend: str) -> None:
        """A gate that compares nothing, or unlike things, must not pass."""
        if (self.ranks, self.backend) != (ranks, backend):
            raise _refusal(
                self.path,
                f"it was taken with {self.ranks} ranks on {self.backend}, "
                f"but this run has {ranks} on {backend}",
            )
        known = {case for case, _ in self.median_us}
        if known.isdisjoint(plan.cases) and self.pair_bytes != plan.pair_bytes:
            raise _refusal(self.path, "it has none of this run's collectives, types and sizes")


def read_baseline(path: Path) -> Baseline:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise _refusal(path, f"it is over {_LARGEST_FILE >> 20} MiB")
        document = json.loads(data)
    except OSError as error:
        raise _refusal(path, error.strerror or str(error)) from None
    except (ValueError, RecursionError) as error:
        raise _refusal(path, f"it is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _refusal(path, "it was not written by commcheck-bench -J")
    if document.get("version") != VERSION:
        found = document.get("version")
        raise _refusal(path, f"its format version is {found!r}, and this release reads {VERSION}")
    try:
        return _from_document(path, document)
    except KeyError as error:
        raise _refusal(path, f"the field {error} is missing") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(path, f"a field is damaged: {error}") from None


def _from_document(path: Path, document: dict[str, Any]) -> Baseline:
    median_us = {}
    for result in document["results"]:
        if result["iterations"]:
            for name in ("size_bytes", "count"):
                _number(result, name, zero_allowed=True)
            case = Case(**{field.name: result[field.name] for field in fields(Case)})
            median_us[case, result["variant"]] = _number(result, "median_us")
    pair_bytes = pair_gbs = None
    if (pairs := document.get("pairs")) and pairs["links"]:
        pair_bytes = int(_number(pairs, "size_bytes"))
        pair_gbs = statistics.median(_number(link, "bandwidth_gbs") for link in pairs["links"])
    job = document["job"]
    return Baseline(
        path, int(_number(job, "ranks")), job["backend"], median_us, pair_bytes, pair_gbs
    )


def _number(record: dict[str, Any], name: str, zero_allowed: bool = False) -> float:
    value = record[name]
    if type(value) in (int, float) and (
        _SMALLEST <= value <= _LARGEST or (zero_allowed and value == 0)
    ):
        return float(value)
    raise ValueError(f"{name} is {value!r}, not a number from {_SMALLEST:g} to {_LARGEST:g}")


def _refusal(path: Path, cause: str) -> Abort:
    return Abort(USAGE, f"--baseline {clip(str(path), 1000)}: {clip(cause, 400)}")
