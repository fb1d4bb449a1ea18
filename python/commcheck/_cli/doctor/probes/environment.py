"""Which Python environment each piece comes from, and the state of OpenSSL."""

import os
import platform
import shutil
import site
import sys
from collections.abc import Callable, Iterable
from importlib import util
from pathlib import Path

from .loaded import loaded_libraries

_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
)


def run(emit: Callable[..., None]) -> None:
    emit(python=platform.python_version(), step="looking at the Python environment")
    prefix = os.path.realpath(sys.prefix)
    python = shutil.which("python") or shutil.which("python3")
    active = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    emit(
        prefix=prefix,
        base_prefix=os.path.realpath(sys.base_prefix),
        activated=next((os.path.realpath(path) for path in active if path), None),
        python_on_path=_owners([os.path.dirname(python)] if python else []),
        conda_on_path=_owners(
            entry
            for entry in _entries("PATH")
            if Path(entry).name == "bin" and os.path.isdir(Path(entry).parent / "conda-meta")
        ),
        library_path=_owners(_entries("LD_LIBRARY_PATH")),
        preloads=_owners(os.environ.get("LD_PRELOAD", "").replace(":", " ").split()),
        package_path=_owners(sys.path),
        user_packages=_user_packages() if os.path.isdir(f"{prefix}/conda-meta") else {},
        missing_ca=_missing_ca_paths(),
    )
    emit(step="import ssl")
    import ssl

    libraries = loaded_libraries("libssl.", "libcrypto.")
    emit(openssl=ssl.OPENSSL_VERSION, ssl_libraries=libraries, ssl_owners=_owners(libraries))
    defaults = ssl.get_default_verify_paths()
    if not defaults.cafile and not defaults.capath:
        emit(missing_default_ca=[defaults.openssl_cafile, defaults.openssl_capath])
    emit(step="creating an SSL context")
    ssl.create_default_context()


def _entries(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _owners(paths: Iterable[str]) -> dict[str, str]:
    """For each path that lies in a conda or virtual environment, that environment."""
    owners = {}
    for path in filter(os.path.exists, paths):
        real = Path(os.path.realpath(path))
        for root in (real, *real.parents):
            if os.path.isdir(root / "conda-meta") or os.path.isfile(root / "pyvenv.cfg"):
                # A project may keep its sources in the directory that is its environment.
                if real.relative_to(root).parts[:1] in (("bin",), ("lib",), ("lib64",)):
                    owners[path] = str(root)
                break
    return owners


def _user_packages() -> dict[str, str]:
    specs = filter(None, map(util.find_spec, ("torch", "numpy")))
    user = site.getusersitepackages()
    return {spec.name: user for spec in specs if (spec.origin or "").startswith(user)}


def _missing_ca_paths() -> dict[str, str]:
    missing = {}
    for name in _CA_VARIABLES:
        value = os.environ.get(name, "")
        paths = _entries(name) if name == "SSL_CERT_DIR" else [value]
        if value and not any(os.path.exists(path) for path in paths):
            missing[name] = value
    return missing
