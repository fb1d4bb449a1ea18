"""Calls that make no `Call`, alone and with ranks that make one."""

import contextlib
import mmap
import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

import commcheck
import netns
import strikes
from commcheck import (
    CommCheckError,
    CorruptionError,
    MismatchError,
    MissingRankError,
    RankError,
    safe_all_gather,
    safe_all_gather_object,
    safe_barrier,
    safe_broadcast,
    safe_broadcast_object,
    safe_broadcast_str,
    safe_gather,
    safe_gather_object,
)
from commcheck._base import hooks
from commcheck._comm import Call, ResumedCall, communicator_of, describe_route, own_call
from commcheck._native import host
from commcheck._ops import ordinary_calls
from commcheck._rounds import bootstrap, topology
from commcheck._transport.routing import HostTransport
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict
from waiting import Flags, wait_for

# On both sides of a record, a piece, a chunk and the ring.
SIZES = [1, 8, 4095, 4096, 4097, 16384, 16385, 32768, 32769, 65537, 300_001, (1 << 20) + 1]


def meet():
    """The first call is an ordinary one, and so would be all under an inherited guard."""
    hooks.before_call.clear()
    safe_barrier()


def noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("hosts", [1, 2])
def test_plain_arguments_enter_no_call(hosts):
    launch(make_plain_calls, 2, hosts=hosts)


def make_plain_calls(rank):
    meet()
    Call.__enter__ = None
    for make in (torch.from_numpy, np.copy, lambda a: torch.nn.Parameter(torch.tensor(a), False)):
        for size in (8, 100_000):
            data = [noise(each, size) for each in range(2)]
            assert np.array_equal(safe_broadcast(make(data[rank].copy()), 1, tag=size), data[1])
            assert np.array_equal(safe_all_gather(make(data[rank]), timeout=30), data)
            gathered = safe_gather(make(data[rank]), 1, tag="é")
            assert np.array_equal(gathered, data) if rank else gathered is None
    for text in ("short", "long" * 5000):
        assert safe_broadcast_str(None if rank else text) == text
        assert safe_broadcast_object(None if rank else {text: [1.5]}) == {text: [1.5]}
    assert safe_all_gather_object((rank,)) == [(0,), (1,)]
    assert safe_gather_object(rank) == (None if rank else [0, 1])
    assert safe_barrier() is None
    assert communicator_of(None).calls == 26


@pytest.mark.ranks(2)
@pytest.mark.parametrize("delay", [0, 0.1])  # after which Python has resumed rank 0's call
def test_a_call_of_several_rounds_is_logged_once(rank, delay):
    meet()
    time.sleep(delay * rank)
    before = host.logged_calls()
    safe_broadcast_object(bytes(10_000))
    assert host.logged_calls() == before + 1
    assert b"safe_broadcast_object\0\0test_native_calls.py:" in bytes(host.call_log())


@pytest.mark.parametrize(("hosts", "mesh"), [(1, 16), (2, 16), (3, 16), (2, 0)])
def test_ranks_choose_for_themselves_and_keep_count(hosts, mesh):
    launch(lambda rank: mix_both_kinds(rank, mesh), 3, hosts=hosts)


def mix_both_kinds(rank, mesh):
    topology.MOST_IN_MESH = bootstrap.MOST_IN_MESH = mesh
    meet()
    shared, own = random.Random(0), random.Random(rank + 1)
    for turn in range(150):
        size, root = shared.choice(SIZES), shared.randrange(3)
        data = [noise([turn, each], size) for each in range(3)]
        objects = [shared.choice([bytes, bytearray])(each[: shared.choice(SIZES)]) for each in data]
        mine = own.choice([np.copy, torch.tensor, lambda a: np.repeat(a, 2)[::2]])(data[rank])
        time.sleep(own.choice([0] * 9 + [0.004]))
        with own.choice([contextlib.nullcontext] * 2 + [ordinary_calls])():
            match turn % 6:
                case 0:
                    assert np.array_equal(safe_broadcast(mine, root), data[root])
                case 1:
                    gathered = safe_gather(mine, root)
                    assert np.array_equal(gathered, data) if rank == root else gathered is None
                case 2:
                    assert np.array_equal(safe_all_gather(mine), data)
                case 3:
                    assert safe_broadcast_str(f"{rank}" * size, root) == f"{root}" * size
                case 4:
                    assert safe_broadcast_object(objects[rank], root) == objects[root]
                case 5 if turn % 4 == 1:
                    assert safe_all_gather_object(objects[rank]) == objects
                case 5:
                    gathered = safe_gather_object(objects[rank], root)
                    assert gathered == (objects if rank == root else None)
    with pytest.raises(MismatchError, match=r"\(call 152\): rank 2 disagrees on the shape"):
        safe_broadcast(np.zeros(50_000 + rank // 2))


@pytest.mark.ranks(2)
def test_chunks_that_grow_with_the_payload_are_cut_alike(rank):
    meet()
    for size in (16 << 20, (16 << 20) + 1):
        data = np.full(size, rank, np.uint8)
        with ordinary_calls() if rank else contextlib.nullcontext():
            assert not safe_broadcast(data).any()


@pytest.mark.ranks(2)
def test_a_known_dtype_and_shape_hide_nothing_unusual(rank):
    """What is remembered of an earlier call must not stand for the array at hand."""
    meet()
    values = torch.tensor([1 + 2j, 3 - 4j])
    for odd in (torch.conj, torch._neg_view):
        safe_broadcast(values.clone())
        assert torch.equal(safe_broadcast(odd(values.clone())), odd(values))
        assert torch.equal(safe_broadcast(odd(values * 0) if rank else values), values)

    def resized(size):
        tensor = torch.zeros(5)[1:]
        tensor.untyped_storage().resize_(size)
        return tensor

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read_only = torch.frombuffer(mmap.mmap(-1, 16, prot=mmap.PROT_READ), dtype=torch.float32)
    for bad, why in [
        (resized(0), "freed or shrunk"),
        (resized(16), "freed or shrunk"),
        (read_only, "read-only"),
        (np.frombuffer(bytes(16), np.float32), "read-only"),
        (torch.zeros(4).to_sparse(), "dense"),
        (torch.zeros(4).to_mkldnn(), "dense"),
        (torch.zeros(4, device="meta"), "not supported"),
    ]:
        for good in (torch.zeros(4), np.zeros(4, np.float32)):
            safe_broadcast(good)
        with pytest.raises(RankError, match=why):
            safe_broadcast(bad if rank else torch.zeros(4))


@pytest.mark.ranks(2)
def test_a_mismatch_names_each_line_and_leaves_the_destination_alone(rank):
    meet()
    data = np.full(50_000, rank)
    for offset in range(2):
        with pytest.raises(MismatchError) as caught:
            safe_barrier(tag=rank) if offset else safe_broadcast(data, tag=rank)
        assert f"test_native_calls.py:{caught.tb.tb_lineno}" in str(caught.value)
    assert (data == rank).all()
    assert not safe_broadcast(data).any()


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.ranks(2)
def test_an_exception_between_rounds_reaches_all(rank):
    meet()
    with pytest.raises(RankError, match=r"(?s)call 2.*failed on rank 1.*not a number"):
        safe_broadcast_object(FailsToLoad())
    for bad in ({"tag": "x" * 201}, {"timeout": -1}, {"timeout": "soon"}):
        with pytest.raises(RankError, match="failed on rank 1"):
            safe_barrier(**(bad if rank else {}))
    assert safe_broadcast_object(rank) == 0


@pytest.mark.parametrize("collective", [safe_broadcast, safe_gather, safe_all_gather])
def test_damage_in_the_ring(collective):
    """The writer begins before the round is complete, so a late rank finds the bytes there."""
    root = [] if collective is safe_all_gather else [int(collective is safe_gather)]

    def body(rank):
        meet()
        data = np.zeros(20_000, np.uint8)
        if rank == 0:
            data[100:106] = list(b"needle")
        else:
            (segment,) = strikes.segments()
            wait_for(lambda: b"needle" in bytes(segment))
            segment[bytes(segment).find(b"needle")] ^= 1
        outcome = attempt(collective, data, *root)
        collective(data, *root)
        return outcome

    text = one_verdict(launch(body, 2), CorruptionError, [0, 1])
    assert "from rank 0 within bytes 0-19999 of 20000" in text


@pytest.mark.parametrize("collective", [safe_broadcast, safe_gather, safe_all_gather])
def test_damage_on_a_link(collective):
    root = [] if collective is safe_all_gather else [2 * (collective is safe_gather)]
    with netns.Network(2) as net:

        def body(rank):
            meet()
            Call.__enter__ = None
            data = np.full(
                50_000, ord("a") if rank == 1 - (collective is safe_broadcast) else 0, np.uint8
            )
            outcome = attempt(collective, data, *root)
            collective(data, *root)
            return outcome

        net.flip_bit(*net.hosts, word=b"aaaa")
        results = net.run(body, 4, store_place=net.switch.place)
    assert type(results[0].error) is CorruptionError
    text = one_verdict(results, CorruptionError, results[0].error.ranks)
    assert "within bytes 0-49999 of 50000" in text and 2 in results[0].error.ranks


@pytest.mark.parametrize("call", ["broadcast", "all_gather", "str", "object"])
def test_the_links_break_in_the_first_round_of_a_call(call):
    def body(rank):
        meet()
        Call.__enter__ = None if rank else Call.__enter__
        dist.barrier()
        if rank == 0:
            communicator_of(None).rounds._close_tree()
        data = noise(rank, 50_000)
        with contextlib.nullcontext() if rank else ordinary_calls():
            if call == "broadcast":
                assert np.array_equal(safe_broadcast(data, 3), noise(3, 50_000))
            elif call == "all_gather":
                assert np.array_equal(safe_all_gather(data), [noise(r, 50_000) for r in range(4)])
            elif call == "str":
                assert safe_broadcast_str(f"{rank}é" * 50_000, 3) == "3é" * 50_000
            else:
                assert safe_all_gather_object(rank) == [0, 1, 2, 3]
        return describe_route()

    assert all("store" in route for route in launch(body, 4, hosts=2))


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("size", [8, 4 << 20])
def test_a_long_wait_is_seen_and_ends_at_ctrl_c(size, hosts, tmp_path):
    flags = Flags(tmp_path)

    def body(rank):
        meet()
        if rank == 1:
            flags.wait(["left"])
            return attempt(safe_broadcast, np.zeros(size, np.uint8))

        def interrupt():
            assert (own_call().title, own_call().waiting) == ("safe_broadcast (call 2)", True)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        strikes.while_waiting(interrupt)
        with pytest.raises(KeyboardInterrupt):
            safe_broadcast(np.zeros(size, np.uint8))
        flags.set("left")
        with pytest.raises(MissingRankError):
            safe_barrier()

    error = launch(body, 2, hosts=hosts, timings=strikes.UNHURRIED)[1].error
    assert type(error) is MissingRankError and "KeyboardInterrupt" in str(error)


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_rank_that_is_killed_in_a_transfer(hosts):
    def body(rank):
        meet()
        if rank == 1:
            Call.move = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return attempt(safe_broadcast, np.zeros(128 << 20, np.uint8))  # far more than 2 ms

    results = launch(body, 3, hosts=hosts, may_die=[1], timings=strikes.UNHURRIED)
    assert "killed" in one_verdict(results, MissingRankError, [1])


def test_a_second_thread_is_refused(tmp_path):
    flags = Flags(tmp_path)

    def body(rank):
        meet()
        if rank == 1:
            flags.wait(["refused"])
            return safe_barrier()
        thread = threading.Thread(target=commcheck.safe_barrier)
        thread.start()
        wait_for(communicator_of(None).turn.locked)
        with pytest.raises(CommCheckError, match="one thread at a time"):
            safe_barrier()
        flags.set("refused")
        thread.join()

    launch(body, 2)


@pytest.mark.ranks(2, hosts=2)
def test_the_pickle_that_was_announced_is_the_one_that_moves(rank):
    """The Python route cuts these into parts, and would make a longer message."""
    meet()
    for value in ("€" * 30_000, [1 << 600_000], ["é" * 20_000 + str(each) for each in range(3)]):
        assert safe_broadcast_object(None if rank else value) == value


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("where", ["round", "native transfer", "ordinary transfer"])
def test_a_signal_handler_raises_where_no_failure_can_be_posted(where, hosts, tmp_path):
    """A usable group would find this call's bytes on the link in its next one."""
    flags = Flags(tmp_path)

    def body(rank):
        meet()
        data, run = np.zeros(50_000, np.uint8), HostTransport.run
        if rank == 0:
            if where == "round":
                flags.wait(["raised"])
            HostTransport.run = lambda self: flags.wait(["raised"]) or run(self)
            with ordinary_calls():
                return attempt(safe_broadcast, data)

        owner, name = (ResumedCall, "__init__") if where == "round" else (Call, "move")
        real = getattr(owner, name)

        def handler(*_):
            setattr(owner, name, real)
            flags.set("raised")
            raise TimeoutError

        setattr(owner, name, handler)
        route = ordinary_calls if where == "ordinary transfer" else contextlib.nullcontext
        with route(), pytest.raises(TimeoutError):
            safe_broadcast(data)

    error = launch(body, 2, hosts=hosts, timings=strikes.UNHURRIED)[0].error
    assert type(error) is MissingRankError and error.ranks == (1,) and "TimeoutError" in str(error)
