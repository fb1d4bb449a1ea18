"""What the guard's tests share. They use only its public behaviour, and `timings`."""

import os
import re
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import commcheck
import features
from commcheck._base.timings import timings
from commcheck._torch import gloo
from commcheck.testing._launch import launch
from waiting import wait_for


def set_timings(**seconds):
    """A function that is sent to the ranks would change only its own copy of `timings`."""
    for name, value in seconds.items():
        setattr(timings, name, value)


def hurry():
    """Shortens the waits that no verdict depends on. Those for answers stay, for a busy machine."""
    set_timings(monitor_interval=0.02, first_question=0.1, deadlock_after=0.2)
    set_timings(likely_deadlock_after=0.4, wake_gloo_after=0.3, end_blocked_rank_after=0.4)


def start_guard(**modes):
    """In a rank that has its process group. Returns once the guards have met."""
    hurry()
    set_timings(unguarded_ranks=60)
    commcheck.guard(**modes)


def linger():
    """Gives a hurried guard the time to do what it should not."""
    time.sleep(0.6)


def caught(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except RuntimeError as error:
        return error
    return None


def total(group=None, length=1):
    dist.all_reduce(values := torch.ones(length), group=group)
    return int(values[0])


def set_timeout(seconds, group=None):
    """Of a group that has connected, which may take longer than that."""
    features.set_timeout(timedelta(seconds=seconds), group)


def signal_store(number):
    os.kill(int(os.environ["COMMCHECK_TEST_STORE_PID"]), number)


def group_on_unknown_backend(ranks=None):
    """Gloo under another name. As on NCCL, the guard cannot see a call end there."""
    if "unknown" not in dist.Backend.backend_list:
        dist.Backend.register_backend("unknown", dist.ProcessGroupGloo, devices=["cpu"])
    return dist.new_group(ranks, backend="unknown")


class ClaimsGpu(torch.Tensor):
    """A CPU tensor that Python code takes for a CUDA tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, device = False, torch.device("cuda", 0)


def complaints_in(log):
    """Without the warning that `fully_shard` rightly draws on an old Gloo."""
    return [
        each
        for each in re.findall("commcheck guard.*", log)
        if not ("returns the sum" in each and gloo.only_sums("reduce_scatter_tensor"))
    ]


class Job:
    """Ranks that write one log, and order their steps by it and by named events."""

    def __init__(self, directory):
        self.directory = directory
        self._log = directory / "log"
        self._log.touch()
        self._hides_start_up = False

    def run(self, body, size=2, *, strict=False, data=False, init=True, **options):
        """Runs `body(rank)` under the guard. Without `init`, it starts guard and group itself.

        `warn_after` and `limit` are COMMCHECK_WARN_AFTER and COMMCHECK_TIMEOUT.
        """
        self._hides_start_up = init
        variables = {
            "COMMCHECK_WARN_AFTER": options.pop("warn_after", ""),
            "COMMCHECK_TIMEOUT": options.pop("limit", ""),
        }

        def main(rank):
            os.environ.update({name: str(value) for name, value in variables.items() if value})
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_APPEND), 2)
            (self.directory / f"pid-{rank}").write_text(str(os.getpid()))
            hurry()
            if init:
                start_guard(strict=strict, data=data)
                self.init()
            return body(rank)

        return launch(main, size, init=False, **options)

    def init(self):
        rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
        address = os.environ["COMMCHECK_TEST_INIT_METHOD"]
        dist.init_process_group("gloo", address, rank=rank, world_size=size)

    def pid(self, rank):
        return int((self.directory / f"pid-{rank}").read_text())

    @property
    def log(self):
        text = self._log.read_text()
        # With a short `warn_after`, a busy machine makes the start itself a stall.
        start_up = r"(?m)^.*still waiting: init_process_group.*\n(  .*\n)*"
        return re.sub(start_up, "", text) if self._hides_start_up else text

    @property
    def complaints(self):
        """The guard's warnings and errors, one headline each."""
        return complaints_in(self.log)

    def await_log(self, pattern):
        return wait_for(lambda: re.search(pattern, self.log))[0]

    def mark(self, event):
        (self.directory / f"event-{event}").touch()

    def has_happened(self, event):
        return (self.directory / f"event-{event}").exists()

    def await_marks(self, *events):
        wait_for(lambda: all(map(self.has_happened, events)))

    def meet(self, event, ranks):
        """A barrier that the guard does not see."""
        self.mark(f"{event}-{os.environ['RANK']}")
        self.await_marks(*(f"{event}-{rank}" for rank in ranks))
