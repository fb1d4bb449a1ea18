"""What the design takes from torch. A failure here says which assumption a new release broke."""

import threading
import time
import weakref

import pytest
import torch.distributed as dist

from commcheck import _torch
from commcheck._native import host
from commcheck._store.client import StoreClient
from commcheck.testing._store import serve_on


@pytest.fixture(params=["tcp", "file"])
def client(request, tmp_path):
    if request.param == "file":
        client = StoreClient(dist.PrefixStore("p", dist.FileStore(str(tmp_path / "store"), 1)))
    else:
        client = StoreClient(dist.PrefixStore("p", serve_on()))
        assert host.listens_on(client.port) and not host.listens_on(1)
    yield client
    client.close()


def test_the_first_proposal_stands_and_a_peek_writes_nothing(client):
    with client.connect() as store:
        assert (store.peek("k"), store.has("k")) == (b"", False)
        assert [store.propose("k", b"\0a"), store.propose("k", b"b"), store.peek("k")] == [
            b"\0a"
        ] * 3
        store.delete("k")
        assert store.propose("k", b"c") == b"c"


def test_a_wait_blocks_no_other_thread_and_outlasts_a_peek(client):
    waiting = client.start(lambda store: store.wait("k"))
    with client.connect() as store:
        for _ in range(5):
            time.sleep(0.02)
            store.peek("k")
        assert not waiting.wait(0.05)
        store.propose("k", b"value")
    assert waiting.wait(30) and waiting.result() == b"value"


def test_appends_from_many_threads_are_all_kept(client):
    def post(number):
        with client.connect() as store:
            store.append("log", b"%d" % number)
            store.add("count", 1)

    threads = [threading.Thread(target=post, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with client.connect() as store:
        assert sorted(map(int, store.peek("log").split())) == list(range(store.add("count", 0)))


@pytest.mark.ranks(2, group_timeout=77)
def test_a_group_tells_its_facts_and_is_freed_when_destroyed(rank):
    group = weakref.ref(_torch.default_group())
    assert _torch.timeout_of(group()) == 77
    assert _torch.global_ranks(group()) == [0, 1]
    assert _torch.backend_names(group())["cpu"] == "gloo"
    assert _torch.is_non_member(dist.new_group([0])) == (rank == 1)
    dist.barrier()
    dist.destroy_process_group()
    assert group() is None and _torch.default_group() is None
