"""Seeded late arrivals among 8 ranks: do all raise the same error, and blame only late ranks?

python bench/late_arrivals.py [--guard] [--hosts N ...] [--seed FIRST] [--calls N]
"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path


def checked_calls(seeds, hosts):
    """Returns the figures, and the errors that are wrong by seed."""
    failed, split, innocent = importlib.import_module("comm.late_arrivals").run(seeds, hosts)
    figures = f"{len(failed)} raised, {len(split)} split, {len(innocent)} blamed an innocent rank"
    return figures, split | innocent


def guarded_calls(seeds, hosts):
    with tempfile.TemporaryDirectory() as directory:
        job = importlib.import_module("guard.helpers").Job(Path(directory))
        found = importlib.import_module("guard.late_arrivals").run(job, seeds, hosts)
    first, last = found.descriptors[: -(-len(seeds) // 2)], found.descriptors[len(seeds) // 2 :]
    figures = (
        f"{len(seeds) - len(found.unraised)} raised, {len(found.split)} split, "
        f"{len(found.innocent)} blamed an innocent rank, {len(found.incomplete)} left out a late "
        f"one, {found.deadlocks} deadlocks reported; a rank had at most {max(first)} files open "
        f"in the first half, and {max(last)} in the second"
    )
    wrong = found.split | found.innocent | found.unraised
    return figures, wrong | ({"unknown": "a deadlock was reported"} if found.deadlocks else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", action="store_true", help="plain calls under the guard")
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 2, 4, 8], help="a job for each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=500)
    options = parser.parse_args()
    if options.calls < len(options.hosts):
        parser.error("each job needs at least one call")
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    os.environ.setdefault("COMMCHECK_WARN_AFTER", "60")
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    seeds, failed = range(options.seed, options.seed + options.calls), False
    for start, hosts in enumerate(options.hosts):
        share = seeds[start :: len(options.hosts)]
        figures, wrong = (guarded_calls if options.guard else checked_calls)(share, hosts)
        for seed, errors in wrong.items():
            print(f"seed {seed}: {errors}")
        print(f"{hosts} host(s): {len(share)} calls, {figures}", flush=True)
        failed |= bool(wrong)
    sys.exit(failed)
