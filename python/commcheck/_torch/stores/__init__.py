"""c10d's stores. Only `serve_from` imports torch."""

from commcheck._torch.stores.adapter import (
    PrefixedClient,
    of_default_group,
    ping,
    serve_from,
    tcp_address,
    usable,
)
from commcheck._torch.stores.prefixes import PREFIX_IN_GIVEN_STORE, USUAL_PREFIX, without_prefixes
from commcheck._torch.stores.tcp_client import RawStoreClient, WrongReplyError

__all__ = [
    "PREFIX_IN_GIVEN_STORE",
    "USUAL_PREFIX",
    "PrefixedClient",
    "RawStoreClient",
    "WrongReplyError",
    "of_default_group",
    "ping",
    "serve_from",
    "tcp_address",
    "usable",
    "without_prefixes",
]
