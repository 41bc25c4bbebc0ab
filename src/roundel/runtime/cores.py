"""Counts the cores that this process may use, by its CPU affinity and its cgroup's CPU quota."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
#: By the type of file system, the files that give the quota and then its period.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def usable_cores() -> int:
    """Returns the number of cores. A quota of part of a core is rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    # Only Linux has these files, and a sandbox may hide them.
    with suppress(OSError, ValueError):
        for folder, names in _cpu_cgroups():
            # A group without a quota lacks the files, or says "max" or -1.
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    limits.append(ceil(quota / period))
    return min(limits)


def _cpu_cgroups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yields the folders of the process's cgroup and its ancestors, whose quotas all apply."""
    groups = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines("mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind in groups and (kind == "cgroup2" or "cpu" in options.split(",")):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            # A container mounts only its own part of the hierarchy.
            if groups[kind].is_relative_to(root):
                inner = groups[kind].relative_to(root)
                for group in (inner, *inner.parents):
                    yield Path(mount_point, group), _QUOTA_FILES[kind]


def _lines(name: str) -> list[str]:
    return os.fsdecode((_PROCESS / name).read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    """Decodes the octal escapes that Linux writes for spaces and backslashes in mount paths."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
