"""`commcheck guard`: runs a script or a module as `python` would, with the guard on."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from commcheck._guard.modes import modes
from commcheck._guard.starting import guard


def main(argv: list[str]) -> int:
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
        _guard_unmodified(options.strict, options.data)
    except ValueError as error:
        parser.error(str(error))
    sys.argv[:] = program
    _run(program[0], is_module)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="commcheck guard",
        usage="%(prog)s [--strict] [--data] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program with every collective checked. With a launcher: "
        "torchrun --nproc-per-node 8 -m commcheck guard train.py ARGS",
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
        help="check payloads: NaN fed into a reduction, and what arrives against what was sent",
    )
    return parser


def _guard_unmodified(strict: bool, data: bool) -> None:
    from multiprocessing import spawn

    guard(strict=strict, data=data)
    # A program that spawns its own ranks passes the guard on, in what each child unpickles first.
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "commcheck": _Heirloom()}


class _Heirloom:
    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_unmodified, (modes.strict, modes.data)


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
