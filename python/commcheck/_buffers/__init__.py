"""Host and CUDA arrays as bytes, and their checksums."""

from commcheck._buffers import host
from commcheck._buffers.arrays import array_of, example_of, kind_of
from commcheck._buffers.blocks import Block, blocks_of
from commcheck._buffers.checksum import checksum
from commcheck._buffers.host import as_tensor, host_array
from commcheck._buffers.host_buffer import Bytes, HostBuffer, host_digests
from commcheck._buffers.interface import Array, Buffer

__all__ = [
    "Array",
    "Block",
    "Buffer",
    "Bytes",
    "HostBuffer",
    "array_of",
    "as_tensor",
    "blocks_of",
    "checksum",
    "example_of",
    "host",
    "host_array",
    "host_digests",
    "kind_of",
]
