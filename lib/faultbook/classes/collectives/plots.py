"""The pictures of a sweep and of a hang, and the settings that govern a hang."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from faultbook.classes.collectives import hang_plots
from faultbook.classes.collectives.checks import BANDWIDTH, MARGIN, OPS, curves, hang_in, sweep_label
from faultbook.classes.collectives.settings import GLOO_DUMP, TIMEOUTS, recorders
from faultbook.records.checks import Check
from faultbook.records.diagnosis import Diagnosis
from faultbook.records.hangs import Hang
from faultbook.units import duration_text, rate_text, size_text
from faultbook.views.blocks import Block, Code, Details, Heading, Picture, Table, Text, printable
from faultbook.views.figures import GREY, RED, SERIES, label_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EXAMPLE_TIMEOUT_S = 3600
_LINES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))


def _curve(sweep: Check, op: str | None) -> list[dict[str, Any]]:
    """That of `op`, or else the nearest thing to it."""
    found = curves(sweep)
    return found.get(op or "") or found.get("all_reduce") or next(iter(found.values()))


def _plot(axes: "Axes", sweeps: Sequence[Check], key: str, words: Callable[[float], str]) -> None:
    ops = list(dict.fromkeys([*OPS, *(op for sweep in sweeps for op in curves(sweep))]))
    for at, sweep in enumerate(sweeps):
        for op, points in curves(sweep).items():
            colour, marker = SERIES[ops.index(op) % len(SERIES)]
            axes.plot(
                [point["bytes"] for point in points],
                [point[key] for point in points],
                color=colour,
                marker=marker,
                markersize=4.5,
                markerfacecolor="white" if at else colour,
                linestyle=_LINES[at % len(_LINES)],
                label=printable(f"{op}, {sweep_label(sweep)}" if len(sweeps) > 1 else op),
            )
            if key == "seconds" and "seconds_min" in points[0]:
                sizes, low, high = ([p[name] for p in points] for name in ("bytes", "seconds_min", "seconds_max"))
                axes.vlines(sizes, low, high, color=colour, linewidth=1, alpha=0.6)
    axes.set_xscale("log", base=2)
    axes.set_xlabel("Message size (the whole buffer)")
    label_ticks(axes.xaxis, size_text)
    label_ticks(axes.yaxis, words)
    axes.grid(True)


def _legend(axes: "Axes", sweeps: Sequence[Check]) -> None:
    title = sweep_label(sweeps[0]) if len(sweeps) == 1 else None
    axes.legend(title=title, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=9, alignment="left")


def _mark_limits(axes: "Axes", hang: Hang | None, margin: Check | None) -> None:
    """The timeout and the message that the margin was judged for, or else those of the log."""
    judged = margin.measured if margin else {}
    timeout_s = judged.get("timeout_s") or (hang and hang.timeout_s)
    if timeout_s:
        axes.axhline(timeout_s, color=RED, linewidth=1.5, label=f"the timeout, {duration_text(timeout_s)}")
    if hang and hang.bytes_high:
        low, high = hang.bytes_low or hang.bytes_high, hang.bytes_high
        span = size_text(high) if low == high else f"{size_text(low)} to {size_text(high)}"
        label = printable(f"the stuck {hang.op or 'collective'},\n{span}")
        axes.axvspan(low / 1.05, high * 1.05, facecolor="none", edgecolor=RED, hatch="///", alpha=0.45, label=label)
    if not judged.get("predicted_seconds"):
        return
    size, last = judged["message_bytes"], judged["largest_measured_bytes"]
    if size > last:
        sizes = [last * (size / last) ** (step / 16) for step in range(17)]
        seconds = [judged["latency_s"] + each / judged["bytes_per_s"] for each in sizes]
        axes.plot(sizes, seconds, color=GREY, linestyle=":", label="extended, not measured")
    label = f"predicted for {size_text(size)}"
    axes.plot(size, judged["predicted_seconds"], "*", color="black", markersize=11, label=label)


def _times(sweeps: Sequence[Check], hang: Hang | None, margin: Check | None) -> Picture:
    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        axes.set_yscale("log")
        _plot(axes, sweeps, "seconds", lambda tick: duration_text(tick) if tick < 100 else f"{tick:,.0f} s")
        axes.set_ylabel("Time of one call, on the slowest rank")
        _mark_limits(axes, hang, margin)
        _legend(axes, sweeps)

    last, label = _curve(sweeps[0], hang.op if hang else None)[-1], sweep_label(sweeps[0])
    if margin and margin.measured.get("predicted_seconds"):
        title = margin.summary
    elif sweeps[0].measured.get("world_size") == 1:
        title = f"One rank measures no link: these are the times of local copies on {label}"
    else:
        title = f"{last['op']} of {size_text(last['bytes'])} takes {duration_text(last['seconds'])} on {label}"
    caption = (
        "On a healthy link the time is flat for small messages, and then rises in proportion to size. "
        "A vertical bar spans the quickest and the slowest batch."
    )
    if hang or margin:
        caption += (
            " Bandwidth can explain a timeout only where a curve nears the timeout's line at the message's size."
            " These curves are of the machine that was measured, not of the job's link when it failed."
        )
    return Picture(title, draw, caption, height=4)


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
        f"{top['op']} of {size_text(top['bytes'])} moves {rate_text(top['busbw_bytes_per_s'])} on {sweep_label(sweep)}"
        for sweep, top in tops
    )
    caption = (
        "On a healthy machine the rate rises with size, and levels off near that of the slowest link. "
        "Gloo on one machine measures the processor and its memory, and no link."
    )
    return Picture(title, draw, caption)


def _figures(sweep: Check) -> Details:
    rows = [
        (op, size_text(p["bytes"]), duration_text(p["seconds"]), *map(rate_text, rates))
        for op, points in curves(sweep).items()
        for p in points
        for rates in [(p["bytes"] / p["seconds"], p["busbw_bytes_per_s"])]
    ]
    return Details(
        f"Every figure: {sweep_label(sweep)}", [Table(["Collective", "Size", "Time", "algbw", "busbw"], rows)]
    )


def from_log(diagnosis: Diagnosis) -> list[Block]:
    for finding in diagnosis.findings:
        if finding.hang:
            return [*hang_plots.call_grid(finding, finding.hang), *hang_plots.waits(finding, finding.hang)]
    return []


def from_probe(checks: list[Check], diagnosis: Diagnosis | None) -> list[Block]:
    sweeps = [check for check in checks if check.id == BANDWIDTH and curves(check)]
    if not sweeps:
        return []
    margin = next((check for check in checks if check.id == MARGIN), None)
    linked = [sweep for sweep in sweeps if sweep.measured.get("world_size") != 1]
    return [_times(sweeps, hang_in(diagnosis), margin), *([_rates(linked)] if linked else []), *map(_figures, sweeps)]


def settings(diagnosis: Diagnosis | None, torch_version: str | None) -> list[Block]:
    """The version that the log states wins over `torch_version`, which is usually this machine's."""
    facts, hang = diagnosis.facts if diagnosis else {}, hang_in(diagnosis)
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
