"""Asks mpirun which host has rank 0. Its variables do not say, and no MPI library is needed."""

import ctypes
import ctypes.util
import os
import socket

from commcheck._cli.bench.findings import MISSING_RANK, Abort


def ask_pmi(rank: int, timeout: float) -> tuple[str, str] | None:
    """Rank 0's host and the job's name, over the PMI-1 socket that MPICH's mpiexec hands down."""
    descriptor = os.environ.get("PMI_FD", "")
    if not descriptor.isdecimal():
        return None
    try:
        with socket.socket(fileno=os.dup(int(descriptor))) as link, link.makefile("rw") as stream:
            link.settimeout(timeout)

            def ask(request: str) -> dict[str, str]:
                print(f"cmd={request}", file=stream, flush=True)
                return dict(word.partition("=")[::2] for word in stream.readline().split())

            ask("init pmi_version=1 pmi_subversion=1")
            job = ask("get_my_kvsname")["kvsname"]
            if rank == 0:
                ask(f"put kvsname={job} key=commcheck-host value={socket.gethostname()}")
            ask("barrier_in")
            host = ask(f"get kvsname={job} key=commcheck-host")["value"]
            ask("finalize")
            return host, job
    except TimeoutError:
        raise Abort(
            MISSING_RANK,
            f"mpiexec started more ranks than joined within {timeout:g} s; "
            "set MASTER_ADDR and MASTER_PORT to have them named",
        ) from None
    except (OSError, KeyError):
        return None


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _StringValue(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def ask_pmix() -> str | None:
    """Rank 0's host, from the PMIx server of Open MPI's mpirun."""
    library = ctypes.util.find_library("pmix")
    if library is None:
        return None
    pmix = ctypes.CDLL(library)
    no_directives = (None, ctypes.c_size_t(0))
    process = _Process()
    if pmix.PMIx_Init(ctypes.byref(process), *no_directives) != 0:
        return None
    process.rank = 0
    value = ctypes.POINTER(_StringValue)()
    failed = pmix.PMIx_Get(
        ctypes.byref(process), b"pmix.hname", *no_directives, ctypes.byref(value)
    )
    host = None if failed else os.fsdecode(value.contents.string)
    pmix.PMIx_Finalize(*no_directives)
    return host
