"""The ArrayLibrary of torch. Imported at the first CUDA tensor."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from commcheck._buffers import host
from commcheck._buffers.host_buffer import Bytes
from commcheck._torch import cuda


def current_stream(array: torch.Tensor) -> tuple[int, torch.cuda.Stream]:
    device = array.get_device()
    return device, torch.cuda.current_stream(device)


def current_handle(array: torch.Tensor) -> tuple[int, int]:
    device = array.get_device()
    return device, cuda.current_stream_handle(device)


def handle(stream: torch.cuda.Stream) -> int:
    return stream.cuda_stream


def is_capturing(device: int) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextmanager
def on_stream(device: int, stream: torch.cuda.Stream | None) -> Iterator[None]:
    # torch.cuda.stream() is several times slower. set_stream also selects the stream's device, and
    # the device context undoes that without creating a context on GPU 0.
    with torch.cuda.device(device):
        previous = torch.cuda.current_stream(device)
        torch.cuda.set_stream(torch.cuda.Stream(device) if stream is None else stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(previous)


def mark(device: int) -> Callable[[], bool]:
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))

    def reached() -> bool:
        with torch.cuda.device(device):
            return bool(event.query())

    return reached


def empty(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def strides(array: torch.Tensor) -> tuple[int, ...]:
    return tuple(step * array.itemsize for step in array.stride())


def packed(array: torch.Tensor) -> torch.Tensor:
    # Reading beyond the storage could kill the CUDA context, and the job with it.
    host.require_dense(array)
    if array.numel() and not array.data_ptr():
        raise TypeError(f"this {type(array).__name__} has no memory of its own")
    if array.is_contiguous() and not array.is_conj() and not array.is_neg():
        return array
    return array.detach().clone(memory_format=torch.contiguous_format)


def address(packed: torch.Tensor) -> int:
    return packed.data_ptr()


def as_bytes(packed: torch.Tensor) -> torch.Tensor:
    # reshape may keep any stride for a single element, and view(dtype) accepts only 1.
    return packed.detach().as_strided((packed.numel(),), (1,)).view(torch.uint8)


def assign(array: torch.Tensor, packed: torch.Tensor) -> None:
    with torch.inference_mode(array.is_inference()):
        array.detach().copy_(packed)


def upload(data: Bytes) -> torch.Tensor:
    on_host: torch.Tensor = host.as_tensor(data)
    return on_host.cuda()


def download(flat: torch.Tensor) -> tuple[Bytes, Callable[[], bool]]:
    pinned = flat.to("cpu", non_blocking=True)
    return host.HostTensor(pinned).values(), mark(flat.get_device())


def copy_to_host(flat: torch.Tensor, out: Bytes) -> None:
    host.as_tensor(out).copy_(flat)


def copy_from_host(flat: torch.Tensor, data: Bytes) -> None:
    assign(flat, host.as_tensor(data))


def as_tensor(flat: torch.Tensor) -> torch.Tensor:
    return flat


def for_torch(device: int, stream: torch.cuda.Stream) -> AbstractContextManager[object]:
    return nullcontext()
