"""Reductions of arrays. Parts travel checksummed, and are combined in the order of the ranks."""

# Otherwise each call would evaluate the annotations of its inner functions.
from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from commcheck._base import CommCheckError
from commcheck._buffers import Array, Block, Buffer, blocks_of
from commcheck._comm import Call
from commcheck._native import reduce
from commcheck._ops.steps import Slices, cut, in_host_memory, split_evenly, step_bytes
from commcheck._protocol import EVERYBODY, NOBODY
from commcheck._transport import (
    Buffers,
    Plan,
    plan_all_to_all,
    plan_gather,
    record_room,
    run_locally,
    transfer,
)

# Up to this, over all ranks, one transfer of everything to everybody beats two smaller ones.
_GATHERED_BYTES = 256 << 10
# Between two ranks it moves no more bytes, and only loses once they leave the cache.
_GATHERED_IN_PAIR = 8 << 20

_OPS = {"sum": "SUM", "avg": "AVG", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_LOST = "The input is lost, since part of it is overwritten, and the group is unusable."


def name_of_op(op: Any) -> str:
    if isinstance(op, str):
        if op in _OPS:
            return str.__str__(op)
        shown = repr(op)
    else:
        ops = getattr(sys.modules.get("torch.distributed"), "ReduceOp", None)
        if ops is None or not isinstance(op, ops):
            raise TypeError(f"op must be a string or a ReduceOp, not {type(op).__name__}")
        kind = getattr(op, "op", op).name
        for name, member in _OPS.items():
            if member == kind:
                return name
        shown = f"ReduceOp.{kind}"
    raise ValueError(f'op must be "sum", "avg", "prod", "min" or "max", not {shown}')


def declare_lost(call: Call, error: BaseException) -> None:
    """A retry would add partial sums, so there must be none."""
    if isinstance(error, CommCheckError):
        error.args = (f"{error}\n  {_LOST}",)
        if error.group_usable:
            call.comm.break_with(error)
            call.comm.rounds.leave(f"lost its input in {call.title}")
    elif hasattr(error, "add_note"):  # an interrupt, with which the call has left the group
        error.add_note(f"{call.title}: {_LOST}")


def require_reducible(array: Array, op: str) -> None:
    if reduce.supports(array.dtype, op):
        return
    if not reduce.supports(array.dtype, "sum"):
        raise TypeError(f"values of dtype {array.dtype} cannot be reduced")
    advice = "they have no order" if op != "avg" else 'convert them to floats, or take the "sum"'
    raise TypeError(f'op "{op}" makes no sense for values of dtype {array.dtype}: {advice}')


class Reduction:
    """One call's reduction, on one rank."""

    # From the same round on every rank: the program's array holds neither the input nor the result.
    overwritten = False

    def __init__(self, call: Call, op: str) -> None:
        self.call, self.op = call, op
        self._spare: Buffer | None = None

    def all_reduce(self, array: Array) -> Callable[[], object]:
        """In place. Returns what is left to do once the call is over, which cannot fail."""
        require_reducible(array, self.op)
        if self._rides(array):
            opened = array.open()
            payloads = self._agree(array, in_host_memory(array.read()).tobytes(), EVERYBODY)
            return partial(self._fold_payloads, array, opened, payloads)
        array.require_writable()
        self._agree(array, b"", NOBODY)
        return self.all_reduce_agreed(array)

    def all_reduce_into(self, array: Array, result: Buffer) -> None:
        """For ranks that have agreed on the array. `result` may be its own memory."""
        for block in self._blocks(array):
            part = result.part(block.start, block.stop)
            self._reduce_block(array.block(block.slices), block, lambda: part)()  # noqa: B023

    def reduce_scatter(self, array: Array) -> Any:
        require_reducible(array, self.op)
        if not array.shape:
            raise ValueError("the tensor needs at least one dimension to be split along")
        me, ranks, rest = self.call.comm.group_rank, self.call.comm.size, array.shape[1:]
        rows, row = split_evenly(array.shape[0], ranks), math.prod(rest) * array.itemsize
        bounds = list(itertools.pairwise(itertools.accumulate(rows, initial=0)))
        if self._rides(array):
            result, out = array.empty((rows[me], *rest))
            payloads = self._agree(array, in_host_memory(array.read()).tobytes(), EVERYBODY)
            own = slice(bounds[me][0] * row, bounds[me][1] * row)
            self._fold_payloads(array, out, [payload[own] for payload in payloads], commit=False)
            return result
        parts = [array.block((slice(*each),)) for each in bounds]
        self._agree(array, b"", NOBODY)
        result, out = run_locally(self.call, array.gpu, lambda: array.empty(parts[me].shape))
        limit = step_bytes(self.call, array.gpu) // ranks
        for block in blocks_of(parts[0].shape, array.itemsize, limit):
            pieces = [part.block(block.slices) for part in parts]
            self._scatter_block(pieces, block, out.part(block.start, block.stop))
        return result

    def _rides(self, array: Array) -> bool:
        """Whether the first round carries the values."""
        return array.gpu is None and array.nbytes <= record_room(self.call, "all_gather")

    def _agree(self, array: Array, payload: bytes, source: int) -> Sequence[bytes]:
        described = array.dtype, array.shape
        return self.call.agree(None, *described, payload, source, array.device_type, self.op)

    def _fold_payloads(
        self, array: Array, out: Any, payloads: Sequence[bytes], commit: bool = True
    ) -> None:
        reduce.fold(array.dtype, self.op, out.parts[0], payloads)
        if commit:
            array.commit(out)

    def _blocks(self, array: Array) -> list[Block]:
        self._spare = None
        return list(blocks_of(array.shape, array.itemsize, step_bytes(self.call, array.gpu)))

    def all_reduce_agreed(self, array: Array) -> Callable[[], object]:
        if self.call.comm.size == 1:
            return lambda: None
        blocks = self._blocks(array)
        if len(blocks) == 1:
            return self._reduce_in_place(array, blocks[0], protect=True)
        for block in blocks:
            finish = self._reduce_in_place(array.block(block.slices), block, protect=False)
            self.overwritten = True
            run_locally(self.call, array.gpu, finish)
        return lambda: None

    def _reduce_in_place(self, piece: Array, block: Block, protect: bool) -> Callable[[], None]:
        """With `protect`, only the function that is returned writes to the piece."""
        opened: list[Buffer] = []  # and then where the result is, if that is elsewhere
        spared = protect and not self._gathers(piece)

        def allocate_result() -> Buffer:
            opened.append(piece.open())
            if spared:
                opened.append(piece.scratch(block.size))
            return opened[-1]

        fold = self._reduce_block(piece, block, allocate_result, overwrites=not protect)

        def finish() -> None:
            fold()
            piece.overwrite(opened[0], opened[-1])

        return finish

    def _gathers(self, piece: Array) -> bool:
        """Whether every rank gets every value."""
        ranks = self.call.comm.size
        most = _GATHERED_IN_PAIR if ranks <= 2 else _GATHERED_BYTES
        return piece.gpu is None and ranks * piece.nbytes <= most

    def _reduce_block(
        self, piece: Array, block: Block, result: Callable[[], Buffer], overwrites: bool = False
    ) -> Callable[[], None]:
        """Returns the work that is left. It cannot fail, and on a GPU there is none."""
        me, ranks = self.call.comm.group_rank, self.call.comm.size
        out: list[Buffer] = []
        operands: list[Buffer] = []

        def allocate_whole() -> Buffers:
            out.append(result())
            operands.extend(self._operands(piece, piece.read()))
            return operands[me], dict(enumerate(operands))

        if self._gathers(piece):
            plan = plan_gather(me, None, (block.size,) * ranks)
            self._transfer(piece, plan, allocate_whole, block, "the input")
            return lambda: piece.fold(self.op, out[0], operands)

        sizes = [n * piece.itemsize for n in split_evenly(math.prod(piece.shape), ranks)]

        def allocate_slices() -> Buffers:
            source = piece.read()
            out.extend(cut(result(), sizes))
            start = sum(sizes[:me])
            operands.extend(self._operands(piece, source.part(start, start + sizes[me])))
            return source, dict(enumerate(operands))

        def fold_own_slice() -> Buffers:
            piece.fold(self.op, out[me], operands)
            return out[me], dict(enumerate(out))

        plan = plan_all_to_all(me, sizes, [sizes[me]] * ranks, sizes[0])
        self._transfer(piece, plan, allocate_slices, block, "the receiver's slice of the input")
        self.overwritten |= overwrites
        plan = plan_gather(me, None, tuple(sizes))
        self._transfer(piece, plan, fold_own_slice, block, "the sender's slice of the result")
        return lambda: None

    def _scatter_block(self, pieces: Sequence[Array], block: Block, out: Buffer) -> None:
        me, sizes = self.call.comm.group_rank, [piece.nbytes for piece in pieces]
        own, operands = pieces[me], list[Buffer]()

        def allocate() -> Buffers:
            sources = [piece.read() for piece in pieces]
            operands.extend(self._operands(own, sources[me]))
            return Slices(sources), dict(enumerate(operands))

        plan = plan_all_to_all(me, sizes, [sizes[me]] * len(sizes), block.size)
        self._transfer(own, plan, allocate, block, "the receiver's part")
        run_locally(self.call, own.gpu, lambda: own.fold(self.op, out, operands))

    def _operands(self, piece: Array, own: Buffer) -> list[Buffer]:
        """By rank: `own`, and as much room for each other rank's. Steps reuse that memory."""
        others = self.call.comm.size - 1
        if self._spare is None or self._spare.size < others * own.size:
            self._spare = piece.scratch(others * own.size)
        operands = cut(self._spare, [own.size] * others)
        operands.insert(self.call.comm.group_rank, own)
        return operands

    def _transfer(
        self, piece: Array, plan: Plan, allocate: Callable[[], Buffers], block: Block, what: str
    ) -> None:
        where = f", in the step that begins at byte {block.start}" if block.slices else ""
        meet = partial(self.call.step, "allocate")
        transfer(self.call, plan, allocate, meet, piece.gpu, f"These bytes are {what}{where}.")
