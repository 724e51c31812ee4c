"""The checks that judge each card in turn. A reading that a card lacks is never taken for health."""

import re
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from faultbook.probes import Verdict, sentence
from faultbook.records.base import Fix
from faultbook.records.checks import Status
from faultbook.units import counted, listed, rate_text
from faultbook.workers.devices import why_not_idle

Gpu = dict[str, Any]
REBOOT = Fix("Drain and reboot the node. If it returns, send the vendor this report.", "sudo nvidia-bug-report.sh")
_DCGM = Fix("Drain the node and run DCGM's long hardware test.", "dcgmi diag -r 3")
# Errors in starting CUDA that are no fault of the card.
_SETUP_FIXES = {
    "not yet initialized": Fix(
        "Start the fabric manager, in the driver's own version.", "systemctl status nvidia-fabricmanager"
    ),
    "kernel image|driver.* (too old|insufficient)|unsupported display driver": Fix(
        "Install a torch that suits this driver and card: see `gpu.driver`."
    ),
    "forward compatibility": Fix(
        "This card cannot use CUDA's `compat` libraries: remove them, or upgrade the driver.",
        "ldconfig -p | grep libcuda",
    ),
    "Found no NVIDIA driver": Fix(
        "NVML works, but `libcuda.so.1` is missing. Start the container with it.",
        "docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility ...",
    ),
}
_HARDWARE_SLOWDOWN, _SOFTWARE_THERMAL, _HARDWARE_THERMAL, _POWER_BRAKE = 0x8, 0x20, 0x40, 0x80
_SLOW_MATMUL, _SLOW_COPY = 0.75, 0.6  # of the other cards' median; copies also vary with the NUMA node


class Mark(NamedTuple):
    """One card in one check: a label for the picture and, unless it passed, the words after `GPU 3`."""

    status: Status
    label: str
    words: str = ""
    fix: Fix | None = None


def _reset(gpu: Gpu) -> Fix:
    return Fix(f"Drain the node and reset GPU {gpu['index']}.", f"sudo nvidia-smi --gpu-reset -i {gpu['index']}")


def _ecc(gpu: Gpu, _: list[Gpu]) -> Mark:
    if gpu["ecc_uncorrected"] is None:
        off = gpu["ecc_enabled"] == 0
        return Mark("not_measured", "off" if off else "no data", "has ECC off" if off else "lacks ECC counters")
    if count := gpu["ecc_uncorrected"]:
        return Mark("fail", f"{count:,} uncorr.", f"has had {counted(count, 'uncorrected ECC error')}", _reset(gpu))
    return Mark("pass", f"{gpu['ecc_corrected']:,} corr." if gpu["ecc_corrected"] else "0")


def _rows(gpu: Gpu, _: list[Gpu]) -> Mark:
    if gpu["remap_failed"]:
        return Mark("fail", "failed", "could not remap a faulty memory row", Fix(f"Have GPU {gpu['index']} replaced."))
    if gpu["remap_pending"]:
        return Mark("fail", "pending", "needs a reset to repair faulty memory", _reset(gpu))
    if gpu["remap_pending"] is None:
        return Mark("not_measured", "no data", "lacks a count of remapped rows")
    return Mark("pass", "none due" if gpu["rows_remapped"] is None else f"{gpu['rows_remapped']:,}")


def _throttling(gpu: Gpu, _: list[Gpu]) -> Mark:
    reasons, heat = gpu["clock_reasons"], "" if gpu["celsius"] is None else f"{gpu['celsius']} °C"
    if reasons is None:
        return Mark("not_measured", "no data", "lacks a throttling report")
    if reasons & _POWER_BRAKE:
        return Mark(
            "fail", "power brake", "is slowed by the power brake", Fix("Have the node's power supplies checked.")
        )
    if reasons & (_HARDWARE_THERMAL | _SOFTWARE_THERMAL):
        fix = Fix("Have the node's fans and airflow checked.", "nvidia-smi -q -d TEMPERATURE,PERFORMANCE")
        status: Status = "fail" if reasons & _HARDWARE_THERMAL else "warn"
        return Mark(status, heat or "hot", f"is slowed by heat{f' ({heat})' * bool(heat)}", fix)
    if reasons & _HARDWARE_SLOWDOWN:  # alone, it also shows for a moment while the clocks change
        return Mark("warn", "slowdown", "reports a hardware slowdown", _DCGM)
    return Mark("pass", heat or "no")  # reaching the power cap under load is ordinary


def _pcie(gpu: Gpu, _: list[Gpu]) -> Mark:
    width, generation = gpu["pcie_width"], gpu["pcie_generation"]
    if not width or not gpu["pcie_max_width"]:
        return Mark("not_measured", "no data", "lacks a PCIe report")
    if gpu["pcie_bypassed"]:
        return Mark("not_measured", "C2C", "reaches the CPU by NVLink-C2C, not PCIe")
    # An idle card may lower both the generation and the width to save power.
    if "loaded" not in gpu["exercise"]:
        if width < gpu["pcie_max_width"]:
            words = f"runs PCIe at x{width} of x{gpu['pcie_max_width']}, which is no fault unless it does under load"
            return Mark("not_measured", f"x{width}", words)
        return Mark("pass", f"x{width}")
    label = f"gen{generation} x{width}" if generation else f"x{width}"
    fix = Fix(
        f"Have GPU {gpu['index']} and its riser reseated, unless its slot is wired so.",
        f"sudo lspci -vv -s {gpu['bus']} | grep Lnk",
    )
    if width < gpu["pcie_max_width"]:
        return Mark("warn", label, f"runs PCIe at x{width} of x{gpu['pcie_max_width']} under load", fix)
    if generation and generation < (gpu["pcie_max_generation"] or 0):
        return Mark("warn", label, f"runs PCIe generation {generation} of {gpu['pcie_max_generation']} under load", fix)
    return Mark("pass", label)


def _alike(gpu: Gpu, gpus: list[Gpu]) -> list[Gpu]:
    return [other for other in gpus if other is not gpu and other["name"] == gpu["name"]]


def _nvlink(gpu: Gpu, gpus: list[Gpu]) -> Mark:
    active, others = gpu["nvlinks_active"], [other["nvlinks_active"] for other in _alike(gpu, gpus)]
    if not active and not any(others):
        return Mark("not_measured", "no data", "lacks an active NVLink")
    if active < max(others, default=0):
        # Among a few PCIe cards, one may simply have no bridge.
        status: Status = "fail" if active or sum(map(bool, others)) > 4 else "warn"
        words = f"has {counted(active, 'active NVLink')} where others have {max(others)}"
        return Mark(status, f"{active} of {max(others)}", words, _reset(gpu))
    if count := gpu["nvlink_recoveries"]:
        return Mark("warn", "retrained", f"has had to retrain its NVLinks {counted(count, 'time')}", _DCGM)
    if not others:
        return Mark(
            "not_measured", f"{active} up", f"has {counted(active, 'active NVLink')}, and no like card to compare"
        )
    return Mark("pass", f"{active} up")


def _p2p(gpu: Gpu, gpus: list[Gpu]) -> Mark:
    def reached(card: Gpu) -> list[bool]:
        return [status == 0 for other in gpus if (status := card["p2p"][other["index"]]) is not None]

    peers = reached(gpu)
    if not peers:
        return Mark("not_measured", "no data", "lacks a peer to ask about")
    label = f"{sum(peers)} of {len(peers)}"
    # Consumer cards have no peer access, and many boards none across sockets. Only the odd one out is a fault.
    if not any(peers) and any(any(reached(other)) for other in _alike(gpu, gpus)):
        return Mark(
            "warn",
            label,
            "has no peer-to-peer access, unlike the others",
            Fix("See how it is attached.", "nvidia-smi topo -m"),
        )
    return Mark("pass", label)


def _exercised(
    gpu: Gpu, gpus: list[Gpu], test: str, rate: Callable[[Gpu], float], words: Callable[[float], str], share: float
) -> Mark:
    found = gpu["exercise"]
    if "error" in found:
        if "out of memory" in found["error"]:
            return Mark("not_measured", "no room", "had no room for the test")
        fix = next((fix for pattern, fix in _SETUP_FIXES.items() if re.search(pattern, found["error"])), _DCGM)
        return Mark("fail", "error", f"failed the test ({found['error']})", fix)
    if test not in found:
        return Mark("not_measured", "not run", found["skipped"])
    if found[test]["wrong"]:
        return Mark("fail", "wrong", f"gave wrong numbers in the {test}", _DCGM)
    own = rate(found[test])
    others = [rate(other["exercise"][test]) for other in _alike(gpu, gpus) if test in other["exercise"]]
    if others and own < share * median(others):
        return Mark("warn", words(own), f"reached {words(own)} where others reach {words(median(others))}", _DCGM)
    return Mark("pass", words(own))


def _matmul(gpu: Gpu, gpus: list[Gpu]) -> Mark:
    return _exercised(gpu, gpus, "matmul", lambda found: found["flops"], flops_text, _SLOW_MATMUL)


def _copy(gpu: Gpu, gpus: list[Gpu]) -> Mark:
    def slower_way(found: dict[str, float]) -> float:
        return min(found["to_gpu_bytes_per_s"], found["from_gpu_bytes_per_s"])

    return _exercised(gpu, gpus, "copy", slower_way, rate_text, _SLOW_COPY)


def flops_text(flops: float) -> str:
    return f"{flops / 1e12:,.{0 if flops >= 1e13 else 1}f} TFLOP/s"


# Each check's judge, its summary where all is well, and how the readings that it keeps begin.
CHECKS: dict[str, tuple[Callable[[Gpu, list[Gpu]], Mark], str, tuple[str, ...]]] = {
    "gpu.ecc": (_ecc, "No uncorrected ECC error since the driver loaded", ("ecc_",)),
    "gpu.remapped_rows": (_rows, "No memory repair is pending or has failed", ("rows_", "remap_")),
    "gpu.throttling": (_throttling, "No slowdown from heat or the power brake", ("clock_", "celsius")),
    "gpu.pcie": (_pcie, "PCIe runs at full width", ("pcie_",)),
    "gpu.nvlink": (_nvlink, "Like cards have as many NVLinks up", ("nvlink",)),
    "gpu.p2p": (_p2p, "Peer-to-peer access is alike", ("p2p",)),
    "gpu.matmul": (_matmul, "A half-precision matmul gave the right numbers", ("matmul",)),
    "gpu.copy": (_copy, "A copy to the GPU and back was intact", ("copy",)),
}


def _remarks(gpus: list[Gpu], marks: list[Mark], statuses: tuple[Status, ...]) -> str:
    """`GPU 3 is hot; GPU 4, 5 each have ...`, with cards that say the same thing together."""
    groups: dict[str, list[int]] = {}
    for status in statuses:
        for gpu, mark in zip(gpus, marks, strict=True):
            if mark.status == status:
                groups.setdefault(mark.words, []).append(gpu["index"])
    phrases = []
    for words, indices in groups.items():
        several = "every GPU" if len(indices) == len(gpus) else f"each of GPUs {listed(indices, 8)}"
        phrases.append(f"{several if len(indices) > 1 else f'GPU {indices[0]}'} {words}")
    return sentence(listed(phrases, 3, "; ")) if phrases else ""


def _verdict(name: str, gpus: list[Gpu]) -> Verdict:
    judge, healthy, prefixes = CHECKS[name]
    marks = [judge(gpu, gpus) for gpu in gpus]
    rows = [
        {"index": gpu["index"], "status": mark.status, "label": mark.label}
        | {key: value for key, value in (gpu | gpu["exercise"]).items() if key.startswith(prefixes)}
        for gpu, mark in zip(gpus, marks, strict=True)
    ]
    statuses = [mark.status for mark in marks]
    for status in ("fail", "warn"):
        if status in statuses:
            fixes = [mark.fix for mark in marks if mark.fix]
            unique = [fix for at, fix in enumerate(fixes) if fix not in fixes[:at]]
            return Verdict(status, _remarks(gpus, marks, ("fail", "warn")), {"gpus": rows}, unique)
    gaps = _remarks(gpus, marks, ("not_measured",))
    tested = name in ("gpu.matmul", "gpu.copy")  # every card can do these, so one left out is a real gap
    if "pass" not in statuses:
        return Verdict("not_measured", gaps, {"gpus": rows}, optional=not tested)
    if name == "gpu.p2p" and not any(0 in gpu["p2p"] for gpu in gpus):
        healthy = "NCCL must copy through the host: there is no peer-to-peer access"
    summary = f"{healthy} on {counted(statuses.count('pass'), 'GPU')}. {gaps}".strip()
    return Verdict("not_measured" if tested and gaps else "pass", summary, {"gpus": rows})


def verdicts(gpus: list[Gpu], why_untested: str) -> dict[str, Verdict]:
    """Readings that were taken again under load replace those at rest."""
    cards = []
    for gpu in gpus:
        found = gpu.get("exercise", {})
        skipped = found.get("busy") or why_not_idle(gpu) or f"was not tested: {why_untested}"
        cards.append({**gpu, **found.get("loaded", {}), "exercise": {**found, "skipped": skipped}})
    return {name: _verdict(name, cards) for name in CHECKS}
