"""The memory cgroups of a process: v1, v2, and hybrid hosts, where memory stays on v1 beside a v2 tree."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypedDict

_NO_LIMIT = 1 << 62  # v1 writes "no limit" as 2**63, rounded down to a page
_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control"),
    2: ("memory.max", "memory.current", "memory.peak", "memory.events"),
}
HIDDEN = "(a parent outside this container)"


class Cgroup(NamedTuple):
    version: int
    path: str  # as /proc/PID/cgroup names it
    folder: Path


class CgroupLevel(TypedDict):
    path: str
    limit_bytes: int | None
    high_bytes: int | None
    usage_bytes: int
    held_bytes: int  # usage without page cache
    peak_bytes: int | None
    oom_kills: int | None


class CgroupUsage(CgroupLevel):
    """The group with the lowest limit, else the process's own. `oom_kills` always counts in the process's own."""

    version: int
    room_bytes: int | None  # the least that any limit leaves
    levels: list[CgroupLevel]  # innermost first


def text_of(path: str | Path) -> str:
    """A kernel file's text, or nothing: these files come and go, and differ between kernels."""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read().strip()
    except OSError:
        return ""


def counters(path: str | Path) -> dict[str, int]:
    """A file of `name value` lines, such as memory.stat or /proc/meminfo."""
    return {name: int(value) for name, value in re.findall(r"^(\S+?):?\s+(\d+)", text_of(path), re.MULTILINE)}


def _number(path: Path) -> int | None:
    text = text_of(path)
    return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None


def unescaped(field: str) -> str:
    """A field of mountinfo."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def locate(pid: int | str = "self", proc: str | Path = "/proc") -> list[Cgroup]:
    """The process's own memory cgroup, then each parent that is mounted here. Empty where there is none."""
    paths = {}
    for line in text_of(f"{proc}/{pid}/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            paths[1 if controllers else 2] = PurePosixPath(path)
    if not paths:
        return []
    version = min(paths)
    lineage = [paths[version], *paths[version].parents]
    if ".." in lineage[0].parts:  # outside our cgroup namespace
        return []
    best: list[Cgroup] = []
    for line in text_of(f"{proc}/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(source) < 2 or source[0] != ("cgroup2" if version == 2 else "cgroup"):
            continue
        root, point = PurePosixPath(unescaped(mount[3])), Path(unescaped(mount[4]))
        if root in lineage:  # a container mounts only its own part of the tree
            groups = [Cgroup(version, str(p), point / p.relative_to(root)) for p in lineage[: lineage.index(root) + 1]]
            groups = [group for group in groups if os.path.exists(group.folder / _FILES[version][1])]
            best = max(best, groups, key=len)
    return best


def _level(group: Cgroup) -> CgroupLevel | None:
    limit, usage, peak, events = (group.folder / name for name in _FILES[group.version])
    usage_bytes = _number(usage)
    if usage_bytes is None:
        return None
    stat = counters(group.folder / "memory.stat")
    prefix = "total_" if group.version == 1 else ""
    # The kernel drops page cache before it kills. Files in a tmpfs are on neither list, so they stay counted.
    cache_bytes = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
    return {
        "path": group.path,
        "limit_bytes": _number(limit),
        "high_bytes": _number(group.folder / "memory.high"),
        "usage_bytes": usage_bytes,
        "held_bytes": max(usage_bytes - cache_bytes, 0),
        "peak_bytes": _number(peak),
        "oom_kills": counters(events).get("oom_kill"),
    }


def sample(groups: list[Cgroup]) -> CgroupUsage | None:
    """The figures of `locate`'s groups now, or None once they are gone."""
    levels = [level for level in map(_level, groups) if level]
    if not levels:
        return None
    inherited = counters(groups[-1].folder / "memory.stat").get("hierarchical_memory_limit", _NO_LIMIT)
    if inherited < _NO_LIMIT and inherited != levels[-1]["limit_bytes"]:
        # v1 tells of a tighter limit above the mount. What else lives under it cannot be seen.
        levels.append({**levels[-1], "path": HIDDEN, "limit_bytes": inherited, "oom_kills": None})
    limited = [(level["limit_bytes"], level) for level in levels if level["limit_bytes"] is not None]
    _, tightest = min(limited, key=lambda pair: (pair[0], -pair[1]["held_bytes"]), default=(0, levels[0]))
    return {
        **tightest,
        "version": groups[0].version,
        "room_bytes": min((max(limit - level["held_bytes"], 0) for limit, level in limited), default=None),
        "oom_kills": levels[0]["oom_kills"],
        "levels": levels,
    }


def room_bytes() -> int | None:
    """What the memory limits leave this process, or None if there are none."""
    usage = sample(locate())
    return usage["room_bytes"] if usage else None
