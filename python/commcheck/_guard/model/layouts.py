"""How a tensor lies in memory, and which calls read memory without asking. Pure."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Spec(NamedTuple):
    dtype: Any
    shape: Sequence[int]
    strides: Sequence[int] | None  # None if sparse

    def dimensions(self) -> list[tuple[int, int]]:
        """The size and stride of those that matter to the layout."""
        if self.strides is None or 0 in self.shape:
            return []
        return [each for each in zip(self.shape, self.strides, strict=True) if each[0] != 1]

    def order(self) -> tuple[int, ...] | None:
        """The dimensions from the slowest to the fastest, unless that is their usual order."""
        strides = [stride for _, stride in self.dimensions()]
        order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
        return None if 0 in strides or order == sorted(order) else tuple(order)

    def is_dense(self) -> bool:
        """Whether the values fill one block of memory, each once."""
        filled = 1
        for size, stride in sorted(self.dimensions(), key=lambda each: each[1]):
            if stride != filled:
                return False
            filled *= size
        return True

    def is_contiguous(self) -> bool:
        return self.is_dense() and self.order() is None


# Gloo on the CPU, by its release, and NCCL. Nothing is assumed of other backends.
GLOO, OLD_GLOO, NCCL = "gloo", "gloo up to torch 2.8", "nccl"

_IN_PLACE = ("all_reduce", "broadcast", "reduce")
# One tensor holds the parts of all ranks.
_GATHERS_INTO_ONE = ("all_gather_into_tensor", "all_gather_into_tensor_coalesced")
_SCATTERS_FROM_ONE = ("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced")
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def is_uneven(call: str, outputs: Sequence[Spec]) -> bool:
    """NCCL gathers parts of different shapes, by one broadcast for each."""
    return call == "all_gather" and len({tuple(each.shape) for each in outputs}) > 1


def memory_order(
    call: str, inputs: Sequence[Spec], outputs: Sequence[Spec], place: int, reader: str
) -> list[tuple[int, ...] | None]:
    """The orders that must be the same on all ranks, because bytes are paired as they lie."""
    paired: Sequence[Spec] = ()
    if call in _IN_PLACE and reader in (GLOO, OLD_GLOO, NCCL):
        paired = inputs[:1]
    elif reader == NCCL:
        if call in _GATHERS_INTO_ONE:
            paired = inputs
        elif call in _SCATTERS_FROM_ONE or is_uneven(call, outputs):
            paired = outputs
    elif reader in (GLOO, OLD_GLOO):
        if call == "scatter":
            paired = outputs[:1]
        elif call == "reduce_scatter":
            paired = [outputs[0] if i == place else each for i, each in enumerate(inputs)]
        elif call in _SCATTERS_FROM_ONE:
            paired = inputs
    return [each.order() for each in paired]


def misreading(call: str, inputs: Sequence[Spec], outputs: Sequence[Spec], reader: str) -> str:
    """What the backend would misread whatever the other ranks do, if anything."""
    misread: list[Spec] = []
    if reader == NCCL:
        misread = _misread_by_nccl(call, inputs, outputs)
    elif reader in (GLOO, OLD_GLOO):
        misread = _misread_by_gloo(call, inputs, outputs, reader)
    if not misread:
        return ""
    return (
        f"a non-contiguous tensor among its arguments: shape {tuple(misread[0].shape)}, "
        f"strides {tuple(misread[0].strides or ())}"
    )


def _misread_by_gloo(
    call: str, inputs: Sequence[Spec], outputs: Sequence[Spec], reader: str
) -> list[Spec]:
    dense: Sequence[Spec] = ()
    alike: Sequence[Spec] = ()
    contiguous: Sequence[Spec] = ()
    if call in _IN_PLACE:
        dense = inputs[:1]
    elif call == "reduce_scatter":
        dense = outputs
    elif call == "scatter":
        dense = alike = [*outputs, *inputs]
    elif call == "all_to_all_single" and inputs[0].is_contiguous():
        contiguous = outputs
    elif call == "all_to_all_single" and len(inputs[0].shape) < 4:  # where it is not refused
        dense = [*inputs, *outputs]
    elif call == "gather" and reader == OLD_GLOO:
        contiguous = inputs
    return [
        *(each for each in dense if not each.is_dense()),
        *(each for each in alike if each.order() != alike[0].order()),
        *(each for each in contiguous if not each.is_contiguous()),
    ]


def _misread_by_nccl(call: str, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> list[Spec]:
    if call == "scatter":
        return [each for each in [*outputs, *inputs] if not each.is_dense()]
    if call == "gather" or is_uneven(call, outputs):
        return [each for each in outputs if not each.is_dense()]
    if call in _GATHERS_INTO_ONE:
        pairs = list(zip(inputs, outputs, strict=False))
    elif call in _SCATTERS_FROM_ONE:
        pairs = list(zip(outputs, inputs, strict=False))
    else:
        return []
    if call == "all_gather_into_tensor" and not all(map(_has_memory_format, [*inputs, *outputs])):
        return []  # torch raises, and the program may go on to pass a copy
    return [
        each
        for part, whole in pairs
        if not _lie_end_to_end(part, whole)
        for each in (part, whole)
        if not each.is_contiguous()
    ]


def _has_memory_format(spec: Spec) -> bool:
    """Whether it is contiguous, or has its channels last."""
    if spec.strides is None or spec.is_contiguous():
        return spec.strides is not None
    axes = _CHANNELS_LAST.get(len(spec.shape), range(len(spec.shape)))
    shape, strides = [spec.shape[i] for i in axes], [spec.strides[i] for i in axes]
    return Spec(spec.dtype, shape, strides).is_contiguous()


def _lie_end_to_end(part: Spec, whole: Spec) -> bool:
    """Whether copies of the part's memory, one after another, give the whole its values."""
    if not (part.is_dense() and whole.is_dense()):
        return False
    own, joint = part.dimensions(), whole.dimensions()
    sizes, joint_sizes = [size for size, _ in own], [size for size, _ in joint]
    if joint_sizes[1:] == sizes:  # stacked
        return joint[1:] == own
    if own and joint and joint_sizes[1:] == sizes[1:]:  # concatenated
        return joint[1:] == own[1:] and joint[0][1] == own[0][1]
    return True  # such as a flat buffer, which may stand for any order
