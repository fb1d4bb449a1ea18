"""Transports that involve a GPU. CPU calls that need none do not import this."""

from commcheck._transport.gpu.prepare import prepare_cuda, prepare_staged, run_alone

__all__ = ["prepare_cuda", "prepare_staged", "run_alone"]
