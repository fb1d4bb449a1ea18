"""torch's `c10d` operators, and how to read their arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

REDUCTIONS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


class Dispatched(NamedTuple):
    """A collective on its way to the backend. Ranks are places in the group."""

    call: str
    group: dist.ProcessGroup
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    peer: int | None  # the root, or the other end of a send or receive
    reduction: str | None  # empty if the call has one that cannot be read
    synchronous: bool
    timeout: int  # in milliseconds; negative for the group's
    extra: tuple[Any, ...]  # the tag, or the split sizes


class Operator(NamedTuple):
    """The names of an operator's arguments."""

    call: str
    inputs: str = ""
    outputs: str = ""
    peer: str = ""
    reduction: str = ""
    extra: tuple[str, ...] = ()


OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors", "tensors", "", "reduce_op"),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", "tensors", "tensors", "", "reduce_op"),
    "broadcast_": Operator("broadcast", "tensors", "tensors", "root_rank"),
    "reduce_": Operator("reduce", "tensors", "tensors", "root_rank", "reduce_op"),
    "allgather_": Operator("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": Operator("all_gather_into_tensor", "input_tensor", "output_tensor"),
    "allgather_coalesced_": Operator("all_gather_coalesced", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": Operator(
        "all_gather_into_tensor_coalesced", "inputs", "outputs"
    ),
    "gather_": Operator("gather", "input_tensors", "output_tensors", "root_rank"),
    "gather_into_tensor_": Operator(
        "gather_into_tensor", "input_tensor", "output_tensor", "root_rank"
    ),
    "scatter_": Operator("scatter", "input_tensors", "output_tensors", "root_rank"),
    "reduce_scatter_": Operator(
        "reduce_scatter", "input_tensors", "output_tensors", "", "reduce_op"
    ),
    "_reduce_scatter_base_": Operator(
        "reduce_scatter_tensor", "input_tensor", "output_tensor", "", "reduce_op"
    ),
    "reduce_scatter_tensor_coalesced_": Operator(
        "reduce_scatter_tensor_coalesced", "inputs", "outputs", "", "reduce_op"
    ),
    "alltoall_": Operator("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": Operator(
        "all_to_all_single", "input", "output", extra=("input_split_sizes", "output_split_sizes")
    ),
    "barrier": Operator("barrier", "tensor"),
    "monitored_barrier_": Operator("monitored_barrier", "tensor"),
    "send": Operator("send", "tensors", "", "dst", extra=("tag",)),
    "recv_": Operator("recv", "", "tensors", "src", extra=("tag",)),
    "recv_any_source_": Operator("recv", "", "tensors", extra=("tag",)),
}


class Reader:
    """Raises KeyError if the schema is not as expected."""

    def __init__(self, schema: Any, operator: Operator, synchronous: bool = False) -> None:
        """`synchronous` is for a schema that does not tell."""
        self._synchronous = synchronous
        arguments = schema.arguments
        index = {argument.name: position for position, argument in enumerate(arguments)}
        self.call = operator.call
        self.group = index["process_group"]
        self._peer, self.reduction = (index[name] if name else None for name in operator[3:5])
        self._inputs, self._outputs = (_tensors_at(arguments, index, n) for n in operator[1:3])
        self._extra = [index[name] for name in operator.extra]
        self._async_op, self._timeout = index.get("async_op"), index.get("timeout")
        self._defaults = tuple(argument.default_value for argument in arguments)

    def first_tensor(self, given: tuple[Any, ...]) -> torch.Tensor:
        first: torch.Tensor = (self._inputs(given) or self._outputs(given))[0]
        return first

    def read(
        self, given: tuple[Any, ...], group: dist.ProcessGroup, reduction: int | None
    ) -> Dispatched:
        """The dispatcher drops trailing arguments that are at their default."""
        args = given + self._defaults[len(given) :]
        return Dispatched(
            self.call,
            group,
            self._inputs(args),
            self._outputs(args),
            None if self._peer is None else args[self._peer],
            None if self.reduction is None else REDUCTIONS.get(reduction, ""),
            self._synchronous if self._async_op is None else not args[self._async_op],
            -1 if self._timeout is None else args[self._timeout],
            tuple([args[position] for position in self._extra]),
        )


def _tensors_at(arguments: Any, index: dict[str, int], name: str) -> Callable[[Any], Any]:
    if not name:
        return lambda args: ()
    at = index[name]
    readers: dict[str, Callable[[Any], Any]] = {
        "Tensor": lambda args: (args[at],),
        "List[Tensor]": lambda args: args[at],
        "List[List[Tensor]]": lambda args: [tensor for row in args[at] for tensor in row],
    }
    return readers[str(arguments[at].type)]
