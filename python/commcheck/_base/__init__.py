"""What every layer needs. It imports neither torch nor NumPy."""

from commcheck._base import clock, errors, hooks, launcher, log, process, settings, stacks
from commcheck._base.deadline import Deadline
from commcheck._base.errors import (
    CommCheckError,
    CorruptionError,
    MismatchError,
    MissingRankError,
    RankError,
    SharedDirError,
)
from commcheck._base.exit import at_exit, cover_forked_exit, exit_with_failure, fail_at_exit
from commcheck._base.launcher import ENVIRONMENT, LOOPBACK, TORCH_PORT, TORCHRUN, Claim
from commcheck._base.process import DEAD, RUNNING, STOPPED, Identity, boot_id
from commcheck._base.settings import (
    Settings,
    Timeout,
    host_id,
    nccl_file_settings,
    nccl_shares_gpus,
)
from commcheck._base.stacks import frame_of, is_users, main_frame
from commcheck._base.text import (
    clip,
    message,
    name_exception,
    name_ranks,
    name_seconds,
    name_some,
    ranks_by_value,
    table,
    table_of,
)
from commcheck._base.threads import Future, NoThread, on_main_thread, start_thread
from commcheck._base.timings import timings
from commcheck._base.units import parse_duration, parse_size
from commcheck._base.version import VERSION, __version__

__all__ = [
    "DEAD",
    "ENVIRONMENT",
    "LOOPBACK",
    "RUNNING",
    "STOPPED",
    "TORCHRUN",
    "TORCH_PORT",
    "VERSION",
    "Claim",
    "CommCheckError",
    "CorruptionError",
    "Deadline",
    "Future",
    "Identity",
    "MismatchError",
    "MissingRankError",
    "NoThread",
    "RankError",
    "Settings",
    "SharedDirError",
    "Timeout",
    "__version__",
    "at_exit",
    "boot_id",
    "clip",
    "clock",
    "cover_forked_exit",
    "errors",
    "exit_with_failure",
    "fail_at_exit",
    "frame_of",
    "hooks",
    "host_id",
    "is_users",
    "launcher",
    "log",
    "main_frame",
    "message",
    "name_exception",
    "name_ranks",
    "name_seconds",
    "name_some",
    "nccl_file_settings",
    "nccl_shares_gpus",
    "on_main_thread",
    "parse_duration",
    "parse_size",
    "process",
    "ranks_by_value",
    "settings",
    "stacks",
    "start_thread",
    "table",
    "table_of",
    "timings",
]
