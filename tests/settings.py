"""Where a test body runs: how many ranks on how many hosts, over which backend and device."""

import functools
import os
from dataclasses import dataclass, replace

import pytest


@dataclass(frozen=True)
class Setting:
    name: str
    size: int
    hosts: int
    backend: str = "gloo"
    device: str = "cpu"
    stand_in: bool = False  # for the GPUs and NCCL: see gpu/stand_in
    links: bool = True  # without them, rounds take the store and payloads the backend

    def marks(self, **options):
        backend = "gloo" if self.stand_in else self.backend
        ranks = pytest.mark.ranks(self.size, hosts=self.hosts, backend=backend, **options)
        needs_gpu = not self.stand_in and (self.device != "cpu" or "nccl" in self.backend)
        return [ranks, pytest.mark.gpu] if needs_gpu else [ranks]

    def without_gpu(self):
        return replace(self, name=f"{self.name}-stand-in", stand_in=True)

    def enter(self):
        """Sets up a rank. On real NCCL, the runner has chosen its GPU."""
        import torch

        if not self.links:
            os.environ["COMMCHECK_LINKS"] = "0"
        if self.stand_in:
            from transport.gpu import stand_in

            stand_in.install(self.backend)
        if self.stand_in or (self.device == "cuda" and self.backend == "gloo"):
            torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())


ONE_HOST = Setting("one-host", 3, 1)
APART = Setting("host-a-rank", 3, 3)
MIXED = Setting("2x2", 4, 2)
UNLINKED = Setting("2x2-no-links", 4, 2, links=False)
ROUTES = (ONE_HOST, APART, MIXED, UNLINKED)

NCCL_PAIR = Setting("nccl-pair", 2, 1, "nccl", "cuda")
NCCL = Setting("nccl", 3, 2, "nccl", "cuda")
# With links, only large payloads would be staged on the GPU.
CPU_OVER_NCCL = Setting("cpu-over-nccl", 3, 2, "nccl", links=False)
CUDA_OVER_GLOO = Setting("cuda-over-gloo", 3, 2, "gloo", "cuda")


def with_stand_ins(*settings):
    return (*settings, *(setting.without_gpu() for setting in settings))


EVERYWHERE = (*ROUTES, NCCL_PAIR, CPU_OVER_NCCL, CUDA_OVER_GLOO, *with_stand_ins(NCCL))


def on(*settings, **options):
    """Runs the test on the ranks of each setting. `options` go to the `ranks` marker."""
    cases = [pytest.param(s, id=s.name, marks=s.marks(**options)) for s in settings]

    def decorate(test):
        @functools.wraps(test)
        def in_setting(**arguments):
            arguments["setting"].enter()
            return test(**arguments)

        return pytest.mark.parametrize("setting", cases)(in_setting)

    return decorate
