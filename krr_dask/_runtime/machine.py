"""The memory that this machine, or the container or batch job around the process, has free."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from krr_dask._data.location import Location

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
#: Past ``memory.high`` a process is not killed, but is slowed almost to a stop.
_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
#: The entries of ``memory.stat`` that the kernel cannot reclaim, in versions 2 and 1.
_HELD = (("anon", "shmem"), ("total_rss", "total_shmem"))


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text().splitlines()
    except OSError:
        return []


def _memory_cgroups() -> Iterator[Path]:
    """Yield this process's memory cgroups and their ancestors. A container sees its own group as the root."""
    paths = {"": "/", "memory": "/"}
    for line in _lines(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= {name: path for name in controllers.split(",") if name in paths}
    for controller, path in paths.items():
        inner = PurePosixPath(path.lstrip("/"))
        yield from (_CGROUPS / controller / folder for folder in (inner, *inner.parents))


def _held(group: Path) -> int:
    """Return the bytes of a cgroup that the operating system cannot reclaim."""
    counts = dict(line.partition(" ")[::2] for line in _lines(group / "memory.stat"))
    return max(sum(int(counts.get(name, 0)) for name in names) for names in _HELD)


def free_memory() -> float:
    """Return the bytes that are free on the machine and within every cgroup around this process."""
    free = psutil.virtual_memory().available
    resident = psutil.Process().memory_info().rss
    for group in _memory_cgroups():
        if limits := [int(line) for name in _LIMITS for line in _lines(group / name) if line.isdigit()]:
            free = min(free, min(limits) - max(resident, _held(group)))
    return max(free, 0)


def memory_backed(location: Location) -> bool:
    """Tell whether files in this folder, which need not exist yet, take memory and not disk."""
    if not location.local:
        return location.url.startswith("memory://")
    path = Path(os.path.realpath(location.url))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "") in ("tmpfs", "ramfs")
