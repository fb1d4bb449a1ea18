"""Compiles the CUDA sources for the CPU."""

import importlib.util
import sysconfig
from pathlib import Path

import pybind11

from buffers.cases import ROOT, require, run

HERE = Path(__file__).parent
CRC32C = ROOT / "csrc/crc32c"
HOST_SOURCES = [
    CRC32C / "combine.cpp",
    CRC32C / "cuda/launch.cpp",
    CRC32C / "cuda/workspace.cpp",
    HERE / "runtime.cpp",
]


def build(output, main, *flags):
    """Only the kernel and its scheduler are worth optimizing."""
    require("g++")
    compiler = ["g++", "-std=c++17", "-fPIC", f"-I{HERE}", f"-I{ROOT / 'csrc'}", *flags]
    kernel, threads, host = (output.with_name(name) for name in ("k.o", "t.o", "host.cpp"))
    run(
        *compiler,
        "-O2",
        "-fno-strict-aliasing",
        "-c",
        "-xc++",
        CRC32C / "cuda/kernel.cu",
        "-o",
        kernel,
    )
    run(*compiler, "-O1", "-c", HERE / "threads.cpp", "-o", threads)
    host.write_text("".join(f'#include "{source}"\n' for source in [main, *HOST_SOURCES]))
    run(*compiler, host, kernel, threads, "-ldl", "-pthread", "-o", output)
    return output


def sanitized_program(folder):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    return build(folder / "run_kernel", HERE / "run_kernel.cpp", *flags)


def extension_module(folder):
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    main = ROOT / "csrc/bindings/cuda/module.cpp"
    # -Bsymbolic and -fno-gnu-unique keep it apart from a real CUDA runtime and the real module.
    flags = ["-shared", "-Wl,-Bsymbolic", "-fno-gnu-unique", *includes]
    return build(folder / "_native_cuda.so", main, *flags)


def load(path):
    spec = importlib.util.spec_from_file_location("emulated._native_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
