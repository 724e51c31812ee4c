"""Find a folder's mount and try a job's calls on it. Only forks touch the folder, so a dead mount hangs only them."""

from __future__ import annotations

import os
import re
import signal
import time
from typing import Any, Callable, TypedDict, cast

from . import cgroups, emit
from . import storage_calls as calls
from .forks import Fork, deferred_stops
from .storage_calls import CallResult

WRITERS = 4
UNREPORTED_FREE_BYTES = 256 << 20  # taken for a mount that reports no size
LAST_CHANCE_S = 1.0  # to remove our files after a hang or an interrupt; the supervisor allows 2 s
# Mount options that bear on a job. Others can name users, keys and addresses.
_OPTIONS = re.compile(r"ro|soft\w*|hard|noac|nocto|nolock|(no|local)?flock|(vers|local_lock|lookupcache|ac\w+)=.*")


class Mount(TypedDict):
    point: str
    type: str
    source: str
    options: list[str]


class StorageReadings(TypedDict):
    path: str
    files: str  # a glob for those that the probe made
    mount: Mount
    steps: dict[str, CallResult]


def mount_of(mountinfo: str, path: str, mount_id: str | None = None) -> Mount:
    """The mount with that id, or else the deepest and latest one above `path`."""
    mounts: list[tuple[tuple[bool, int, int], Mount]] = []
    for line in mountinfo.splitlines():
        head, _, tail = (part.split(" ") for part in line.partition(" - "))
        if len(head) < 6 or len(tail) < 3:
            continue
        point = cgroups.unescaped(head[4])
        if head[0] == mount_id or (path + "/").startswith(point.rstrip("/") + "/"):
            options = sorted(filter(_OPTIONS.fullmatch, {*head[5].split(","), *tail[2].split(",")}))
            mount: Mount = {"point": point, "type": tail[0], "source": cgroups.unescaped(tail[1]), "options": options}
            mounts.append(((head[0] == mount_id, len(point), len(mounts)), mount))
    return max(mounts)[1] if mounts else {"point": "", "type": "unknown", "source": "", "options": []}


def _outcome(forks: list[Fork], end: float, stops: list[int]) -> CallResult:
    """What the forks said: with `error` when `call` failed, and with `hung` when it did not return."""
    for fork in forks:
        while fork.running(0.02) and not stops and time.monotonic() < end:
            pass
    for fork in forks:
        if fork.running():
            fork.kill()
            fork.running(0.1)  # or it could still create a file behind the clean-up
            fork.said.update(error="no answer", hung=True)
        elif fork.returncode:
            fork.said.update(error=f"killed by {signal.Signals(abs(fork.returncode)).name}")
    worst = max((fork.said for fork in forks), key=lambda said: ("hung" in said, "error" in said, "close" in said))
    return cast(CallResult, worst)


class _Steps:
    """Outcomes by name. After a hang or an interrupt, no more steps are taken."""

    def __init__(self, deadline_s: float, stops: list[int]) -> None:
        self.end = time.monotonic() + deadline_s
        self.stops = stops
        self.outcomes: dict[str, CallResult] = {}

    def take(self, name: str, step: Callable[..., None], *arguments: Any, copies: int = 1) -> bool:
        if any("hung" in outcome for outcome in self.outcomes.values()):
            return False
        self.outcomes[name] = _outcome([Fork(step, *arguments) for _ in range(copies)], self.end, self.stops)
        return "error" not in self.outcomes[name]


def _most_to_write(space: CallResult) -> int:
    """A quarter of what is free, and of the memory left: a file on a tmpfs counts against the memory limit."""
    free = space["free_bytes"] if space.get("total_bytes") else UNREPORTED_FREE_BYTES
    room = cgroups.room_bytes()
    return int(min(free, free if room is None else room)) // 4


def _try_calls(steps: _Steps, stem: str) -> None:
    if not steps.take("write", calls.write, stem) and "written" not in steps.outcomes["write"]:
        return
    steps.take("close", calls.close, stem)
    steps.take("visibility", calls.expect, stem + "close")
    steps.take("mmap", calls.map_and_write, stem)
    steps.take("rename", calls.rename, stem)
    if steps.take("concurrent", calls.write_among_others, stem, copies=WRITERS):
        writers = steps.outcomes["concurrent"]
        steps.take("concurrent", calls.expect, stem + "shared")
        steps.outcomes["concurrent"] = {**writers, **steps.outcomes["concurrent"]}
    steps.take("throughput", calls.throughput, stem, _most_to_write(steps.outcomes["space"]))
    steps.take("lock", calls.lock, stem)  # last, since NFS without its lock service hangs here alone


def read(path: str, deadline: float) -> StorageReadings:
    path = os.path.expanduser(path)
    path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    stem = os.path.join(path, f".faultbook-{os.urandom(6).hex()}.")
    with deferred_stops() as stops:
        steps = _Steps(deadline, stops)
        if steps.take("mount", calls.locate, path) and steps.outcomes["mount"]["folder"]:
            emit(progress=f"storage: trying a job's calls in {steps.outcomes['mount']['path']}")
            steps.take("space", calls.space, path)
            if "hung" not in steps.outcomes["space"]:
                _try_calls(steps, stem)
                end = max(0 if stops else steps.end, time.monotonic() + LAST_CHANCE_S)
                steps.outcomes["remove"] = _outcome([Fork(calls.remove, stem)], end, [])
    located = steps.outcomes["mount"]
    path = located.get("path", os.path.normpath(path))
    return {
        "path": path,
        "files": os.path.join(path, os.path.basename(stem) + "*"),
        "mount": mount_of(cgroups.text_of("/proc/self/mountinfo"), path, located.get("mount_id")),
        "steps": steps.outcomes,
    }
