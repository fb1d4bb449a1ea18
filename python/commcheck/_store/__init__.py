"""The job's c10d store, used so that no request can block a caller for good."""

from commcheck._store import election, mailbox
from commcheck._store.client import Connection, StoreClient, StoreLost
from commcheck._store.election import elect, publish_once
from commcheck._store.server import Address, connect, is_gloos_network, own_addresses, serve

__all__ = [
    "Address",
    "Connection",
    "StoreClient",
    "StoreLost",
    "connect",
    "elect",
    "election",
    "is_gloos_network",
    "mailbox",
    "own_addresses",
    "publish_once",
    "serve",
]
