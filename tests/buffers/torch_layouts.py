"""Tensors whose memory is not simply their values in order."""

import torch

from buffers.cases import DATA


def sample(dtype, device):
    raw = torch.frombuffer(bytearray(DATA[:1920]), dtype=torch.uint8) % 2
    return raw.to(device).view(dtype).reshape(6, -1)


LAYOUTS = {
    "plain": lambda device: sample(torch.float32, device),
    "misaligned": lambda device: sample(torch.uint8, device).flatten()[3:],
    "transposed": lambda device: sample(torch.bfloat16, device).T,
    "column": lambda device: sample(getattr(torch, "uint16", torch.int16), device)[:, 1],
    "float8": lambda device: sample(torch.float8_e4m3fn, device)[::2],
    "bool": lambda device: sample(torch.bool, device)[:, ::3],
    "one strided element": lambda device: sample(torch.int64, device)[:1, 1],
    "0-d": lambda device: sample(torch.float64, device)[1, 1],
    "empty": lambda device: sample(torch.int32, device)[:0, 1],
    "conjugate": lambda device: sample(torch.complex64, device).conj(),
    "negative": lambda device: sample(torch.complex64, device)[0, :1].conj().imag,
    "parameter": lambda device: torch.nn.Parameter(sample(torch.float32, device).T),
    "inference": torch.inference_mode()(lambda device: sample(torch.int32, device).T),
}


def values_as_bytes(tensor):
    resolved = tensor.detach().cpu().resolve_conj().resolve_neg()
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return resolved.view(same_size[tensor.itemsize]).numpy().tobytes()
