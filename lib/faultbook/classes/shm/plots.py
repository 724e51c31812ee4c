"""Free shared memory against the job's need, copy rates by block size, and the fix for each runtime."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from faultbook.records.checks import Check
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import GIB, MIB, counted, rate_text, size_text
from faultbook.views import figures
from faultbook.views.blocks import Block, Details, Picture
from faultbook.views.checks import fix_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _capacity(check: Check) -> Picture:
    m = check.measured
    free, least, ample = m["free_bytes"], m["needed_bytes"], m["ample_bytes"]
    unit, unit_name = (GIB, "GiB") if max(m["total_bytes"], ample) > 4 * GIB else (MIB, "MiB")
    job = f"Need of {counted(m['ranks'], 'rank')}"
    parts = [
        (job, 0, m["nccl_bytes"], "NCCL, at least", figures.BLUE, ""),
        (job, m["nccl_bytes"], m["loader_bytes"], "DataLoader batches", figures.ORANGE, ".."),
        (job, least, ample - least, "NCCL may add", figures.SKY, "//"),
        (m["path"], 0, free, "Free", figures.GREEN, "\\\\"),
        (m["path"], free, m["total_bytes"] - free, "In use", figures.GREY, "xx"),
    ]

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        for row, start, size, name, colour, hatch in parts:
            label = f"{name}: {size_text(size)}" if size or name == "Free" else None
            style: dict[str, Any] = {"color": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}
            axes.barh(row, size / unit, 0.6, start / unit, label=label, **style)
        axes.axvline(free / unit, color="black", linestyle="--", linewidth=1.2)
        axes.set(xlabel=unit_name, xlim=(0, 1.03 * max(m["total_bytes"], ample) / unit))
        axes.invert_yaxis()
        figure.legend(loc="outside right center")

    title = {
        "fail": f"The job needs at least {size_text(least)}, and only {size_text(free)} is free",
        "pass": f"The job's need, up to {size_text(ample)}, fits in the {size_text(free)} that is free",
    }.get(check.status, f"The job may need up to {size_text(ample)}, and {size_text(free)} is free")
    caption = "Healthy: the need ends left of the dashed line. Docker and Kubernetes give 64 MiB by default."
    return Picture(title, draw, caption, height=2.3)


def _rates(title: str, caption: str, series: Sequence[tuple[str, str, list[dict[str, Any]]]]) -> Picture:
    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        for at, (label, key, points) in enumerate(series):
            colour, marker = figures.SERIES[at % len(figures.SERIES)]
            sizes, rates = [p["bytes"] for p in points], [p[key] / 1e9 for p in points]
            style = "-" if at < len(figures.SERIES) else "--"
            axes.plot(sizes, rates, color=colour, marker=marker, linestyle=style, label=label)
        axes.set(xscale="log", xlabel="Block size", ylabel="GB/s")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.set_xticks([point["bytes"] for point in series[0][2]])
        axes.set_xticks([], minor=True)
        figures.label_ticks(axes.xaxis, size_text)
        axes.grid(axis="y")
        figure.legend(loc="outside right center", ncols=1 + len(series) // 12)

    return Picture(title, draw, caption)


def _throughput(points: list[dict[str, Any]]) -> Picture:
    last = points[-1]
    share = last["shared_bytes_per_s"] / last["private_bytes_per_s"]
    return _rates(
        f"Shared memory is written at {rate_text(last['shared_bytes_per_s'])}, {share:.0%} of private memory's rate",
        "Healthy: the two lines lie close. A /dev/shm that is too small is just as fast, so speed decides nothing.",
        [("Shared memory", "shared_bytes_per_s", points), ("Private memory", "private_bytes_per_s", points)],
    )


def _pinned(measured: dict[str, Any]) -> Picture:
    gpus = measured["gpus"]
    series = [(f"GPU {gpu['index']}, pinned", "pinned_bytes_per_s", gpu["points"]) for gpu in gpus]
    return _rates(
        f"Pinned memory reaches the {'slowest ' * (len(gpus) > 1)}GPU at {rate_text(measured['bytes_per_s'])}",
        "Healthy: all GPUs alike, and large blocks near the link's rate (PCIe x16 gen 3, 4, 5: 16, 32, 63 GB/s).",
        [*series, (f"GPU {gpus[0]['index']}, pageable", "pageable_bytes_per_s", gpus[0]["points"])],
    )


def from_probe(checks: list[Check], diagnosis: Diagnosis | None) -> list[Block]:
    blocks: list[Block] = []
    folded: list[Block] = []
    for check in checks:
        if check.id == "shm.capacity" and check.measured and "error" not in check.measured:
            blocks.append(_capacity(check))
            if check.status == "pass":
                size = size_text(check.measured["request_bytes"])
                summary = f"If the job ran elsewhere: give it {size} in Docker, Compose, Kubernetes, Ray or on HPC"
                folded.append(Details(summary, [fix_list(check.fixes, ordered=False)]))
        elif check.id == "shm.throughput" and check.status == "pass":
            blocks.append(_throughput(check.measured["points"]))
        elif check.id == "shm.pinned_copies" and check.status == "pass":
            blocks.append(_pinned(check.measured))
    return blocks + folded


def from_log(diagnosis: Diagnosis) -> list[Block]:
    return []
