"""Pieces drawn from different Python environments, and OpenSSL."""

import os
from collections.abc import Iterator

from commcheck._cli.doctor.facts import Facts, JobFacts, Section
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding

_ONE_ENVIRONMENT = "Deactivate every environment, then activate only the job's."
_SEARCH_PATHS = {
    "library_path": ("LD_LIBRARY_PATH", "Take those entries out of LD_LIBRARY_PATH."),
    "preloads": ("LD_PRELOAD", "Take those entries out of LD_PRELOAD."),
    "package_path": ("sys.path", "Take those entries out of PYTHONPATH or the .pth file."),
}


def mixed_interpreters(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    if "prefix" not in (found := facts.get("environment", {})):
        return
    # Conda's base environment holds the others, and is on PATH behind them by design.
    stacked = {
        path: root
        for path, root in found["conda_on_path"].items()
        if not found["prefix"].startswith(f"{root}/envs/")
    }
    evidence = [
        f"`python` on PATH is in {path}" for path in _foreign(found, found["python_on_path"])
    ]
    if len(found["conda_on_path"]) > 1:
        evidence += [
            f"PATH holds the conda environment {path}" for path in _foreign(found, stacked)
        ]
    if found["activated"] not in (None, found["prefix"], found["base_prefix"]):
        evidence.append(f"the activated environment is {found['activated']}")
    if evidence:
        yield DoctorFinding(
            "environment.path",
            WARNING,
            f"the interpreter is from {found['prefix']}, but the shell uses another environment",
            _ONE_ENVIRONMENT,
            tuple(evidence),
        )


def foreign_paths(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    if "prefix" not in (found := facts.get("environment", {})):
        return
    for key, (name, fix) in _SEARCH_PATHS.items():
        if paths := _foreign(found, found[key]):
            yield DoctorFinding(
                "environment.packages" if key == "package_path" else "environment.libraries",
                WARNING,
                f"{name} reaches into another environment than {found['prefix']}",
                f"{fix} {_ONE_ENVIRONMENT}",
                tuple(paths),
            )
    if packages := found["user_packages"]:
        yield DoctorFinding(
            "environment.packages",
            WARNING,
            f"packages in the home directory override those of {found['prefix']}",
            "Set PYTHONNOUSERSITE=1, and install them in the environment.",
            tuple(f"{name} is in {path}" for name, path in packages.items()),
        )


def openssl(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    if "openssl" not in (found := facts.get("environment", {})):
        return
    if _foreign(found, found["ssl_owners"]):
        message = f"{found['openssl']} is loaded from another environment than the interpreter's"
    elif len({os.path.dirname(path) for path in found["ssl_libraries"]}) > 1:
        message = "libssl and libcrypto come from different installations of OpenSSL"
    else:
        return
    yield DoctorFinding(
        "environment.openssl",
        WARNING,
        message,
        f"Take that directory out of LD_LIBRARY_PATH and LD_PRELOAD. {_ONE_ENVIRONMENT}",
        (*found["ssl_libraries"], f"the interpreter is from {found['prefix']}"),
    )


def ca_bundles(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    found = facts.get("environment", {})
    if missing := found.get("missing_ca"):
        yield DoctorFinding(
            "environment.ca-bundle",
            FAILURE,
            "a CA bundle path does not exist, so TLS clients cannot verify any server",
            "Unset the variable or correct it. A deactivated environment may have left it behind.",
            tuple(f"{name}={path}" for name, path in missing.items()),
        )
    elif "missing_default_ca" in found:
        yield DoctorFinding(
            "environment.ca-bundle",
            NOTE,
            "OpenSSL's default CA paths do not exist",
            "If the job uses TLS, install ca-certificates or set SSL_CERT_FILE.",
            tuple(found["missing_default_ca"]),
        )


def _foreign(found: Section, owners: dict[str, str]) -> list[str]:
    ours = (found["prefix"], found["base_prefix"])
    return [path for path, root in owners.items() if root not in ours]
