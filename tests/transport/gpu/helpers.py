import torch

from commcheck._transport.gpu import nccl, staging
from settings import Setting

SPAN = 64 << 10
ALONE = Setting("alone", 1, 1, "nccl", "cuda")


def keep_busy(seconds):
    """Roughly, on the current stream."""
    torch.cuda._sleep(int(seconds * 2e9))


def hang(setting):
    """For longer than the test. A real GPU has to finish before its rank can exit."""
    keep_busy(600 if setting.stand_in else 10)


def shorten_spans():
    """So that a few hundred KiB take every path that gigabytes do."""
    nccl._LAST_BYTES = staging._STAGED_BYTES = SPAN
    nccl._LONGER = 2
