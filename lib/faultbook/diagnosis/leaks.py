"""Find what grows without levelling off in a watched job, and when it will meet its limit."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from faultbook.causes.catalogue import load_catalogue
from faultbook.inputs.watch_record import JOURNAL
from faultbook.records.diagnosis import Evidence, Finding
from faultbook.records.live import Process, Watched
from faultbook.units import MIB, capitalised, duration_text, ranks_text, size_text

Resource = Literal["memory", "descriptors", "shm", "gpu"]
Series = list[tuple[float, int]]

# The failure that each leak ends in.
ENDS_IN: dict[Resource, str] = {
    "memory": "memory.host_oom",
    "descriptors": "fd.exhausted",
    "shm": "shm.exhausted",
    "gpu": "memory.gpu_oom",
}
_LEAST_GROWTH: dict[Resource, int] = {"memory": 64 * MIB, "descriptors": 30, "shm": 16 * MIB, "gpu": 256 * MIB}
_LEAST_SHARE = 0.05  # of what it had when the judged part began
_WARM_UP = 0.3  # the part of a series that is not judged
_SHORTEST_S = 5
_PARTS = 4
_SET_UP_DESCRIPTORS = 8  # a process that is still importing has fewer


class Growth(NamedTuple):
    start: tuple[float, int]
    end: tuple[float, int]
    per_s: float


class _Leak(NamedTuple):
    growth: Growth
    what: str
    left: float | None  # to its limit
    process: Process | None = None


def growth(series: Series, least: int) -> Growth | None:
    """After its warm-up, a leak rises from each part of the series to the next, and does not slow down much."""
    if not series:
        return None
    ended_s, peak = series[-1][0], max(value for _, value in series)
    series = series[: max(at for at, (_, value) in enumerate(series) if value >= 0.98 * peak) + 1]
    span_s = series[-1][0] - series[0][0]
    if ended_s - series[-1][0] > max(0.2 * span_s, 5):  # more than the job's last moments were cut off
        return None
    first_s, part_s = series[0][0] + _WARM_UP * span_s, (1 - _WARM_UP) * span_s / (_PARTS + 1)
    parts = [[p for p in series if 0 < (p[0] - first_s) / (part_s or 1) - at <= 1] for at in range(_PARTS + 1)]
    if (1 - _WARM_UP) * span_s < _SHORTEST_S or not all(parts):
        return None
    points = [(median(at_s for at_s, _ in part), median(value for _, value in part)) for part in parts]
    rates = [(after[1] - before[1]) / (after[0] - before[0]) for before, after in pairwise(points)]
    grown = points[-1][1] - points[0][1]
    per_s = grown / (points[-1][0] - points[0][0])
    steady = min(rates) > 0.25 * per_s and rates[-1] > 0.6 * max(per_s, rates[0])
    if not steady or grown < max(least, _LEAST_SHARE * points[0][1]):
        return None
    return Growth(series[0], max(series, key=lambda point: point[1]), per_s)


def _series(watched: Watched, table: str, key: str, from_s: float = 0) -> Series:
    return [(s.at_s, value) for s in watched.samples if s.at_s >= from_s and (value := getattr(s, table).get(key))]


def _name(process: Process) -> str:
    if process.worker:
        return "a DataLoader worker" + ("" if process.rank is None else f" of rank {process.rank}")
    return f"{process.name} (pid {process.pid})" if process.rank is None else f"rank {process.rank}"


def _of_processes(watched: Watched, resource: Resource) -> Iterator[_Leak]:
    for process in watched.processes:
        descriptors = _series(watched, "fds", str(process.pid))
        working = min(median([count for _, count in descriptors] or [0]), _SET_UP_DESCRIPTORS)
        set_up_s = next((at_s for at_s, count in descriptors if count >= working), 0)
        series = _series(watched, "fds" if resource == "descriptors" else "rss_bytes", str(process.pid), set_up_s)
        if not (found := growth(series, _LEAST_GROWTH[resource])):
            continue
        if resource == "descriptors":
            left = process.fd_limit and process.fd_limit - found.end[1]
            yield _Leak(found, f"the descriptors of {_name(process)}", left, process)
        else:
            last = next(sample for sample in watched.samples if sample.at_s >= found.end[0])
            limit = last.memory_limit_bytes or watched.host_memory_bytes
            left = limit and last.memory_bytes and limit - last.memory_bytes
            yield _Leak(found, f"the memory of {_name(process)}", left, process)


def _of_node(watched: Watched, resource: Resource) -> Iterator[_Leak]:
    if resource == "shm":
        size = next((s.shm_total_bytes for s in reversed(watched.samples) if s.shm_total_bytes), None)
        used = [(s.at_s, s.shm_bytes) for s in watched.samples if s.shm_bytes and s.shm_total_bytes == size]
        measured = {"the use of /dev/shm": (used, size)}
    else:
        sizes = {index: size for sample in watched.samples for index, size in sample.gpu_total_bytes.items()}
        measured = {f"the memory of GPU {at}": (_series(watched, "gpu_bytes", at), size) for at, size in sizes.items()}
    for what, (series, limit) in measured.items():
        if found := growth(series, _LEAST_GROWTH[resource]):
            yield _Leak(found, what, limit and limit - found.end[1])


def _rate_text(per_s: float, resource: Resource) -> str:
    unit = 1 if resource == "descriptors" else MIB
    seconds, name = next((p for p in ((1, "a second"), (60, "a minute")) if per_s * p[0] >= unit), (3600, "an hour"))
    return f"{f'{per_s * seconds:,.0f}' if resource == 'descriptors' else size_text(per_s * seconds)} {name}"


def _finding(watched: Watched, resource: Resource, leaks: list[_Leak]) -> Finding:
    worst = max(leaks, key=lambda leak: leak.growth.per_s)
    (from_s, first), (to_s, last), per_s = worst.growth
    spelt = "{:,}".format if resource == "descriptors" else size_text
    # Processes share one limit of memory, and have a limit of descriptors each.
    together_per_s = sum(leak.growth.per_s for leak in leaks) if resource == "memory" else per_s
    left_s = None if worst.left is None else max(worst.left, 0) / together_per_s
    measured = f"{worst.what} grew from {spelt(first)} to {spelt(last)} in {duration_text(to_s - from_s)}"
    summary = f"{capitalised(measured)}, by {_rate_text(per_s, resource)} once warm, and did not level off."
    if left_s is not None:
        summary += f" At that rate the limit is met {duration_text(to_s + left_s)} into the run"
        summary += f", {duration_text(left_s)} later." if left_s >= 1 else "."
    ranks = sorted({leak.process.rank for leak in leaks if leak.process and leak.process.rank is not None})
    finding = load_catalogue()["memory.leak"].finding("likely" if worst.process else "possible", summary)
    finding.ranks, finding.hosts = ranks, [watched.host]
    finding.evidence = [Evidence(str(Path(watched.folder) / JOURNAL), None, measured)]
    finding.details = {
        "resource": resource,
        "pid": worst.process.pid if worst.process else None,
        "worker": bool(worst.process and worst.process.worker),
        "first": first,
        "last": last,
        "per_s": per_s,
        "seconds_to_limit": left_s,
    }
    if len(leaks) > 1:
        finding.notes.append(f"{len(leaks)} grow like this{f', in {ranks_text(ranks)}' if ranks else ''}.")
    if not worst.process:
        finding.notes.append("This is measured for the whole node, so another job may be the one that grows.")
    return finding


def leaks(records: Sequence[Watched]) -> list[Finding]:
    """For each resource, that of the node where it grows fastest."""
    found = []
    for resource in ENDS_IN:
        find = _of_processes if resource in ("memory", "descriptors") else _of_node
        by_node = [
            _finding(watched, resource, own)
            for watched in records
            if not watched.elsewhere and (own := list(find(watched, resource)))
        ]
        if by_node:
            worst = max(by_node, key=lambda finding: finding.details["per_s"])
            worst.ranks = sorted({rank for finding in by_node for rank in finding.ranks})
            worst.hosts = sorted({host for finding in by_node for host in finding.hosts})
            found.append(worst)
    return found
