"""Where a store's keys lie in the server or the file beneath it. torch does not tell."""

import os
import sys
import uuid
from typing import Any

from commcheck._torch import distributed

# Those of the default group: as init_process_group makes its store, and as it takes a given one.
USUAL_PREFIX, PREFIX_IN_GIVEN_STORE = "default_pg/0//", "0//"

_OWN_PREFIX = "commcheck/prefix"


def layers_of(store: Any) -> list[Any]:
    """From `store` down to the one that is no PrefixStore."""
    layers, kind = [store], getattr(sys.modules.get("torch.distributed"), "PrefixStore", None)
    while kind and isinstance(layers[-1], kind):
        layers.append(layers[-1].underlying_store)
    return layers


def without_prefixes(store: Any) -> Any:
    return layers_of(store)[-1]


def known_prefix(store: Any) -> str | None:
    """What `find_prefix` would give, where that takes no request."""
    default: Any = distributed.default_group()
    if (depth := len(layers_of(store)) - 1) == 0:
        return ""
    if not distributed.is_registered(default) or distributed.store_of(default) is not store:
        return None
    if depth == 1:
        return PREFIX_IN_GIVEN_STORE
    is_usual = depth == 2 or (depth == 3 and _attempt())
    return USUAL_PREFIX if is_usual and distributed.made_own_store() else None


def find_prefix(store: Any, client: Any) -> str:
    """A prefix for `client` that all ranks with this store find, and no others.

    This waits while another thread of the program waits in `store`.
    """
    mark = f"{_OWN_PREFIX}/{uuid.uuid4().hex}"
    store.add(mark, 1)
    try:
        # Later releases dropped the attempt. Without it, `commcheck status` finds the keys.
        if any(client.check([each + USUAL_PREFIX + mark]) for each in {"", _attempt()}):
            return USUAL_PREFIX
        if client.check([PREFIX_IN_GIVEN_STORE + mark]):
            return PREFIX_IN_GIVEN_STORE
    finally:
        store.delete_key(mark)
    if store.add(f"{_OWN_PREFIX}/turn", 1) == 1:
        store.set(_OWN_PREFIX, f"{mark}/")
    return str(store.get(_OWN_PREFIX).decode())


def _attempt() -> str:
    """What torchrun's workers may put before their keys in the agent's store."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return ""
    return f"/worker/attempt_{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/"
