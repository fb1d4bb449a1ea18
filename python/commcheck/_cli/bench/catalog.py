"""The collectives, types and reductions on offer, under nccl-tests' names."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    bus_factor: Callable[[int], float] = lambda ranks: 1.0
    """Bus bandwidth over algorithm bandwidth."""
    rooted: bool = False
    reduces: bool = False
    split: bool = False
    """The size counts one part for each rank."""
    typed: bool = True
    checked: bool = False
    """commcheck has a checked call for it."""


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "broadcast": Collective(rooted=True, checked=True),
    "gather": Collective(_all_but_own, rooted=True, split=True, checked=True),
    "all_gather": Collective(_all_but_own, split=True, checked=True),
    "all_reduce": Collective(lambda ranks: 2 * _all_but_own(ranks), reduces=True, checked=True),
    "reduce_scatter": Collective(_all_but_own, reduces=True, split=True, checked=True),
    "all_to_all": Collective(_all_but_own, split=True, checked=True),
    "sendrecv": Collective(),
    "barrier": Collective(typed=False, checked=True),
    "string": Collective(rooted=True, typed=False, checked=True),
    "reduce": Collective(rooted=True, reduces=True),
    "scatter": Collective(_all_but_own, rooted=True, split=True, checked=True),
}
DEFAULT_COLLECTIVES = tuple(name for name in COLLECTIVES if name not in ("reduce", "scatter"))

OPS = ("sum", "prod", "max", "min", "avg")


@dataclass(frozen=True)
class DataType:
    torch_name: str
    """Types that torch's backends refuse travel as integers of the same width."""
    itemsize: int
    exact_up_to: int
    """Every whole number up to this one is exact. 0 if torch cannot reduce the type."""
    floating: bool = False


DATATYPES = {
    "int8": DataType("int8", 1, 2**7 - 1),
    "uint8": DataType("uint8", 1, 2**8 - 1),
    "int32": DataType("int32", 4, 2**31 - 1),
    "uint32": DataType("int32", 4, 2**31 - 1),
    "int64": DataType("int64", 8, 2**62),
    "uint64": DataType("int64", 8, 2**62),
    "half": DataType("float16", 2, 2**11, floating=True),
    "float": DataType("float32", 4, 2**24, floating=True),
    "double": DataType("float64", 8, 2**53, floating=True),
    "bfloat16": DataType("bfloat16", 2, 2**8, floating=True),
    "f8e4m3": DataType("uint8", 1, 0),
    "f8e5m2": DataType("uint8", 1, 0),
}
DATATYPE_ALIASES = {
    "float16": "half",
    "fp16": "half",
    "float32": "float",
    "fp32": "float",
    "float64": "double",
    "fp64": "double",
    "bf16": "bfloat16",
    "int": "int32",
    "char": "int8",
}
