"""Lists the GPUs, runs a tiny kernel, and copies to the next GPU."""

import warnings
from collections.abc import Callable

import torch

from commcheck._torch import cuda

_COPY_ELEMENTS = 1 << 18


def run(emit: Callable[..., None], local_rank: int, every_device: bool, exercise: bool) -> None:
    emit(step="starting CUDA")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        emit(devices=[], unavailable=[str(warning.message) for warning in caught])
        return
    devices = [
        {
            "name": found.name,
            "uuid": cuda.uuid_of(index),
            "capability": found.major * 10 + found.minor,
        }
        for index, found in enumerate(map(torch.cuda.get_device_properties, range(count)))
    ]
    own = local_rank % count
    emit(devices=devices, own=own, architectures=torch.cuda.get_arch_list())
    if not exercise:
        return
    chosen = range(count) if every_device else [own]
    for index in chosen:
        emit(step=f"a tiny kernel on GPU {index}", stage="kernel")
        if (torch.ones(8, device=f"cuda:{index}") * 2).sum().item() != 16:
            raise ArithmeticError("the kernel's result is wrong")
    emit(kernel_ran=True)
    expected = torch.arange(_COPY_ELEMENTS, dtype=torch.int32)
    for index in chosen if count > 1 else []:
        peer = (index + 1) % count
        emit(step=f"a copy from GPU {index} to GPU {peer}", stage="copy")
        # Values differ by GPU, so that memory left from the last copy cannot pass for this one.
        sent = expected + index
        if not torch.equal(sent.to(f"cuda:{index}").to(f"cuda:{peer}").cpu(), sent):
            emit(wrong_copy=f"GPU {index} to GPU {peer}")
            return
