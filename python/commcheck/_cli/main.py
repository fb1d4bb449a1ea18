"""The `commcheck` and `commcheck-bench` commands. A subcommand is imported only when it runs."""

import argparse
import importlib
import re
import sys

import _commcheck_startup
from commcheck._base import VERSION

_SUBCOMMANDS = {
    "bench": "measure and verify collectives, and find a bad host",
    "doctor": "say why a job cannot start",
    "guard": "run a script with every collective checked",
    "report": "explain a job that has ended, from its records",
    "status": "ask a running job whether it moves, and why not",
}


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    # DeepSpeed and torch.distributed.launch put this before a program's own arguments.
    from_launcher = [word for word in arguments[:1] if re.fullmatch(r"--local[-_]rank=\d+", word)]
    arguments = arguments[len(from_launcher) :]
    # Only the first word is parsed here: the rest, `--` included, belongs to the subcommand.
    command = _parser().parse_args(arguments[:1]).command
    if command == "guard":
        from commcheck._cli import guard

        return guard.main(arguments[1:], from_launcher)
    _commcheck_startup.deactivate()  # the other commands measure and examine torch as it is
    status: int = importlib.import_module(f"commcheck._cli.{command}").main(arguments[1:])
    return status


def bench_main() -> int:
    return main(["bench", *sys.argv[1:]])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="commcheck",
        description="Checked collectives for PyTorch jobs.",
        epilog="`commcheck COMMAND --help` lists a command's options.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _SUBCOMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
