"""The suite's chaos run, for as long as you like.

python bench/long_chaos.py [--seed FIRST] [--runs N] [--steps N] [--links]
"""

import argparse
import importlib
import os
import sys
from collections import Counter
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--links", action="store_true", help="only jobs on several linked hosts")
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    os.environ.setdefault("COMMCHECK_WARN_AFTER", "60")
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    chaos = importlib.import_module("chaos")
    totals: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.runs):
        print(f"seed {seed}, after {totals.total()} calls", flush=True)
        totals += chaos.run(seed, options.steps, options.links or None)
    print(f"{totals.total()} calls, each with the right bytes or the right error: {dict(totals)}")
