"""Whole programs, for what only a real launcher or a real interpreter exit can show.

python programs.py NAME
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import commcheck


def forget_gloos_addresses():
    """In a store that lives on, plain Gloo trips on its own old keys. commcheck's stay."""
    dist.barrier()
    assert dist.distributed_c10d._get_default_store().delete_key(f"cpu//0/{dist.get_rank()}")
    dist.barrier()


def restarts(rank):
    """The first run dies in the handshake, the second after a time-out, the third in a call."""
    forget_gloos_addresses()
    run = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if run == 0:
        commcheck.watch()
        time.sleep(0.5) if rank else commcheck.safe_barrier()
    elif run == 1:
        time.sleep(60) if rank else commcheck.safe_barrier(timeout=0.2)
    else:
        time.sleep(0.5 * (rank == 0))
        text = commcheck.safe_broadcast_str(f"run {run}", timeout=30)
        if run == 3:
            return print(f"rank {rank} got {text}\n", end="")
        time.sleep(0.2) if rank else commcheck.safe_barrier()
    os._exit(1)


def uncaught(rank):
    commcheck.safe_barrier()
    if rank == 1:
        raise FileNotFoundError("weights.pt")
    commcheck.safe_barrier(timeout=50)


def crash_before_any_call(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(0.5)
        raise ValueError("bad config")
    commcheck.safe_barrier(timeout=100)


def abandoned_transfer(rank):
    """Rank 0 exits while a thread of its own is still inside Gloo, which rank 1 then releases."""
    commcheck.safe_barrier()
    if rank == 1:
        transport = sys.modules["commcheck._transport.gloo"].GlooTransport
        transport.run = lambda *_: time.sleep(3) or os._exit(0)
    else:
        global slow_teardown
        slow_teardown = type("Slow", (), {"__del__": lambda _, sleep=time.sleep: sleep(4)})()
    try:
        commcheck.safe_broadcast(torch.ones(100_000), 1, timeout=0.3)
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
    assert commcheck.safe_broadcast(torch.full((9000,), rank), timeout=100).sum() == 0


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](dist.get_rank())
