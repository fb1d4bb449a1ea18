"""The native libraries in this process. Not a probe, but shared by several."""

import os

import psutil


def loaded_libraries(*prefixes: str) -> list[str]:
    paths = {mapping.path for mapping in psutil.Process().memory_maps()}
    return sorted(p for p in paths if os.path.basename(p).startswith(prefixes) and ".so" in p)
