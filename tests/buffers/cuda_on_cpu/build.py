"""Compiles the CUDA sources for the CPU."""

import hashlib
import importlib.util
import sysconfig
from pathlib import Path

import pybind11

from buffers.cases import ROOT, build_folder, require, run

HERE = Path(__file__).parent
CRC32C = ROOT / "csrc/crc32c"
SUMS = ROOT / "csrc/sums"
HOST_SOURCES = [
    SUMS / "cuda/launch.cpp",
    CRC32C / "combine.cpp",
    CRC32C / "cuda/launch.cpp",
    CRC32C / "cuda/workspace.cpp",
    HERE / "runtime.cpp",
]


def build(name, main, *flags):
    require("g++")
    sources = [*CRC32C.rglob("*.*"), *(ROOT / "csrc/bindings").rglob("*.*"), *HERE.glob("*.*")]
    sources += SUMS.rglob("*.*")
    recipe = repr([run("g++", "--version"), pybind11.__version__, flags]).encode()
    digest = hashlib.sha256(b"".join([recipe, *map(Path.read_bytes, sorted(sources))])).hexdigest()
    with build_folder(name) as folder:
        if not (stamp := folder / "digest").exists() or stamp.read_text() != digest:
            stamp.unlink(missing_ok=True)
            compile_to(folder / name, main, flags)
            stamp.write_text(digest)
    return folder / name


def compile_to(output, main, flags):
    """Only the kernel and its scheduler are worth optimizing."""
    compiler = ["g++", "-std=c++17", "-fPIC", f"-I{HERE}", f"-I{ROOT / 'csrc'}", *flags]
    kernel, threads, host = (output.with_name(name) for name in ("k.o", "t.o", "host.cpp"))
    host.write_text("".join(f'#include "{each}/cuda/kernel.cu"\n' for each in (CRC32C, SUMS)))
    run(*compiler, "-O2", "-fno-strict-aliasing", "-c", host, "-o", kernel)
    run(*compiler, "-O1", "-c", HERE / "threads.cpp", "-o", threads)
    host.write_text("".join(f'#include "{source}"\n' for source in [main, *HOST_SOURCES]))
    run(*compiler, host, kernel, threads, "-ldl", "-pthread", "-o", output)


def sanitized_program():
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    return build("run_kernel", HERE / "run_kernel.cpp", *flags)


def extension_module():
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    main = ROOT / "csrc/bindings/cuda/module.cpp"
    # -Bsymbolic and -fno-gnu-unique keep it apart from a real CUDA runtime and the real module.
    flags = ["-shared", "-Wl,-Bsymbolic", "-fno-gnu-unique", *includes]
    return build("_native_cuda.so", main, *flags)


def load(path):
    spec = importlib.util.spec_from_file_location("emulated._native_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
