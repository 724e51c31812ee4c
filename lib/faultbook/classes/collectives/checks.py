"""Time all_reduce, all_gather, reduce_scatter and broadcast over message sizes, and verify their results.

It uses NCCL with one rank on each idle GPU, and otherwise Gloo on the CPU. Nothing leaves this machine:
`faultbook preflight` under torchrun measures the links between nodes.
"""

from typing import Any

from faultbook.children import Place, Progress, Reading, run_worker
from faultbook.options import Option, Values
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Status
from faultbook.units import GIB, KIB, rate_text, size_text

MAX_BYTES = Option(
    "max_bytes", "size", None, "The largest message. Default: 1G on NCCL, 16M on Gloo.", low=KIB, high=64 * GIB
)
OPTIONS = (
    Option("ranks", "count", None, "Ranks on this machine. Default: one for each idle GPU, or 2.", low=1, high=64),
    MAX_BYTES,
)
DEADLINE_S = 150
BACKENDS = {"nccl": "NCCL", "gloo": "Gloo"}

_NCCL_FIXES = [
    Fix(
        "Run it again with NCCL's own log, and read the first `WARN` line.",
        "export NCCL_DEBUG=INFO NCCL_DEBUG_FILE=$PWD/nccl-%h-%p.log",
    ),
    Fix(
        "If it passes with peer-to-peer copies off, they are broken here, usually by PCIe ACS or the IOMMU. "
        "The setting costs bandwidth, so use it to confirm the cause.",
        "NCCL_P2P_DISABLE=1 faultbook probe collectives",
    ),
]


def read(values: Values, place: Place, progress: Progress | None) -> Reading[Any]:
    arguments = {**values, "deadline_s": DEADLINE_S}
    return run_worker(
        "collectives", arguments, deadline_s=DEADLINE_S + 90, place=place, progress=progress, modules=["pynvml"]
    )


def bus_factor(op: str, ranks: int) -> float:
    """What nccl-tests multiplies by, so that the figure compares with a link's rate at any number of ranks."""
    share = (ranks - 1) / ranks
    return {"all_reduce": 2 * share, "broadcast": float(ranks > 1)}.get(op, share)


def _with_rates(point: dict[str, Any], ranks: int) -> dict[str, Any]:
    rate = point["bytes"] / point["seconds"]
    return point | {"algbw_bytes_per_s": rate, "busbw_bytes_per_s": rate * bus_factor(point["op"], ranks)}


def bandwidth(sweep: dict[str, Any], host: str, where: str) -> Check:
    """Judge a sweep. `where` says what joins its ranks. No rate fails: nothing says what this link should reach."""
    ranks, backend = sweep["world_size"], BACKENDS[sweep["backend"]]
    points = [_with_rates(point, ranks) for point in sweep.get("points", ())]
    measured = {"backend": sweep["backend"], "world_size": ranks, "points": points}

    def verdict(status: Status, summary: str) -> Check:
        fixes = _NCCL_FIXES if status == "fail" and backend == "NCCL" else []
        return Check(
            id="collective.bandwidth", host=host, status=status, summary=summary, measured=measured, fixes=fixes
        )

    if wrong := next((point for point in points if point["wrong"]), None):
        what = f"{wrong['op']} of {size_text(wrong['bytes'])}"
        return verdict("fail", f"{what} on {backend} returned {wrong['wrong']:,} wrong values, {where}.")
    if "error" in sweep:
        at = sweep.get("at", "the start of the process group")
        return verdict("fail", f"{backend} with {ranks:,} ranks {where} failed at {at}: {sweep['error']}")
    if ranks == 1:
        one = "One GPU" if backend == "NCCL" else "One rank"
        return verdict("not_measured", f"{one} measures no link: its collectives on {backend} are local copies.")
    top = max((point for point in points if point["op"] == "all_reduce"), key=lambda point: point["bytes"])
    measured["busbw_bytes_per_s"] = top["busbw_bytes_per_s"]
    summary = (
        f"all_reduce of {size_text(top['bytes'])} reaches a bus bandwidth of {rate_text(top['busbw_bytes_per_s'])} "
        f"on {backend}, with {ranks:,} ranks {where}. Every result was right."
    )
    if sweep["limited_by"]:
        summary += f" Some sizes up to {size_text(sweep['asked_bytes'])} were left out to save {sweep['limited_by']}."
    if sweep["unsupported"]:
        summary += f" This torch's Gloo lacks {' and '.join(sweep['unsupported'])}."
    return verdict("pass", summary)


def without_nccl(host: str, reason: str) -> Check:
    summary = f"NCCL was not measured, and Gloo says nothing about the links between GPUs: {reason}."
    return Check(id="collective.nccl", host=host, status="not_measured", summary=summary, optional=True)


def judge(reading: Reading[Any], values: Values) -> list[Check]:
    sweep = reading.readings
    if sweep is None:
        return [Check(id="collective.bandwidth", host=reading.host, status="not_measured", summary=reading.problem)]
    if sweep["backend"] == "nccl":
        busy = f" ({sweep['why']})" if sweep["why"] else ""
        return [bandwidth(sweep, reading.host, f"on this machine's GPUs{busy}")]
    idle = sweep["idle_gpus"]
    few = "one GPU measures no link" if idle == 1 else f"{sweep['world_size']} ranks need more than {idle} idle GPUs"
    reason = "; ".join(filter(None, [few if idle else "", sweep["why"]]))
    return [bandwidth(sweep, reading.host, "over this machine's loopback"), without_nccl(reading.host, reason)]


def reconsider(checks: list[Check], values: Values) -> list[Check]:
    return checks
