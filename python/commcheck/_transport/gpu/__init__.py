"""Transports that involve a GPU. CPU calls that need none do not import this."""

from commcheck._transport.gpu.earlier_work import await_values
from commcheck._transport.gpu.own_gpu import own_gpu
from commcheck._transport.gpu.pipeline import Load, Pipeline, Span
from commcheck._transport.gpu.prepare import prepare_cuda, prepare_staged, run_alone, run_on_gpu

__all__ = [
    "Load",
    "Pipeline",
    "Span",
    "await_values",
    "own_gpu",
    "prepare_cuda",
    "prepare_staged",
    "run_alone",
    "run_on_gpu",
]
