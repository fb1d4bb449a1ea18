"""What the guard's use of the agreement leaves in the store."""

import torch.distributed as dist

import features
from commcheck._comm.registry import current_registry
from commcheck._guard.compare.exchange import HashExchange
from commcheck.testing._launch import launch
from waiting import wait_for


@features.needs(features.LIST_KEYS, "list_keys")
def test_the_guards_greeting_and_letters_leave_no_keys():
    def body(rank):
        watcher = current_registry().watcher
        exchange = HashExchange(watcher, 2, lambda *_: None)
        assert exchange.met.wait(30) and exchange.spans_hosts()
        if rank == 0:
            exchange.close()
        dist.barrier()
        watcher.client.run(lambda store: exchange._send(store, 0, {"outcomes": []}), 30)
        dist.barrier()
        exchange.close()
        dist.barrier()
        store = dist.distributed_c10d._get_default_store()
        wait_for(lambda: not any("guard/" in key for key in store.list_keys()))

    launch(body, 2, hosts=2)
