"""`commcheck guard`: runs a script or a module as `python` would, with the guard on."""

import argparse
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType

from _commcheck_startup import variable
from commcheck._guard import guard


def main(argv: list[str], from_launcher: Sequence[str] = ()) -> int:
    """`from_launcher` holds what a launcher meant as the program's first arguments."""
    parser = _parser()
    # The guard's options have no values, so the program begins at the first word that is not one.
    own = next((i for i, word in enumerate(argv) if word[:2] != "--" or word == "--"), len(argv))
    own += argv[own : own + 1] == ["-h"]
    options = parser.parse_args(argv[:own])
    program = argv[own + (argv[own : own + 1] == ["--"]) :]
    is_module = program[:1] == ["-m"]
    if not (program := program[is_module:]):
        parser.error("name a script, or a module after -m")
    if not is_module and not os.path.exists(program[0]):
        parser.error(f"cannot open {program[0]!r}: no such file")
    try:
        _guard_with_children(options.strict, options.data)
    except ValueError as error:
        parser.error(str(error))
    sys.argv[:] = [program[0], *from_launcher, *program[1:]]
    _run(program[0], is_module)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="commcheck guard",
        usage="%(prog)s [--strict] [--data] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program with every collective checked, also in the Python processes "
        "that it starts. With a launcher: "
        "torchrun --nproc-per-node 8 -m commcheck guard train.py ARGS",
        epilog="COMMCHECK_GUARD=1 (or strict, data, strict,data) in the environment does the same "
        "with no change to the command line.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="wait until all ranks agree before each synchronous call",
    )
    parser.add_argument(
        "--data",
        action="store_true",
        help="also verify sums and the bytes that arrive, and warn of NaN in a reduction",
    )
    return parser


def _guard_with_children(strict: bool, data: bool) -> None:
    inherited = None
    with contextlib.suppress(ValueError):  # reported as Python started
        inherited = variable.read()
    strict |= "strict" in (inherited or ())
    data |= "data" in (inherited or ())
    guard(strict=strict, data=data)
    variable.write(strict=strict, data=data)


def _run(target: str, is_module: bool) -> None:
    # `runpy`'s public functions take `__main__` away again before exit handlers and threads end.
    run_as_main = vars(runpy)["_run_module_as_main"]
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    path = os.path.abspath(target)
    if is_module:
        _look_first_in(os.getcwd())
        run_as_main(target)
    elif pkgutil.get_importer(path) is not None:  # a directory or a zip file
        _look_first_in(path)
        run_as_main("__main__", alter_argv=False)
    else:
        _look_first_in(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(module).update(__file__=path, __loader__=loader, __cached__=None)
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def _look_first_in(directory: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = directory
