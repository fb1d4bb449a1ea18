"""What the torch under test has. A test skips by these, and never by a version number."""

import importlib
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commcheck import _torch

GUARD = _torch.allows_guard()
GUARDS_NEED = "dispatcher that allows the guard"
INIT_SYNC = "init_sync" in inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
LIST_KEYS = hasattr(dist.Store, "list_keys")
gloo_has = _torch.gloo.has
# A dtype of torch's that Gloo refuses.
REFUSED_DTYPE = getattr(torch, "uint32", torch.int16)


def needs(present, what):
    return pytest.mark.skipif(not present, reason=f"this torch has no {what}")


def require(present, what):
    """Skips from within a test or a rank."""
    if not present:
        pytest.skip(f"this torch has no {what}")
    return present


needs_guard = needs(GUARD, GUARDS_NEED)


def require_accelerate():
    require(hasattr(torch.cpu, "set_device"), "torch.cpu.set_device, which Accelerate calls")


def dtypes(*names):
    """The names that this torch knows."""
    return [name for name in names if hasattr(torch, name)]


def find(name, *modules):
    """From the first of these modules that has it. None if none does."""
    for module in modules:
        try:
            return getattr(importlib.import_module(f"torch.distributed.{module}"), name)
        except (ImportError, AttributeError):
            pass
    return None


def of_dtensor(name):
    return find(name, "tensor", "_tensor", "_tensor.placement_types")


def cpu_mesh(*shape, **options):
    make = require(find("init_device_mesh", "device_mesh"), "init_device_mesh")
    return make("cpu", shape, **options)


def fully_shard(module, mesh):
    return require(find_fully_shard(), "fully_shard on the CPU")(module, mesh=mesh)


def find_fully_shard():
    """On the CPU it needs that device's streams to have events."""
    return hasattr(torch.cpu.Stream, "record_event") and find("fully_shard", "fsdp")


def torchrun_lists_ended_ranks():
    """Else its summary has only those that had failed when it looked."""
    return hasattr(
        find("SubprocessContext", "elastic.multiprocessing.api"), "_capture_process_failures"
    )


def torchrun_can_restart():
    """In torch 2.3 it closes its rendezvous when it stops the workers."""
    agent = find("LocalElasticAgent", "elastic.agent.server.local_elastic_agent")
    stop = inspect.getsource(agent._shutdown)
    return "is_restart" in stop or "rdzv_handler" not in stop


def set_timeout(timeout, group=None):
    require(getattr(c10d, "_set_pg_timeout", None), "way to change a time-out")(timeout, group)
