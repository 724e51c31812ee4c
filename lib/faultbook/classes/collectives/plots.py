"""The pictures of a sweep and of a hang, and the settings that govern a hang."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from faultbook.classes.collectives import hang_plots
from faultbook.classes.collectives.checks import BACKENDS
from faultbook.classes.collectives.settings import GLOO_DUMP, TIMEOUTS, recorders
from faultbook.records.checks import Check
from faultbook.records.diagnosis import Diagnosis, Finding
from faultbook.records.hangs import Hang
from faultbook.units import counted, duration_text, rate_text, size_text
from faultbook.views.blocks import Block, Code, Details, Heading, Picture, Table, Text, printable
from faultbook.views.figures import GREY, RED, SERIES, label_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Point = dict[str, Any]
_OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
_LINES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))


def _label(sweep: Check) -> str:
    backend = BACKENDS.get(sweep.measured["backend"], str(sweep.measured["backend"]))
    ranks = sweep.measured.get("world_size")
    return f"{backend}, {counted(ranks, 'rank')}" if ranks else backend


def _curves(sweep: Check) -> dict[str, list[Point]]:
    curves: dict[str, list[Point]] = {}
    for point in sweep.measured.get("points", ()):
        if point["bytes"] > 0 and point["seconds"]:  # a log axis has no zero
            curves.setdefault(point["op"], []).append(point)
    return {op: sorted(points, key=lambda point: point["bytes"]) for op, points in curves.items()}


def _curve(sweep: Check, op: str | None) -> list[Point]:
    """That of `op`, or else the nearest thing to it."""
    curves = _curves(sweep)
    return curves.get(op or "") or curves.get("all_reduce") or next(iter(curves.values()))


def _seconds_at(curve: list[Point], size: float) -> float:
    """Read off the curve: at the rate of the last size measured below it, which errs towards slow."""
    below = [point for point in curve if point["bytes"] <= size]
    if not below:
        return float(curve[0]["seconds"])
    above = [point["seconds"] for point in curve if point["bytes"] >= size]
    return float(min([below[-1]["seconds"] * size / below[-1]["bytes"], *above[:1]]))


def _plot(axes: "Axes", sweeps: Sequence[Check], key: str, words: Callable[[float], str]) -> None:
    ops = list(dict.fromkeys([*_OPS, *(op for sweep in sweeps for op in _curves(sweep))]))
    for at, sweep in enumerate(sweeps):
        for op, points in _curves(sweep).items():
            colour, marker = SERIES[ops.index(op) % len(SERIES)]
            axes.plot(
                [point["bytes"] for point in points],
                [point[key] for point in points],
                color=colour,
                marker=marker,
                markersize=4.5,
                markerfacecolor="white" if at else colour,
                linestyle=_LINES[at % len(_LINES)],
                label=printable(f"{op}, {_label(sweep)}" if len(sweeps) > 1 else op),
            )
    axes.set_xscale("log", base=2)
    axes.set_xlabel("Message size (the whole buffer)")
    label_ticks(axes.xaxis, size_text)
    label_ticks(axes.yaxis, words)
    axes.grid(True)


def _legend(axes: "Axes", sweeps: Sequence[Check]) -> None:
    title = _label(sweeps[0]) if len(sweeps) == 1 else None
    axes.legend(title=title, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=9, alignment="left")


def _mark_hang(axes: "Axes", hang: Hang, curve: list[Point]) -> None:
    if hang.timeout_s:
        axes.axhline(
            hang.timeout_s, color=RED, linewidth=1.5, label=f"the job's timeout, {duration_text(hang.timeout_s)}"
        )
    if not hang.bytes_high:
        return
    low, high, last = hang.bytes_low or hang.bytes_high, hang.bytes_high, curve[-1]
    span = size_text(high) if low == high else f"{size_text(low)} to {size_text(high)}"
    label = f"the stuck {hang.op or 'collective'},\n{span}"
    axes.axvspan(low / 1.05, high * 1.05, facecolor="none", edgecolor=RED, hatch="///", alpha=0.45, label=label)
    if high > last["bytes"]:
        ends = [last["seconds"], _seconds_at(curve, high)]
        axes.plot([last["bytes"], high], ends, color=GREY, linestyle=":", label="extended, not measured")


def _finding(sweep: Check, hang: Hang | None) -> str:
    curve = _curve(sweep, hang.op if hang else None)
    op, last = curve[0]["op"], curve[-1]
    if sweep.measured.get("world_size") == 1:
        return f"One rank measures no link: these are the times of local copies on {_label(sweep)}"
    if not (hang and hang.timeout_s and hang.bytes_high):
        return f"{op} of {size_text(last['bytes'])} takes {duration_text(last['seconds'])} on {_label(sweep)}"
    seconds = _seconds_at(curve, hang.bytes_high)
    takes = f"{op} of {size_text(hang.bytes_high)} would take about {duration_text(seconds)} on {_label(sweep)}"
    if seconds >= hang.timeout_s:
        return f"A link like this one would miss the timeout: {takes}"
    times = float(f"{hang.timeout_s / seconds:.2g}")
    return f"Only a link {times:,.{int(times < 10)}f} times slower than this one would miss the timeout: {takes}"


def _times(sweeps: Sequence[Check], hang: Hang | None) -> Picture:
    # Output of nccl-tests is more likely to come from the job's own link than a sweep on Gloo is.
    main = next((sweep for sweep in sweeps if _is_nccl_link(sweep)), sweeps[0])

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        axes.set_yscale("log")
        _plot(axes, sweeps, "seconds", lambda tick: duration_text(tick) if tick < 100 else f"{tick:,.0f} s")
        axes.set_ylabel("Time of one call, on the slowest rank")
        if hang:
            _mark_hang(axes, hang, _curve(main, hang.op))
        _legend(axes, sweeps)

    caption = "Healthy is flat for small messages, then a straight rise in proportion to size."
    if hang:
        caption += (
            " Bandwidth can explain a timeout only where a curve nears the timeout's line at the stuck size."
            " These curves are of the machine that was measured, not of the job's link when it failed."
        )
    return Picture(_finding(main, hang), draw, caption, height=4)


def _is_nccl_link(sweep: Check) -> bool:
    return sweep.measured["backend"] != "gloo" and sweep.measured.get("world_size") != 1


def _rates(sweeps: Sequence[Check]) -> Picture:
    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        _plot(axes, sweeps, "busbw_bytes_per_s", rate_text)
        axes.set_ylabel("Bus bandwidth")
        if len(sweeps) > 1:  # NCCL may be a thousand times faster than Gloo
            axes.set_yscale("log")
            label_ticks(axes.yaxis, rate_text)
        else:
            axes.set_ylim(bottom=0)
        _legend(axes, sweeps)

    tops = [(sweep, _curve(sweep, None)[-1]) for sweep in sweeps[:2]]
    title = "; ".join(
        f"{top['op']} of {size_text(top['bytes'])} moves {rate_text(top['busbw_bytes_per_s'])} on {_label(sweep)}"
        for sweep, top in tops
    )
    caption = (
        "Healthy rises with size and levels off near the rate of the slowest link. "
        "Gloo on one machine measures the processor and its memory, and no link."
    )
    return Picture(title, draw, caption)


def _figures(sweep: Check) -> Details:
    rows = [
        (op, size_text(p["bytes"]), duration_text(p["seconds"]), *map(rate_text, rates))
        for op, points in _curves(sweep).items()
        for p in points
        for rates in [(p["bytes"] / p["seconds"], p["busbw_bytes_per_s"])]
    ]
    return Details(f"Every figure: {_label(sweep)}", [Table(["Collective", "Size", "Time", "algbw", "busbw"], rows)])


def sweep_pictures(checks: list[Check], hang: Hang | None, others: Sequence[Check] = ()) -> list[Block]:
    """`others` are `collective.bandwidth` checks read from nccl-tests, drawn beside the sweep in `checks`."""
    sweeps = [check for check in (*checks, *others) if check.id == "collective.bandwidth" and _curves(check)]
    if not sweeps:
        return []
    linked = [sweep for sweep in sweeps if sweep.measured.get("world_size") != 1]
    return [_times(sweeps, hang), *([_rates(linked)] if linked else []), *map(_figures, sweeps)]


_EXAMPLE_TIMEOUT_S = 3600


def _hung(diagnosis: Diagnosis | None) -> Finding | None:
    return next((finding for finding in diagnosis.findings if finding.hang), None) if diagnosis else None


def from_log(diagnosis: Diagnosis) -> list[Block]:
    finding = _hung(diagnosis)
    if not (finding and finding.hang):
        return []
    return [*hang_plots.call_grid(finding, finding.hang), *hang_plots.waits(finding, finding.hang)]


def from_probe(checks: list[Check], diagnosis: Diagnosis | None, others: list[Check] | None = None) -> list[Block]:
    """`others` are sweeps to plot beside ours, such as those of nccl-tests."""
    finding = _hung(diagnosis)
    return sweep_pictures(checks, finding.hang if finding else None, others or ())


def settings(diagnosis: Diagnosis | None, torch_version: str | None) -> list[Block]:
    """The version that the log states wins over `torch_version`, which is usually this machine's."""
    facts, finding = diagnosis.facts if diagnosis else {}, _hung(diagnosis)
    hang = finding.hang if finding else None
    seconds = hang.suggested_timeout_s if hang and hang.suggested_timeout_s else _EXAMPLE_TIMEOUT_S
    blocks: list[Block] = [Heading("Where the timeout is set")]
    if hang and hang.timeout_s:
        in_force = duration_text(hang.timeout_s)
        blocks.append(Text(f"The timeout in force was {in_force}. If you set another, it never reached the group."))
    rows = [
        (
            f"{s.name} (this job)" if key == facts.get("framework") else s.name,
            s.default,
            f"`{s.code(seconds)}`. {s.trap}",
        )
        for key, s in sorted(TIMEOUTS.items(), key=lambda item: item[0] != facts.get("framework"))
    ]
    blocks += [Table(["Created by", "Default", "Setting"], rows), Heading("Record the next hang")]
    version = facts.get("torch_version") or torch_version
    ranges = recorders(version)
    if len(ranges) == 1:
        blocks.append(Text(f"{'The log shows' if facts.get('torch_version') else 'This is for'} torch {version}."))
    for name, code in ranges:
        blocks += [Text(f"For {name}, on every node:"), Code(code)]
    gloo: list[Block] = [Text("Gloo records calls too, but never writes them out by itself:"), Code(GLOO_DUMP)]
    return [*blocks, Details("On Gloo", gloo)]
