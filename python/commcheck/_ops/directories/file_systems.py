"""What one rank can find out about a directory that may be on a network."""

import contextlib
import os
import re
from pathlib import Path

# These show a new entry at once or never. Any other kind may cache that an entry is absent.
_LOCAL = re.compile(
    r"bcachefs|btrfs|(dev)?tmpfs|erofs|exfat|ext[234]|f2fs|jfs|overlay|ramfs|squashfs|vfat|xfs|zfs"
)


def kind_of(path: Path) -> str:
    """The type of the file system that holds `path`, or would hold it."""
    import psutil

    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = Path(os.path.realpath(path))
    return next((kinds[place] for place in (real, *real.parents) if place in kinds), "unknown")


def is_local(kind: str) -> bool:
    return bool(_LOCAL.fullmatch(kind))


def refresh(path: Path) -> None:
    """Lists the nearest parent that exists, which makes NFS ask its server again."""
    for parent in path.parents:
        with contextlib.suppress(OSError):
            os.listdir(parent)
            return
