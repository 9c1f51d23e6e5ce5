"""The CPU quotas and memory limits of this process's cgroups and their ancestors, v1 and v2."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path, PurePosixPath

type Limits = Mapping[Hashable, float]
"""Limits by the identity of the resource that they apply to, such as a cgroup's inode."""

ROOT = Path("/")
"""The directory that contains `proc` and the cgroup mounts."""


def read_memory_limits() -> Limits:
    """Return the memory limit of each cgroup, in bytes."""
    limits: dict[Hashable, float] = {}
    for directory in _iterate_cgroup_directories("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # No limit is `max`, or a missing file.
                limits[_get_cgroup_id(directory)] = int((directory / name).read_text())
    return limits


def read_cpu_quotas() -> Limits:
    """Return the CPU quota of each cgroup, in cores, which may be fractional."""
    quotas: dict[Hashable, float] = {}
    for directory in _iterate_cgroup_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No quota is `max`, -1, or a missing file.
                fields = " ".join((directory / name).read_text() for name in names).split()
                quota, period = map(int, fields)
                if quota > 0 and period > 0:
                    quotas[_get_cgroup_id(directory)] = quota / period
    return quotas


def compute_share(limits: Limits, host_limits: Sequence[Limits]) -> float:
    """
    Return the minimum of `limits`, each divided among the processes in `host_limits` that share it.
    """
    shares = (
        limit / sum(key in process_limits for process_limits in host_limits)
        for key, limit in limits.items()
    )
    return min(shares, default=inf)


def _get_cgroup_id(directory: Path) -> Hashable:
    """Return the device and inode, which unlike the path are equal in all cgroup namespaces."""
    status = directory.stat()
    return status.st_dev, status.st_ino


def _read_lines(path: str) -> list[str]:
    try:
        return (ROOT / path).read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _unescape_path(field: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its visible ancestors, in hierarchies with `controller`."""
    cgroup_paths: dict[str, PurePosixPath] = {}
    for line in _read_lines("proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_lines("proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        filesystem_type, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2]
        if (cgroup_path := cgroup_paths.get(filesystem_type)) is None:
            continue
        if filesystem_type == "cgroup" and controller not in options.split(","):
            continue
        mount_root, mount_point = map(_unescape_path, mount.split()[3:5])
        if cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts:
            relative_path = cgroup_path.relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield ROOT / mount_point.relative_to("/") / ancestor
