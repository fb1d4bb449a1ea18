"""What `--import` found."""

import os
import re
from collections.abc import Iterator

from commcheck._cli.doctor.facts import Facts, JobFacts
from commcheck._cli.doctor.findings import FAILURE, WARNING, DoctorFinding

# A wheel's private copy has a hash in its name (libgomp-a34b3233.so.1), and so matches none.
_FAMILIES = [
    ("protobuf", r"libprotobuf(-lite)?\.so"),
    ("OpenMP", r"lib(gomp|iomp5|omp|omp5)\.so"),
    ("NCCL", r"libnccl\.so"),
    ("OpenSSL", r"libssl\.so"),
    ("OpenSSL", r"libcrypto\.so"),
]


def failing_imports(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    for failure in facts.get("imports", {}).get("failures", []):
        modules, fault = failure["modules"], failure["fault"]
        others = [name for name in modules if fault["step"] != f"import {name}"]
        evidence = [f"to reproduce: python -c 'import {', '.join(modules)}'", *fault["output"]]
        if not failure.get("smallest") and len(modules) > 1:
            evidence.append("time ran out before the set was narrowed down")
        if "working_order" in failure:
            fix = f"Import them in this order, which works: {', '.join(failure['working_order'])}."
        elif len(modules) > 1:
            fix = "Install builds of these that were made for each other, or import only one."
        else:
            fix = f"Install or repair {modules[0]} in this environment."
            fix += " If it is only slow, raise --timeout." if fault["kind"] == "hang" else ""
        yield DoctorFinding(
            f"import.{fault['kind']}",
            FAILURE if failure["given"] else WARNING,
            f"{fault['step']} {fault['how']}"
            + (f" after import {', '.join(others)}" if others else "")
            + ("" if failure["given"] else "; the order given works"),
            fix,
            tuple(evidence),
        )


def duplicate_libraries(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    libraries = facts.get("imports", {}).get("libraries", {})
    copies: dict[str, list[str]] = {}
    for family, pattern in _FAMILIES:
        paths = [p for p in libraries if re.match(pattern, os.path.basename(p)) and not _private(p)]
        # One installation may hold both libprotobuf and libprotobuf-lite.
        if len({p.replace("-lite.so", ".so") for p in paths}) > 1:
            copies.setdefault(family, []).extend(paths)
    for family, paths in copies.items():
        yield DoctorFinding(
            "import.duplicate-library",
            WARNING,
            f"the imports bring more than one copy of {family}",
            f"Install these packages from one source, so that they share one {family}.",
            tuple(f"{path}{_package(path)}, loaded by {libraries[path]}" for path in paths),
        )


def cuda_at_import(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    if module := facts.get("imports", {}).get("starts_cuda"):
        yield DoctorFinding(
            "import.starts-cuda",
            WARNING,
            f"import {module} starts CUDA, which workers forked afterwards cannot use",
            "Move its CUDA calls into a function, or start workers with the 'spawn' method.",
        )


def _private(path: str) -> bool:
    return os.path.dirname(path).endswith(".libs")


def _package(path: str) -> str:
    match = re.search(r"/(?:site|dist)-packages/([^/]+)/", path)
    return f" (package {match[1]})" if match else ""
