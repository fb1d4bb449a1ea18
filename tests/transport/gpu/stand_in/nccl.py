"""ProcessGroupNCCL: collectives run on a stream of their own, and wait() only orders streams."""

import functools

import torch
import torch.distributed as dist

from commcheck import _torch

from . import streams
from .tensors import memory_of

_gloo = _torch.backend


class Work:
    def __init__(self, stream):
        self._end, self._gpu = streams.Event().record(stream), stream.device_index

    def wait(self):
        streams.current_stream(self._gpu).put(self._end.query)


class Backend:
    def __init__(self, group):
        self._group, self._stream = group, None
        self.launches = []  # (name, the bytes of each sender)
        self.before_launch = self.after_launch = lambda: None
        self.aborted = False  # Kernels end at once, and leave their outputs as they are.

    def broadcast(self, tensors, options):
        outputs = [] if options.rootRank == self._group.rank() else tensors
        return self._launch("broadcast", tensors, outputs, options)

    def allgather(self, outputs, inputs, options):
        (slots,), (source,) = outputs, inputs
        torch.empty(len(slots) * len(source), dtype=source.dtype, device=source.device)  # as torch
        return self._launch("allgather", inputs, slots, options)

    def gather(self, outputs, inputs, options):
        assert len(outputs) == (options.rootRank == self._group.rank()) and len(inputs) == 1
        return self._launch("gather", inputs, outputs[0] if outputs else [], options)

    def scatter(self, outputs, inputs, options):
        assert len(inputs) == (options.rootRank == self._group.rank()) and len(outputs) == 1
        return self._launch("scatter", inputs[0] if inputs else [], outputs, options)

    def alltoall(self, outputs, inputs, options):
        assert len(outputs) == len(inputs) == self._group.size()
        return self._launch("alltoall", inputs, outputs, options)

    def _launch(self, name, inputs, outputs, options):
        first = [*inputs, *outputs][0]
        self.before_launch()
        if self.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        assert getattr(options, "asyncOp", True)
        self._stream = self._stream or streams.Stream(first.get_device())
        for tensor in [*inputs, *outputs]:
            assert tensor.is_cuda and tensor.is_contiguous() and tensor.numel()
            assert (tensor.get_device(), tensor.shape) == (self._stream.device_index, first.shape)
        self.launches.append((name, first.nbytes))
        inputs, outputs = list(map(memory_of, inputs)), list(map(memory_of, outputs))

        @functools.cache
        def start():
            gloo, sent = _gloo(self._group, "cpu"), [tensor.clone() for tensor in inputs]
            if name == "broadcast":
                return gloo.broadcast(sent, options), sent
            if name == "alltoall":
                slots = torch.stack(outputs)
                return gloo.alltoall_base(slots, torch.stack(sent), [], [], options), slots
            slots = [torch.empty_like(tensor) for tensor in outputs]
            if name == "scatter":
                return gloo.scatter(slots, [sent] if sent else [], options), slots
            return getattr(gloo, name)([slots] if slots else [], sent, options), slots

        def step():
            if self.aborted:
                return True
            work, slots = start()
            if not work.is_completed():
                return False
            try:
                work.wait()
            except RuntimeError:  # NCCL does not notice a lost peer.
                return False
            for output, slot in zip(outputs, slots, strict=False):
                with torch.inference_mode():
                    output.copy_(slot)
            return True

        self._stream.wait_stream(streams.current_stream(self._stream.device_index))
        self._stream.put(step)
        work = Work(self._stream)
        self.after_launch()
        return work


_backends = {}


def backend_of(group=None):
    group = group or dist.group.WORLD
    return _backends.setdefault(group, Backend(group))


def install(with_cpu_backend):
    names = {"cpu": "gloo", "cuda": "nccl"} if with_cpu_backend else {"cuda": "nccl"}
    plain_broadcast = dist.broadcast

    def backend(group, device_type):
        assert device_type in names, f"No backend type associated with device type {device_type}"
        return backend_of(group) if device_type == "cuda" else _gloo(group, device_type)

    def broadcast(tensor, src, async_op=False):
        if not tensor.is_cuda:
            return plain_broadcast(tensor, src, async_op=async_op)
        options = dist.BroadcastOptions()
        options.rootRank = src
        work = backend_of().broadcast([tensor], options)
        return work if async_op else work.wait()

    _torch.backend_names, _torch.backend, dist.broadcast = lambda group: names, backend, broadcast
