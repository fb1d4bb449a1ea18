"""What agreement costs as a job grows, and whether anything piles up as it runs.

    python bench/scale.py [real] [simulated] [soak]

real:       64 ranks, on one host and on 8.
simulated:  up to 1,024 ranks. A thread stands for each host and runs the real store rounds, record
            codec and verdict function against a real TCPStore.
soak:       100,000 calls on 2 hosts of 2 ranks, counting memory, descriptors and store keys.
"""

import argparse
import functools
import gc
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch.distributed as dist

import commcheck
from commcheck._protocol.record import Record, pack_records, sign
from commcheck._protocol.verdict import GO, MISMATCH
from commcheck._rounds.hierarchy import judge_hosts
from commcheck._rounds.store import StoreRounds
from commcheck._store.client import StoreClient
from commcheck.testing import run_ranks
from commcheck.testing._store import serve_on

TEXT = "/scratch/job-000123/results/tmp_k2x9q7ab"


def real() -> None:
    def body(rank: int) -> tuple[list[float], int]:
        def plain(root: int) -> None:
            dist.broadcast_object_list([TEXT], root)

        def checked(root: int) -> None:
            commcheck.safe_broadcast_str(TEXT, root)

        seconds = []
        for work, calls in [(checked, 1), (checked, 64), (plain, 64)]:
            dist.barrier()
            start = time.perf_counter()
            for root in range(calls):
                work(root)
            seconds.append((time.perf_counter() - start) / calls)
        time.sleep(6 * (rank % 2))
        try:
            commcheck.safe_barrier(timeout=3)
        except commcheck.MissingRankError as error:
            assert error.ranks == tuple(range(1, 64, 2)), error
            dist.barrier()
            return seconds, len(str(error).splitlines())
        raise AssertionError("half the ranks were late, and nothing was raised")

    os.environ["COMMCHECK_WARN_AFTER"] = "1h"
    for hosts in (1, 8):
        results: Any = run_ranks(body, 64, hosts=hosts, timeout=600)
        first, ours, theirs = np.max([seconds for seconds, _ in results], axis=0) * 1e3
        print(
            f"64 ranks on {hosts} host(s): first call {first:.0f} ms, then {ours:.2f} ms against "
            f"{theirs:.1f} ms for broadcast_object_list ({theirs / ours:.1f}x faster); "
            f"32 late ranks take {results[0][1]} lines"
        )


class Counting:
    """A store client that counts its requests."""

    def __init__(self, client: Any, counts: Counter[str]) -> None:
        self._client, self._counts = client, counts

    def __getattr__(self, name: str) -> Any:
        self._counts[name] += 1
        return getattr(self._client, name)


def simulate(size: int, per_host: int, calls: int = 20) -> None:
    server = serve_on()
    client = StoreClient(server)
    ranks = range(size)
    hosts = [ranks[first : first + per_host] for first in ranks[::per_host]]
    rounds = StoreRounds("job", len(hosts))
    deciding = []

    def decide(number: int, entries: dict[int, Any]) -> Any:
        start = time.thread_time()
        verdict = judge_hosts(ranks, hosts, entries, number, 0)
        deciding.append(time.thread_time() - start)
        return verdict

    def host(party: int) -> tuple[int, float, int]:
        counts: Counter[str] = Counter()
        with client.connect() as store:
            store.client = Counting(store.client, counts)
            for number in range(1, calls + 2):
                records = {
                    rank: Record(
                        sign(call="safe_broadcast_str", root=0, tag=rank if number > calls else 0),
                        b"" if rank else TEXT.encode(),
                        b"train.py:40",
                    )
                    for rank in hosts[party]
                }
                entry, judge = pack_records(records), functools.partial(decide, number)
                verdict = rounds.take_part(store, number, party, entry, judge)
                if number == 1:
                    start = time.perf_counter()
                if number == calls:
                    seconds = (time.perf_counter() - start) / (calls - 1)
                assert verdict and verdict.kind == (GO if number <= calls else MISMATCH)
                assert number > calls or verdict.payloads == [TEXT.encode()]
        assert verdict
        return counts.total(), seconds, len(verdict.message.splitlines())

    with ThreadPoolExecutor(len(hosts)) as pool:
        requests, seconds, lines = zip(*pool.map(host, range(len(hosts))), strict=True)
    per_call = sum(requests) / (calls + 1)
    print(
        f"{size:>6}{len(hosts):>7}{per_call:>17.0f}{per_call / len(hosts):>8.2f}"
        f"{max(seconds) * 1e3:>11.1f}{np.median(deciding) * 1e3:>13.2f}{server.num_keys():>6}"
        f"{lines[0]:>21}"
    )
    client.close()


def simulated() -> None:
    print(
        " ranks  hosts  requests a call  a host  ms a call  ms to judge  keys  lines if all differ"
    )
    for size, per_host in [(64, 8), (256, 8), (1024, 8), (1024, 1)]:
        simulate(size, per_host)


def soak() -> None:
    def body(rank: int) -> list[tuple[int, int, int, int]]:
        process, store = psutil.Process(), dist.distributed_c10d._get_default_store()
        data = np.zeros(20_000, np.uint8)
        samples = []
        for number in range(1, 100_001):
            if number % 100:
                commcheck.safe_broadcast_str(TEXT, number % 4, tag=f"step {number}")
            else:
                commcheck.safe_all_gather(data)
            if number in (5_000, 50_000, 100_000):
                gc.collect()
                dist.barrier()
                samples.append(
                    (number, process.memory_info().rss, process.num_fds(), store.num_keys())
                )
                dist.barrier()
        return samples

    results: Any = run_ranks(body, 4, hosts=2, timeout=1800)
    for calls, memory, descriptors, keys in np.max(results, axis=0):
        print(f"after {calls:>6} calls: {memory >> 10} KiB, {descriptors} descriptors, {keys} keys")


if __name__ == "__main__":
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    parts = {part.__name__: part for part in (real, simulated, soak)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="PART")
    for name in parser.parse_args().parts or parts:
        parts[name]()
