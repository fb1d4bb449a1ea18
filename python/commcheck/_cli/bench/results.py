"""The results of a run. The field names here are the JSON format, so they may only be added to."""

import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from commcheck._cli.bench.catalog import COLLECTIVES
from commcheck._cli.bench.findings import BenchFinding, exit_status
from commcheck._cli.bench.latencies import RankSummary
from commcheck._cli.bench.plan import Case
from commcheck._cli.numbers import count_of

FORMAT = "commcheck-bench"
VERSION = 1

Pair = tuple[int, int]  # indices into `Pairs.ends`


@dataclass(frozen=True)
class Member:
    rank: int
    host: str
    pid: int
    device: str
    model: str
    bus_id: str | None = None


@dataclass(frozen=True)
class BenchJob:
    launcher: str
    backend: str
    checked_route: str | None
    versions: dict[str, str]
    members: list[Member]

    def counts(self) -> dict[str, int]:
        return {
            "ranks": len(self.members),
            "hosts": len({member.host for member in self.members}),
            "gpus": sum(member.device != "cpu" for member in self.members),
        }

    def describe(self) -> list[str]:
        counts = self.counts()
        devices = "0 GPUs (device: cpu)"
        if counts["gpus"]:
            models = ", ".join(sorted({member.model for member in self.members}))
            devices = f"{count_of(counts['gpus'], 'GPU')} ({models})"
        checked = f"; checked calls: {self.checked_route}" if self.checked_route else ""
        return [
            f"{count_of(counts['ranks'], 'rank')} on {count_of(counts['hosts'], 'host')}, "
            f"{devices}; launcher: {self.launcher}",
            f"route: {self.backend}{checked}",
            ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        ]


@dataclass(frozen=True)
class CaseResult:
    case: Case
    variant: str
    iterations: int
    p25_us: float
    median_us: float
    p99_us: float
    worst_us: float
    mean_us: float
    slowest_rank: int
    algbw_gbs: float
    busbw_gbs: float
    wrong: int | None
    wrong_ranks: list[int]
    corruption_errors: int

    @classmethod
    def of(cls, case: Case, variant: str, ranks: list[RankSummary], verified: bool) -> "CaseResult":
        slowest = max(range(len(ranks)), key=lambda rank: ranks[rank].median)
        return cls(
            case,
            variant,
            ranks[0].iterations,
            max(rank.p25 for rank in ranks),
            ranks[slowest].median,
            max(rank.p99 for rank in ranks),
            max(rank.worst for rank in ranks),
            max(rank.mean for rank in ranks),
            slowest,
            *bandwidths(case, len(ranks), ranks[slowest].median),
            sum(rank.wrong for rank in ranks) if verified else None,
            [index for index, rank in enumerate(ranks) if rank.wrong],
            max(rank.caught for rank in ranks),
        )


def bandwidths(case: Case, ranks: int, microseconds: float) -> tuple[float, float]:
    """Algorithm and bus bandwidth in GB/s, by nccl-tests' formulas."""
    algorithm = case.size_bytes / microseconds / 1e3 if microseconds else 0.0
    return algorithm, algorithm * COLLECTIVES[case.collective].bus_factor(ranks)


@dataclass(frozen=True)
class End:
    name: str
    host: str
    ranks: list[int]


@dataclass
class PairLink:
    """One direction of a pair. The sender and the receiver are indices into `Pairs.ends`."""

    sender: int
    receiver: int
    bandwidth_gbs: float = 0.0
    transfers: int = 0
    wrong: int | None = None
    slow: bool = False


@dataclass
class Pairs:
    between: str
    ends: list[End]
    size_bytes: int
    lanes: int
    """Transfers at once between two ends."""
    usual_gbs: float = 0.0
    links: list[PairLink] = field(default_factory=list)

    @property
    def rounds(self) -> int:
        """In which every pair is tested once each way."""
        return 2 * (len(self.ends) + len(self.ends) % 2 - 1)

    def median_gbs(self) -> float:
        return statistics.median(link.bandwidth_gbs for link in self.links)


@dataclass
class BenchReport:
    started: str
    job: BenchJob
    settings: dict[str, Any]
    notes: list[str]
    pairs: Pairs | None
    results: dict[tuple[Case, str], CaseResult] = field(default_factory=dict)
    findings: list[BenchFinding] = field(default_factory=list)
    elapsed_s: float = 0.0
    ended: bool = False
    cut_short: bool = False

    @property
    def status(self) -> str:
        code = exit_status(self.findings)
        if code in (1, 2):
            return "failed"
        if code:
            return "interrupted"
        return "healthy" if self.ended else "incomplete"

    def headline(self) -> str:
        if self.findings:
            return count_of(len(self.findings), "finding")
        calls = sum(result.iterations for result in self.results.values())
        done = [count_of(calls, "timed call")] if self.results else []
        if self.pairs:
            done.append(count_of(len(self.pairs.links) // 2, "pair"))
        outcome = "no wrong data" if self.settings["check"] else "data not verified (-c 0)"
        return f"{' and '.join(done)} in {self.elapsed_s:.1f} s, {outcome}"

    def by_series(self) -> dict[str, list[CaseResult]]:
        series = defaultdict(list)
        for result in self.results.values():
            series[result.case.series].append(result)
        return series

    def to_json(self) -> str:
        results = [asdict(result) for result in self.results.values()]
        document = {
            "format": FORMAT,
            "version": VERSION,
            "status": self.status,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
            "started": self.started,
            "elapsed_s": round(self.elapsed_s, 3),
            "job": self.job.counts() | asdict(self.job),
            "settings": self.settings,
            "results": [result.pop("case") | result for result in results],
            "pairs": self.pairs and asdict(self.pairs),
        }
        return json.dumps(document, indent=1) + "\n"
