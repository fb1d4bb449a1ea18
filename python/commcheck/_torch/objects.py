"""The private torch APIs that pickling and comparing objects need. torch is never imported here."""

import re
import sys
from typing import Any


def gpu_in_use() -> int | None:
    """A GPU on which this process already has a context: the current one if it does."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    candidates = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    return next(filter(torch._C._cuda_hasPrimaryContext, candidates), None)


def untyped(storage: Any) -> Any:
    """Like `storage.untyped()`, which warns on a typed one."""
    return getattr(storage, "_untyped_storage", storage)


def typed(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def reduce_dressed(tensor: Any, bare: Any) -> Any:
    """Reduces a subclass, or a tensor with attributes, around `bare`, a plain view of it."""
    torch = sys.modules["torch"]
    reduced = tensor.__reduce_ex__(5)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    _, kind, _, state = reduced[1]
    return reduced[0], (_itself, kind, (bare,), state)


def copy_generator(generator: Any) -> Any:
    """Before torch 2.4, `copy.deepcopy` refuses one."""
    return sys.modules["torch"].Generator(generator.device).set_state(generator.get_state())


def is_fsdp_shard(tensor: Any) -> bool:
    """FullyShardedDataParallel keeps its shards in ordinary parameters."""
    return bool(getattr(tensor, "_fsdp_flattened", False))


def is_computed(tensor: Any) -> bool:
    """Whether autograd made it. Asking a view raises if its base has changed since."""
    return bool(tensor.requires_grad and (tensor._is_view() or not tensor.is_leaf))


def members_of(module: Any) -> tuple[dict[str, Any], ...]:
    """A module's own parameters, buffers and children, with those that are None or shared."""
    tables = module._parameters, module._buffers, module._modules
    return tuple(dict(table.items()) for table in tables)


def own_state_of(module: Any) -> dict[str, Any]:
    """Its entries in a state dict, such as packed weights, without its children's."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return state


def script_state_of(module: Any) -> dict[str, Any]:
    """A TorchScript module's attributes and methods. A frozen one's weights are constants."""
    compiled = module._c
    found = sys.modules["torch"]._C._jit_debug_module_iterators(compiled)
    members = {name for table in members_of(module) for name in table}
    state = {name: value for name, value in found["named_attributes"] if name not in members}
    for name in compiled._method_names():
        code, constants = compiled._get_method(name).code_with_constants
        # The number in a mangled name counts what else this process has compiled.
        state[f"{name}.code"] = re.sub(r"___torch_mangle_\d+\.", "", code)
        state[f"{name}.constants"] = constants
    return state


def _itself(value: Any) -> Any:
    return value
