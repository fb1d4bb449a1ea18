"""Prints the table in docs/guard.md: what each fault comes to, with and without the guard."""

import argparse
import contextlib
import io
import re
import sys
from pathlib import Path

from commcheck.testing import RanksFailed
from commcheck.testing._launch import launch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from guard.faults import FAULTS, SIZE

MODES = {
    "Plain torch": None,
    "Default": {},
    "`--strict`": {"strict": True},
    "`--strict --data`": {"strict": True, "data": True},
}


def run(name, mode, rank):
    import torch.distributed as dist

    import commcheck

    if mode is not None:
        commcheck.guard(**mode)
    dist.barrier()
    try:
        print("right" if FAULTS[name].program(rank) else "WRONG", file=sys.stderr)
    except RuntimeError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)


def outcome(name, mode, hosts):
    log = io.StringIO()
    with contextlib.redirect_stderr(log), contextlib.suppress(RanksFailed):
        launch(
            lambda rank: run(name, mode, rank),
            SIZE,
            hosts=hosts,
            group_timeout=3,
            may_die=range(SIZE),
            abandon=[1] if name == "stuck_rank" else [],
            preload=["torch._dynamo"],
        )
    text = re.sub(r"(?m)^\[rank \d+\] ", "", log.getvalue())
    if mode is not None and re.search(FAULTS[name].cause, text):
        return "named" if f"{FAULTS[name].error}: " in text else "warning"
    for sign, verdict in [
        ("terminate called", "abort"),
        ("(?i)timed? ?out", "time-out"),
        ("Error", "backend error"),
        ("WRONG", "wrong values"),
    ]:
        if re.search(sign, text):
            return verdict
    return "passes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1, help="simulated, on this machine")
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="FAULT")
    options = parser.parse_args()
    hosts = options.hosts
    print("| Fault |", " | ".join(MODES), "|\n" + "|---" * (1 + len(MODES)) + "|")
    for name in options.only or FAULTS:
        cells = [outcome(name, mode, hosts) for mode in MODES.values()]
        title = name.replace("_", " ").capitalize().replace("Nan", "NaN").replace("ddp", "DDP")
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
