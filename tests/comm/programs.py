"""Whole programs, for what only a real launcher or a real interpreter exit can show.

python programs.py NAME              one rank of a program
python programs.py --pairs NAME...   two ranks of each, forked so that torch is imported once
"""

import ctypes
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import commcheck

sys.path.insert(0, str(Path(__file__).parents[1]))
import strikes
from waiting import Flags


def forget_gloos_addresses():
    """In a store that lives on, plain Gloo trips on its own old keys. commcheck's stay."""
    dist.barrier()
    assert dist.distributed_c10d._get_default_store().delete_key(f"cpu//0/{dist.get_rank()}")
    dist.barrier()


def flags():
    return Flags(Path(os.environ["FLAGS"]))


def restarts(rank):
    """The first run dies in the bootstrap, the second after a time-out, the third in a call."""
    forget_gloos_addresses()
    run = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if run in (0, 2):
        commcheck.safe_broadcast_str("run 2") if run else commcheck.watch()
    if run == 1 and rank:
        time.sleep(600)
    elif run == 1:
        commcheck.safe_barrier(timeout=0.1)
    elif rank == (0 if run == 3 else 1):
        flags().wait([run])
    else:
        strikes.while_waiting(lambda: flags().set(run))
    if run == 3:
        return print(f"rank {rank} got {commcheck.safe_broadcast_str('run 3')}\n", end="")
    if rank == 0:
        commcheck.safe_barrier()
    os._exit(1)


def uncaught(rank):
    commcheck.safe_barrier()
    if rank == 1:
        raise FileNotFoundError("weights.pt")
    commcheck.safe_barrier()


def crash_before_any_call(rank):
    dist.barrier()
    if rank == 1:
        flags().wait([0])
        raise ValueError("bad config")
    strikes.flag_when_waiting(flags())
    commcheck.safe_barrier()


class SlowTeardown:
    """Holds up the interpreter's shutdown, when no module can be relied on, while rank 1 exits."""

    def __init__(self):
        self.flag, self.mkdir, self.sleep = f"{flags().directory}/teardown", os.mkdir, time.sleep

    def __del__(self):
        self.mkdir(self.flag)
        self.sleep(0.7)


def abandoned_transfer(rank):
    """Rank 0 exits while a thread of its own is still inside Gloo, which rank 1 then releases."""
    os.environ["COMMCHECK_LINKS"] = "0"
    commcheck.safe_barrier()
    if rank == 1:
        transport = sys.modules["commcheck._transport.gloo"].GlooTransport
        transport.run = lambda *_: flags().wait(["teardown"]) or os._exit(0)
    else:
        sys.slow_teardown = SlowTeardown()
        strikes.in_transfer(lambda: strikes.time_out_when(lambda: True))
    try:
        commcheck.safe_broadcast(torch.ones(100_000), 1)
    except commcheck.MissingRankError as error:
        print(error.ranks)


class TriesACall:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        try:
            commcheck.safe_barrier()
        except commcheck.CommCheckError as error:
            return str(error)


def healthy(rank):
    """Ends without destroying its group."""
    commcheck.safe_barrier()
    if rank == 1:
        ((text,),) = DataLoader(TriesACall(), num_workers=1, multiprocessing_context="spawn")
        assert "DataLoader worker" in text
    assert commcheck.safe_broadcast(torch.full((9000,), rank)).sum() == 0


def fork_pairs(names):
    """Returns the name in each rank, which then ends as any script does. Rank 0 hosts the store."""
    directory = flags().directory
    for name in names:
        (directory / name).mkdir()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2")
        children = []
        for rank in range(2):
            if not (child := os.fork()):
                become_rank(name, rank, directory / name)
                return name
            children.append(child)
        for rank, child in enumerate(children):
            (directory / name / f"{rank}.status").write_text(str(exit_status(child)))
    os._exit(0)


def become_rank(name, rank, directory):
    host_id = "" if name == "uncaught" else str(rank)
    os.environ.update(RANK=str(rank), COMMCHECK_HOST_ID=host_id, FLAGS=str(directory))
    for descriptor, kind in ((1, "out"), (2, "err")):
        os.dup2(os.open(directory / f"{rank}.{kind}", os.O_WRONLY | os.O_CREAT), descriptor)
    if (name, rank) == ("healthy", 1):
        shift_clocks()


def exit_status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def shift_clocks():
    """Returns in a child, since only children enter a new time namespace."""
    assert ctypes.CDLL(None).unshare(0x80) == 0  # CLONE_NEWTIME
    Path("/proc/self/timens_offsets").write_text("monotonic 90000 0\nboottime 70000 0\n")
    if child := os.fork():
        os._exit(exit_status(child))


if __name__ == "__main__":
    program = fork_pairs(sys.argv[2:]) if sys.argv[1] == "--pairs" else sys.argv[1]
    dist.init_process_group("gloo")
    globals()[program](dist.get_rank())
