"""CPU tensors that pass for CUDA tensors. Copies are queued; other work first drains the stream."""

import collections
import functools

import torch

from . import streams

_FACTORIES = ["arange", "empty", "full", "ones", "tensor", "zeros"]
_VIEWS = {"__getitem__", "as_strided", "detach", "view"}
_QUESTIONS = {
    "__get__",
    "__len__",
    "data_ptr",
    "numel",
    "storage_offset",
    "element_size",
    "is_contiguous",
    "stride",
    "untyped_storage",
}

bytes_to_host = collections.Counter()  # by GPU

_empty = torch.empty


class OnGpu(torch.Tensor):
    gpu = None
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self.gpu)

    def get_device(self):
        return self.gpu

    def clone(self, memory_format=None):
        return torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(self)

    def to(self, device, non_blocking=False):
        copy = torch.empty(self.shape, dtype=self.dtype, device=device)
        return copy.copy_(self, non_blocking=non_blocking)

    def cpu(self):
        return self.to("cpu")

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        name = function.__name__
        if name == "copy_":
            return _copy(streams.current_stream(cls.gpu), *arguments, **options or {})
        if name not in _VIEWS and name not in _QUESTIONS and not name.startswith("is_"):
            streams.current_stream(cls.gpu).synchronize()
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options or {})
        return result.as_subclass(cls) if type(result) is torch.Tensor else result


@functools.cache
def _class_for(gpu):
    return type(f"OnGpu{gpu}", (OnGpu,), {"gpu": gpu})


def on_gpu(tensor, gpu):
    streams.contexts.add(gpu)
    return tensor.as_subclass(_class_for(gpu))


def memory_of(tensor):
    """The same memory as a CPU tensor, outside any stream."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _copy(stream, target, source, non_blocking=False):
    to, values, inference = memory_of(target), memory_of(source), torch.is_inference_mode_enabled()

    def step():
        with torch.inference_mode(inference):
            to.copy_(values)

    stream.put(step)
    if not target.is_cuda:
        bytes_to_host[stream.device_index] += target.nbytes
    if not (non_blocking or (target.is_cuda and source.is_cuda)):
        stream.synchronize()
    return target


def _gpu_named(device):
    if not isinstance(device, str | torch.device) or torch.device(device).type != "cuda":
        return None
    index = torch.device(device).index
    return streams.thread.device if index is None else index


def _factory(make):
    def on_any_device(*arguments, device=None, **options):
        gpu = _gpu_named(device)
        if gpu is None:
            return make(*arguments, device=device, **options)
        tensor = make(*arguments, **options)
        if make is _empty:
            tensor.untyped_storage().fill_(0xA5)
        return on_gpu(tensor, gpu)

    return on_any_device


def install():
    for name in _FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    to = torch.Tensor.to

    def to_any_device(tensor, *arguments, **options):
        gpu = _gpu_named(arguments[0]) if arguments else None
        return to(tensor, *arguments, **options) if gpu is None else on_gpu(tensor.clone(), gpu)

    torch.Tensor.to = to_any_device
    torch.Tensor.cuda = lambda tensor: tensor.to("cuda")
