"""Every release's stores, as `_torch.stores` presents them."""

import os
import random
import socket
import subprocess
import sys
import threading

import pytest
import torch.distributed as dist

import commcheck
import features
from commcheck._base import stacks
from commcheck._torch import stores
from commcheck.testing._launch import launch
from commcheck.testing._store import serve_on
from waiting import wait_for


@pytest.fixture(params=["tcp", "file", "hash"])
def store(request, tmp_path):
    if request.param == "file":
        return dist.FileStore(str(tmp_path / "store"), 1)
    return serve_on() if request.param == "tcp" else dist.HashStore()


def test_two_clients_see_one_table(store):
    clients = [stores.usable(dist.PrefixStore("p", store)) for _ in range(2)]
    chance, table = random.Random(0), {}
    for _ in range(400):
        key, value = chance.choice("abc"), chance.randbytes(chance.choice([1, 5, 3000]))
        writer, reader = chance.sample(clients, 2)
        match chance.choice(["set", "append", "delete", "swap"]):
            case "set":
                writer.set(key, value)
                table[key] = value
            case "append":
                writer.append(key, value)
                table[key] = table.get(key, b"") + value
            case "delete":
                writer.delete_key(key)
                table.pop(key, None)
            case "swap":
                expected = chance.choice([b"", b"other", table.get(key, b"")])
                if expected == table.get(key, b""):
                    table[key] = value
                assert writer.compare_set(key, expected, value) == table.get(key, expected)
        assert writer.check([key]) == (key in table)  # also waits for a `set` to arrive
        assert reader.compare_set(key, b"?!", b"?!") == table.get(key, b"?!")


def test_jobs_that_share_a_store_under_prefixes_share_no_key(store):
    jobs = [
        dist.PrefixStore("0/", dist.PrefixStore(name, store)) for name in ("default_pg", "a", "b")
    ]
    jobs += [dist.PrefixStore("0/", store), store]
    for _ in range(2):
        counts = [stores.usable(job).add("key", 1) for job in jobs]
    assert counts == [2] * len(jobs)


@pytest.mark.parametrize("validates", [True, False])
def test_the_client_finds_the_servers_dialect_and_leaves_no_trace(validates, monkeypatch):
    monkeypatch.setenv("USE_LIBUV", "0")  # as wherever the first guess can be wrong
    server = serve_on()
    if not validates:
        features.require(not getattr(server, "libuvBackend", False), "store without libuv")
    server.add("key", 7)
    keys = server.num_keys()
    connection = socket.create_connection(("127.0.0.1", server.port), 30)
    assert stores.RawStoreClient(connection, validates).get("key") == b"7"
    assert server.num_keys() == keys


@pytest.mark.parametrize("given", [False, True])
def test_a_thread_that_waits_in_the_programs_store_holds_up_no_call(given):
    def body(rank):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        how = {"store": dist.TCPStore(*address)} if given else {"init_method": "env://"}
        dist.init_process_group("gloo", rank=rank, world_size=2, **how)
        own = dist.distributed_c10d._get_default_store()
        bottom = stores.without_prefixes(own)
        waiter = threading.Thread(target=bottom.wait, args=([f"done {rank}"],))
        waiter.start()
        wait_for(lambda: stacks.frame_of(waiter.ident).f_code.co_name == "run")
        assert commcheck.safe_broadcast_str(str(rank), 1) == "1"
        (other := dist.TCPStore(*address)).set(f"done {rank}", "")
        waiter.join()
        del other

    launch(body, 2, hosts=2, init=False, timings={"store_probe": 0.05})


def test_no_request_allocates_without_the_gil(tmp_path):
    """Python's debugging allocator aborts at that, as it does at `compare_set` in torch 2.3."""
    code = f"""
import torch.distributed as dist
from commcheck._store import StoreClient
from commcheck.testing._store import serve_on
for store in serve_on(), dist.FileStore({str(tmp_path / "store")!r}, 1), dist.HashStore():
    with StoreClient(dist.PrefixStore("p", store)).connect() as connection:
        assert connection.propose("key", b"value") == connection.wait("key") == b"value"
"""
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)
