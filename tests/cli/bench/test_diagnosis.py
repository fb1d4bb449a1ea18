"""Verdicts from heartbeats, for jobs too large to start."""

from commcheck._cli.bench.heartbeat import IN_CALL, WAITING, Heartbeat
from commcheck._cli.bench.launch.diagnosis import HeartbeatMonitor

RANKS, TIMEOUT = 1024, 10


def verdict(describe, seconds=30):
    """`describe(rank, second)` gives the rank's step and state."""
    monitor = HeartbeatMonitor(RANKS, "Slurm", TIMEOUT, grace=2)
    for second in range(seconds):
        beats = {}
        for rank in range(RANKS):
            step, state = describe(rank, second)
            beats[rank] = Heartbeat(second, f"node{rank // 8}", step, "all_reduce", state)
        if ending := monitor.observe(second, beats):
            (finding,) = ending.findings
            return second, finding
    return None


def test_the_rank_stuck_in_an_earlier_call_is_named_by_the_time_out():
    second, finding = verdict(lambda rank, _: (4 if rank == 77 else 5, IN_CALL))
    assert (second, finding.ranks, finding.hosts) == (TIMEOUT, [77], ["node9"])


def test_nobody_is_blamed_when_all_wait_in_one_call():
    _, finding = verdict(lambda rank, _: (5, IN_CALL))
    assert not finding.ranks and "network or the backend" in finding.message


def test_ranks_may_wait_long_for_a_pair_that_makes_progress():
    assert (
        verdict(lambda rank, second: (second // 8, IN_CALL) if rank < 2 else (0, WAITING)) is None
    )
