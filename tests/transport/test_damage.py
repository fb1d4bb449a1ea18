"""Damage to records in the store and in shared memory, and to chunks on their way."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import strikes
from commcheck import (
    CorruptionError,
    safe_all_gather,
    safe_barrier,
    safe_broadcast,
    safe_broadcast_str,
    safe_gather,
)
from commcheck._base import hooks
from commcheck._store.client import Connection
from commcheck._transport.shared_memory import SharedMemoryTransport
from commcheck.testing._launch import launch
from commcheck.testing._transports import damaged_transports
from settings import ROUTES, on
from verdicts import attempt, one_verdict
from waiting import wait_for

CHUNK = 64 << 10


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


def damage_writes(method, ending, position):
    """Flips a bit in this rank's next such write to the store."""
    write = getattr(Connection, method)

    def damaged(store, key, value, **options):
        if key.endswith(ending):
            setattr(Connection, method, write)
            value = flip(value, position)
        return write(store, key, value, **options)

    setattr(Connection, method, damaged)


def damage_reads(ending, times):
    peek = Connection.peek
    left = iter(range(times))

    def damaged(store, key):
        value = peek(store, key)
        return flip(value, 20) if key.endswith(ending) and next(left, -1) >= 0 else value

    Connection.peek = damaged


@pytest.mark.parametrize(("first_call", "position"), [(True, 30), (False, 2), (False, 60)])
def test_a_record_in_the_store(first_call, position):
    def body(rank):
        strikes.take_the_store_route()
        if not first_call:
            safe_barrier()
        if rank == 1:
            damage_writes("append", "/log", position)
        outcome = attempt(safe_broadcast_str, "text", 1)
        assert safe_broadcast_str("text", 1) == "text"
        return outcome

    one_verdict(launch(body, 3, hosts=3), CorruptionError, [1])


def test_a_verdict_in_the_store():
    def body(rank):
        strikes.take_the_store_route()
        safe_barrier()
        propose = Connection.propose
        damage_writes("propose", "/verdict", 20)
        outcome = attempt(safe_broadcast_str, "text")
        Connection.propose = propose
        dist.barrier()
        assert safe_broadcast_str("text") == "text"
        return outcome

    for error, _ in launch(body, 4, hosts=2):
        assert type(error) is CorruptionError and error.group_usable


def test_one_bad_read_of_a_verdict_is_tried_again_and_two_reach_the_others_later(tmp_path):
    def body(rank):
        strikes.take_the_store_route()
        safe_barrier()
        outcomes = []
        for times in (1, 2):
            # Rank 1 comes first, so that it reads the verdict instead of writing it.
            waiting = tmp_path / f"waiting {times}"
            if rank == 1:
                damage_reads("/verdict", times)
                hooks.while_waiting.append(waiting.touch)
            else:
                wait_for(waiting.exists)
            outcomes.append(attempt(safe_barrier).error)
        assert [type(error) for error in outcomes] == [
            type(None),
            CorruptionError if rank == 1 else type(None),
        ]
        error = attempt(safe_barrier).error
        assert (type(error), error.ranks, error.group_usable) == (CorruptionError, (1,), False)

    launch(body, 3, hosts=3)


def flip_in_segment(needle):
    """Waits for `needle` to show up in shared memory, and changes it."""
    (segment,) = strikes.segments()
    wait_for(lambda: needle in bytes(segment))
    segment[bytes(segment).find(needle)] ^= 1


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_record_in_shared_memory(hosts):
    def body(rank):
        safe_barrier()
        if rank == 0:
            flip_in_segment(b"needle")
        outcome = attempt(safe_broadcast_str, "a needle", 1)
        assert safe_broadcast_str("again", 1) == "again"
        return outcome

    one_verdict(launch(body, 4, hosts=hosts), CorruptionError, [1])


def test_a_payload_in_shared_memory():
    def body(rank):
        data = np.zeros(5 * CHUNK, np.uint8)
        if rank == 0:
            data[3 * CHUNK :][:6] = list(b"needle")
        else:
            hooks.before_call.append(lambda *_: None)  # so that the call is an ordinary one
            read = SharedMemoryTransport.run

            def damaged(*arguments):
                SharedMemoryTransport.run = read
                flip_in_segment(b"needle")
                return read(*arguments)

            SharedMemoryTransport.run = damaged
        outcome = attempt(safe_broadcast, data)
        assert safe_broadcast(data)[3 * CHUNK :][:6].tobytes() == b"needle"
        return outcome

    text = one_verdict(launch(body, 2), CorruptionError, [0, 1])
    assert f"from rank 0 within bytes {3 * CHUNK}-{4 * CHUNK - 1} of {5 * CHUNK}" in text


def rows(sender, call):
    return np.random.default_rng([sender, call]).integers(0, 256, (6, CHUNK), np.uint8)


DAMAGE = {
    "swapped": lambda got, call: got[[0, 3, 2, 1, 4, 5]],
    "repeated": lambda got, call: got[[0, 0, 2, 2, 4, 5]],
    "zeroed": lambda got, call: got * np.uint8([1, 0, 0, 0, 1, 1])[:, None],
    "stale": lambda got, call: np.vstack([got[:1], rows(1, call - 1)[1:4], got[4:]]),
    "another rank's": lambda got, call: np.vstack([got[:1], rows(2, call)[1:4], got[4:]]),
}


@on(*ROUTES)
def test_misplaced_chunks(rank, setting):
    pending = []

    def damage(sender, data):
        if rank == 0 and sender == 1 and pending:
            got = np.frombuffer(data, np.uint8).reshape(6, CHUNK)
            got[:] = pending.pop()(got, call)

    for call, kind in enumerate(DAMAGE.values(), start=1):
        collective = safe_gather if call % 2 else safe_all_gather
        pending[:] = [kind]
        where = f"bytes {CHUNK}-{4 * CHUNK - 1} of"
        with damaged_transports(damage), pytest.raises(CorruptionError, match=where) as caught:
            collective(rows(rank, call))
        assert caught.value.ranks == (0, 1)
        for sender, got in enumerate(collective(rows(rank, call)) or []):
            assert np.array_equal(got, rows(sender, call))


@pytest.mark.ranks(3)
def test_whole_payloads_in_each_others_slots(rank):
    def swap(sender, data):
        if rank == 0:
            data[:] = rows(3 - sender, 0).tobytes()

    link = "from ranks 1-2 changed on their way to rank 0"
    with damaged_transports(swap), pytest.raises(CorruptionError, match=link):
        safe_gather(rows(rank, 0))


@on(*ROUTES)
def test_a_stray_plain_collective_does_not_meet_the_payload(rank, setting):
    def stray():
        return dist.broadcast(torch.full((50_000,), -1.0), 0, async_op=True)

    work = stray() if rank == 0 else None
    assert (safe_broadcast(torch.full((50_000,), rank + 7.0)) == 7).all()
    gathered = safe_all_gather(torch.full((50_000,), rank))
    assert [t.unique().tolist() for t in gathered] == [[r] for r in range(setting.size)]
    (work or stray()).wait()
