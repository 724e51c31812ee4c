"""A watched run, up to the moment that it ended."""

import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from faultbook.records.live import Process, Sample, Stall, Watched
from faultbook.units import duration_text, size_text
from faultbook.views import figures, stack_groups
from faultbook.views.blocks import Banner, Block, Code, Heading, Picture, Table, Text, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRIFLE = 8 << 20  # bytes
_DASHES = ("-", "--", "-.", ":")


class _Curve(NamedTuple):
    label: str
    points: list[tuple[float, int]]

    @property
    def peak(self) -> int:
        return max(value for _, value in self.points)


class _Chart(NamedTuple):
    title: str
    caption: str
    axis: str
    lines: list[_Curve]  # the one that the title speaks of comes first
    limit: int | None = None
    in_bytes: bool = True
    from_zero: bool = True


def _line(watched: Watched, label: str, value: Callable[[Sample], int | None]) -> list[_Curve]:
    points = [(sample.at_s, figure) for sample in watched.samples if (figure := value(sample)) is not None]
    return [_Curve(label, points)] if points else []


def _lines(watched: Watched, table: str, labels: dict[str, str]) -> list[_Curve]:
    """One for each key of a table in the samples, highest first."""
    points: dict[str, list[tuple[float, int]]] = {}
    for sample in watched.samples:
        for key, value in getattr(sample, table).items():
            points.setdefault(key, []).append((sample.at_s, value))
    lines = [_Curve(labels.get(key, key), series) for key, series in points.items()]
    return sorted(lines, key=lambda line: -line.peak)


def _name(process: Process) -> str:
    if process.worker:
        return f"worker {process.pid}" + ("" if process.rank is None else f" of rank {process.rank}")
    return f"{process.name} {process.pid}" if process.rank is None else f"rank {process.rank}"


def _names(watched: Watched) -> dict[str, str]:
    return {str(process.pid): _name(process) for process in watched.processes}


def _last(watched: Watched, field: str) -> int | None:
    return next((getattr(s, field) for s in reversed(watched.samples) if getattr(s, field) is not None), None)


def _of(peak: int, limit: int | None) -> str:
    return f"{size_text(peak)} of {size_text(limit)} ({peak / limit:.0%})" if limit else size_text(peak)


def _shm(watched: Watched) -> list[_Chart]:
    total = _last(watched, "shm_total_bytes")
    lines = _line(watched, "in use", lambda sample: sample.shm_bytes if sample.shm_total_bytes == total else None)
    caption = "Healthy: it levels off well below the limit. A very short spike can fall between two samples."
    return [_Chart(f"/dev/shm peaked at {_of(line.peak, total)}", caption, "/dev/shm", lines, total) for line in lines]


def _fds(watched: Watched) -> list[_Chart]:
    limits = {_name(process): process.fd_limit for process in watched.processes}
    lines = _lines(watched, "fds", _names(watched))
    if not lines:
        return []
    lines.sort(key=lambda line: -line.peak / (limits.get(line.label) or 1 << 30))
    limit = limits.get(lines[0].label)
    title = f"Descriptors peaked at {lines[0].peak:,}{f' of {limit:,}' if limit else ''}, in {lines[0].label}"
    caption = "Healthy: each process levels off well below its limit. A steady climb is a leak."
    return [_Chart(title, caption, "open descriptors", lines, limit, in_bytes=False)]


def _memory(watched: Watched) -> list[_Chart]:
    limit = _last(watched, "memory_limit_bytes")
    whole = "cgroup" if limit else "host"
    total = _line(watched, f"whole {whole}", lambda s: s.memory_bytes if s.memory_limit_bytes == limit else None)
    if not total:
        return []
    kills = _last(watched, "oom_kills")
    killed = f", and the kernel killed {kills} process{'es' * (kills > 1)}" if kills else ""
    limit = limit or watched.host_memory_bytes
    title = f"The {whole}'s memory peaked at {_of(total[0].peak, limit)}{killed}"
    caption = "Healthy: it levels off below the limit. A process's line counts shared pages too, so they do not add up."
    return [_Chart(title, caption, "memory", total + _lines(watched, "rss_bytes", _names(watched)), limit)]


def _storage(watched: Watched) -> list[_Chart]:
    lines = sorted(_lines(watched, "disk_free_bytes", {}), key=lambda line: min(free for _, free in line.points))
    if not lines:
        return []
    title = (
        f"The fullest disk, {lines[0].label}, had {size_text(min(free for _, free in lines[0].points))} free at worst"
    )
    caption = "Healthy: it stays above the size of a checkpoint. A quota does not show here."
    return [_Chart(title, caption, "free space", [line for line in lines if line.peak <= 10 * lines[0].peak])]


def _gpu(watched: Watched) -> list[_Chart]:
    totals = {index: total for sample in watched.samples for index, total in sample.gpu_total_bytes.items()}
    lines = _lines(watched, "gpu_bytes", {index: f"GPU {index}" for index in totals})
    if not lines:
        return []
    limit = totals.get(lines[0].label.removeprefix("GPU "))
    caption = "Healthy: all cards are alike and level off. It includes torch's cache, and other jobs on the card."
    return [_Chart(f"{lines[0].label} peaked at {_of(lines[0].peak, limit)}", caption, "GPU memory", lines, limit)]


_CHARTS = {"shm": _shm, "memory": _memory, "fds": _fds, "storage": _storage, "gpu": _gpu}


def _unit(largest: float, units: Sequence[tuple[float, str]]) -> tuple[float, str]:
    return next((unit for unit in reversed(units) if largest >= 2.5 * unit[0]), units[0])


def _mark_events(axes: "Axes", watched: Watched, per_s: float) -> None:
    for at, stall in enumerate(watched.stalls):
        until_s = watched.duration_s if stall.until_s is None else stall.until_s
        label = None if at else "no output"
        axes.axvspan(
            stall.since_s / per_s, until_s / per_s, fc="#f3f3f3", ec="#cccccc", hatch="//", label=label, zorder=0
        )
    if watched.returncode:
        axes.axvline(watched.duration_s / per_s, color="black", ls=":", label=f"ended with {watched.status}")


def _picture(watched: Watched, chart: _Chart) -> Picture:
    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        top = max(line.peak for line in chart.lines)
        limit = chart.limit if chart.limit and chart.limit <= 20 * top else None  # a far limit would flatten all
        top = max(top, limit or 0, 1)
        per_s, time_unit = _unit(watched.duration_s, [(1, "s"), (60, "min"), (3600, "h"), (86400, "days")])
        scale, unit = _unit(top, [(1 << 10, "KiB"), (1 << 20, "MiB"), (1 << 30, "GiB"), (1 << 40, "TiB")])
        scale, unit = (scale, f" ({unit})") if chart.in_bytes else (1, "")
        for at, line in enumerate(chart.lines):
            times, values = [t / per_s for t, _ in line.points], [value / scale for _, value in line.points]
            if at < len(_DASHES):
                colour, marker = figures.SERIES[at]
                axes.plot(
                    times,
                    values,
                    lw=1.4 if at else 2.2,
                    ms=5,
                    label=printable(line.label)[-28:],
                    zorder=9 - at,
                    color=colour,
                    ls=_DASHES[at],
                    marker=marker,
                    markevery=[len(times) - 1],
                )
            else:
                label = f"{len(chart.lines) - at} more" if at == len(_DASHES) else None
                axes.plot(times, values, color="#bbbbbb", lw=0.8, label=label)
        if limit:
            axes.axhline(limit / scale, color=figures.RED, ls="--", lw=1.2, label="limit")
        _mark_events(axes, watched, per_s)
        axes.set_xlim(0, max(watched.duration_s, 1) * 1.02 / per_s)
        if chart.from_zero:
            axes.set_ylim(0, top * 1.08 / scale)
        axes.set_xlabel(f"time since the start ({time_unit})")
        axes.set_ylabel(chart.axis + unit)
        axes.grid(axis="y")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    return Picture(chart.title, draw, chart.caption, height=2.8)


def growth_picture(watched: Watched) -> list[Block]:
    """Each process's own memory, on an axis that is not flattened by the host's or by a limit."""
    lines = [] if watched.elsewhere else _lines(watched, "rss_bytes", _names(watched))
    lines = [_Curve(line.label, alive) for line in lines if (alive := [point for point in line.points if point[1]])]
    if not lines:
        return []

    def late_growth(line: _Curve) -> int:
        later = [value for _, value in line.points[len(line.points) // 2 :]]
        return max(later) - later[0]

    lines.sort(key=lambda line: -(late_growth(line) // _TRIFLE))  # among equals the largest, the ranks, stay first
    title = f"In the second half of its life, {lines[0].label} grew most: by {size_text(late_growth(lines[0]))}"
    if late_growth(lines[0]) < _TRIFLE:
        title = f"No process grew by {size_text(_TRIFLE)} in the second half of its life"
    caption = "In a healthy job each line climbs while the process starts, and is then flat. A leak keeps climbing."
    return [_picture(watched, _Chart(title, caption, "resident memory", lines, from_zero=False))]


def stall_notice(watched: Watched, stall: Stall, then: str) -> str:
    quiet, verdict = duration_text(stall.at_s - stall.since_s), stack_groups.verdict(stall.stacks)
    return printable(f"no output for {quiet}; {then}. {verdict}. Stacks: {Path(watched.folder) / stall.file}")


def _stall(watched: Watched) -> list[Block]:
    if not watched.stalls:
        return []
    stall = watched.final_stall or watched.stalls[-1]
    heading = f"Stacks {duration_text(stall.at_s)} into the run, with no output since {duration_text(stall.since_s)}"
    resumed = []
    if stall.until_s is not None and stall.until_s < (watched.killed_at_s or math.inf):  # not in answer to the kill
        resumed = [Text(f"Output came again at {duration_text(stall.until_s)}.", muted=True)]
    return [Heading(heading), *resumed, *stack_groups.blocks(stall.stacks)]


def _charts(watched: Watched, name: str | None) -> list[_Chart]:
    return [
        chart
        for key, make in _CHARTS.items()
        if name in (key, None) and not watched.elsewhere
        for chart in make(watched)
    ]


def pictures(watched: Watched, name: str | None = None) -> list[Block]:
    """For one class, or for all. Nothing where nothing was measured."""
    stacks = _stall(watched) if name in ("collectives", None) else []
    return [*(_picture(watched, chart) for chart in _charts(watched, name)), *stacks]


def _banner(watched: Watched) -> Banner:
    lasted = duration_text(watched.duration_s)
    if watched.returncode is None:
        return Banner("neutral", "no end recorded", f"The job on {watched.host} was running after {lasted}")
    if watched.returncode:
        return Banner("bad", "failed", f"The job on {watched.host} ended with status {watched.status} after {lasted}")
    return Banner("good", "finished", f"The job on {watched.host} ended with status 0 after {lasted}")


def blocks(watched: Watched) -> list[Block]:
    page: list[Block] = [_banner(watched), Code(shlex.join(watched.command))]
    if watched.elsewhere:
        return [
            *page,
            Text(f"`{watched.command[0]}` runs the job elsewhere, unmeasured. Put `faultbook watch` inside it."),
        ]
    return [*page, Table([], [[chart.title] for chart in _charts(watched, None)]), *pictures(watched)]
