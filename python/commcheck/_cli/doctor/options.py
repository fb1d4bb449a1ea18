"""The command line."""

import argparse
from dataclasses import dataclass

from commcheck._base import parse_duration
from commcheck._cli.command_line import explained, keyword, path, without_line_ends

_LONGEST_TIMEOUT = 86400


@dataclass(frozen=True)
class DoctorOptions:
    timeout: float
    modules: list[str]
    directories: list[str]
    backend: str
    json: bool


def parse_options(argv: list[str]) -> DoctorOptions:
    parser = argparse.ArgumentParser(
        prog="commcheck doctor",
        description="Say why a job cannot start. Run it alone, or in place of the training "
        "script under the same launcher.",
        epilog="Exit status: 0 no failure, 1 a failure, 2 bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--timeout",
        type=_timeout,
        default=60.0,
        metavar="TIME",
        help="how long to wait for ranks and for anything that hangs, such as 20 or 2m; "
        "the report comes at most 5 s later (default: 60 s)",
    )
    parser.add_argument(
        "--import",
        dest="modules",
        type=_modules,
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="import these modules in this order; find crashes, hangs and clashing libraries",
    )
    parser.add_argument(
        "--dir",
        dest="directories",
        type=path,
        action="append",
        default=[],
        metavar="PATH",
        help="check that all ranks share this directory and can write to it; may be repeated",
    )
    parser.add_argument(
        "--backend",
        type=keyword,
        choices=("auto", "gloo", "nccl"),
        default="auto",
        help="the job's backend (default: nccl if every rank has a GPU, else gloo)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON line")
    # torch.distributed.launch passes this to its script, and sets LOCAL_RANK as well.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parsed = parser.parse_args(without_line_ends(argv))
    modules = list(dict.fromkeys(name for names in parsed.modules for name in names))
    directories = list(dict.fromkeys(parsed.directories))
    return DoctorOptions(parsed.timeout, modules, directories, parsed.backend, parsed.json)


@explained
def _timeout(text: str) -> float:
    seconds = parse_duration(text)
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ValueError(f"{text!r} must be more than 0 and at most one day")
    return seconds


@explained
def _modules(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names or [""]:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not a module name; write it as in an import statement")
    return names
