"""Looks up one name. The resolver can block for minutes, so even this is a probe."""

import socket
from collections.abc import Callable


def run(emit: Callable[..., None], name: str) -> None:
    try:
        entries = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        emit(error=getattr(error, "strerror", None) or str(error))
        return
    addresses = list(dict.fromkeys(entry[4][0] for entry in entries))
    own = None
    for family, kind, _, _, endpoint in entries:
        try:
            with socket.socket(family, kind) as trial:
                trial.bind(endpoint)
        except OSError:
            continue
        own = endpoint[0]
        break
    emit(addresses=addresses, own_address=own)
