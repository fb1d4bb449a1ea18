"""Seeded late arrivals among 8 ranks: do all raise the same error, and blame only late ranks?

python bench/late_arrivals.py [--seed FIRST] [--calls N]
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

HOSTS = (1, 2, 4, 8)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=500)
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    os.environ.setdefault("COMMCHECK_WARN_AFTER", "60")
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    late_arrivals = importlib.import_module("comm.late_arrivals")
    seeds, wrong = range(options.seed, options.seed + options.calls), 0
    for start, hosts in enumerate(HOSTS):
        share = seeds[start :: len(HOSTS)]
        failed, split, innocent = late_arrivals.run(share, hosts)
        for seed, errors in [*split.items(), *innocent.items()]:
            print(f"seed {seed}: {errors}")
        print(
            f"{hosts} host(s): {len(share)} calls, {len(failed)} raised, {len(split)} split, "
            f"{len(innocent)} blamed an innocent rank",
            flush=True,
        )
        wrong += len(split) + len(innocent)
    sys.exit(bool(wrong))
