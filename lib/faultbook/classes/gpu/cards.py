"""The checks that judge each card in turn. A reading that a card lacks is never taken for health."""

import re
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple, TypedDict

from msgspec import Struct

from faultbook.probes import Verdict, sentence
from faultbook.records.base import Fix
from faultbook.records.checks import Status
from faultbook.units import counted, listed, rate_text
from faultbook.workers.devices import Card, why_not_idle
from faultbook.workers.gpu import Health, Load
from faultbook.workers.gpu_exercise import Copy, Exercise, Matmul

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


class Gpu(Struct, eq=False):
    """All that is known of a card that answers."""

    index: int
    name: str | None
    bus: str | None
    health: Health
    load: Load  # taken under our load if the card was tested, else at rest
    exercise: Exercise
    why_untested: str

    @classmethod
    def of(cls, card: Card, health: Health, exercise: Exercise, torch_problem: str) -> "Gpu":
        why = exercise.get("busy") or why_not_idle(card) or f"went untested: {torch_problem}"
        return cls(
            card["index"], card["name"], card["bus"], health, exercise.get("loaded", health["load"]), exercise, why
        )


class CardVerdict(NamedTuple):
    """One card in one check: a label for the picture and, unless it passed, the words after `GPU 3`."""

    status: Status
    label: str
    words: str = ""
    fix: Fix | None = None


class CardRow(TypedDict, total=False):
    """The keys of one card's row in `measured` that are read again. Of the last three, each check has only its own."""

    index: int
    status: Status
    label: str
    p2p: list[int | None]
    matmul: Matmul
    copy: Copy


class CardRows(TypedDict, total=False):
    gpus: list[CardRow]


class _TestResult(NamedTuple):
    wrong: int
    rate: float


def _reset(gpu: Gpu) -> Fix:
    return Fix(f"Drain the node and reset GPU {gpu.index}.", f"sudo nvidia-smi --gpu-reset -i {gpu.index}")


def _ecc(gpu: Gpu, _: list[Gpu]) -> CardVerdict:
    off = gpu.health["ecc_enabled"] == 0  # its counters may still answer, with zeros
    if gpu.health["ecc_uncorrected"] is None or (off and not gpu.health["ecc_uncorrected"]):
        return CardVerdict("not_measured", "off" if off else "no data", "has ECC off" if off else "lacks ECC counters")
    if count := gpu.health["ecc_uncorrected"]:
        return CardVerdict(
            "fail", f"{count:,} uncorr.", f"has had {counted(count, 'uncorrected ECC error')}", _reset(gpu)
        )
    return CardVerdict("pass", f"{gpu.health['ecc_corrected']:,} corr." if gpu.health["ecc_corrected"] else "0")


def _rows(gpu: Gpu, _: list[Gpu]) -> CardVerdict:
    if gpu.health["remap_failed"]:
        return CardVerdict(
            "fail", "failed", "could not remap a faulty memory row", Fix(f"Have GPU {gpu.index} replaced.")
        )
    if gpu.health["remap_pending"]:
        return CardVerdict("fail", "pending", "needs a reset to repair faulty memory", _reset(gpu))
    if gpu.health["remap_pending"] is None:
        return CardVerdict("not_measured", "no data", "lacks a count of remapped rows")
    return CardVerdict(
        "pass", "none due" if gpu.health["rows_remapped"] is None else f"{gpu.health['rows_remapped']:,}"
    )


def _throttling(gpu: Gpu, _: list[Gpu]) -> CardVerdict:
    reasons, heat = gpu.load["clock_reasons"], "" if gpu.load["celsius"] is None else f"{gpu.load['celsius']} °C"
    if reasons is None:
        return CardVerdict("not_measured", "no data", "lacks a throttling report")
    if reasons & _POWER_BRAKE:
        return CardVerdict(
            "fail", "power brake", "is slowed by the power brake", Fix("Have the node's power supplies checked.")
        )
    if reasons & (_HARDWARE_THERMAL | _SOFTWARE_THERMAL):
        fix = Fix("Have the node's fans and airflow checked.", "nvidia-smi -q -d TEMPERATURE,PERFORMANCE")
        status: Status = "fail" if reasons & _HARDWARE_THERMAL else "warn"
        return CardVerdict(status, heat or "hot", f"is slowed by heat{f' ({heat})' * bool(heat)}", fix)
    if reasons & _HARDWARE_SLOWDOWN:  # alone, it also shows for a moment while the clocks change
        return CardVerdict("warn", "slowdown", "reports a hardware slowdown", _DCGM)
    return CardVerdict("pass", heat or "no")  # reaching the power cap under load is ordinary


def _pcie(gpu: Gpu, _: list[Gpu]) -> CardVerdict:
    width, generation = gpu.load["pcie_width"], gpu.load["pcie_generation"]
    if not width or not gpu.health["pcie_max_width"]:
        return CardVerdict("not_measured", "no data", "lacks a PCIe report")
    if gpu.health["pcie_bypassed"]:
        return CardVerdict("not_measured", "C2C", "reaches the CPU by NVLink-C2C, not PCIe")
    # An idle card may lower both the generation and the width to save power.
    if "loaded" not in gpu.exercise:
        if width < gpu.health["pcie_max_width"]:
            words = (
                f"runs PCIe at x{width} of x{gpu.health['pcie_max_width']}, which is no fault unless it does under load"
            )
            return CardVerdict("not_measured", f"x{width}", words)
        return CardVerdict("pass", f"x{width}")
    label = f"gen{generation} x{width}" if generation else f"x{width}"
    fix = Fix(
        f"Have GPU {gpu.index} and its riser reseated, unless its slot is wired so.",
        f"sudo lspci -vv -s {gpu.bus} | grep Lnk",
    )
    if width < gpu.health["pcie_max_width"]:
        return CardVerdict("warn", label, f"runs PCIe at x{width} of x{gpu.health['pcie_max_width']} under load", fix)
    if generation and generation < (gpu.health["pcie_max_generation"] or 0):
        return CardVerdict(
            "warn", label, f"runs PCIe generation {generation} of {gpu.health['pcie_max_generation']} under load", fix
        )
    return CardVerdict("pass", label)


def _alike(gpu: Gpu, gpus: list[Gpu]) -> list[Gpu]:
    return [other for other in gpus if other is not gpu and other.name == gpu.name]


def _nvlink(gpu: Gpu, gpus: list[Gpu]) -> CardVerdict:
    active, others = gpu.health["nvlinks_active"], [other.health["nvlinks_active"] for other in _alike(gpu, gpus)]
    if not active and not any(others):
        return CardVerdict("not_measured", "no data", "lacks an active NVLink")
    if active < max(others, default=0):
        # Among a few PCIe cards, one may simply have no bridge.
        status: Status = "fail" if active or sum(map(bool, others)) > 4 else "warn"
        words = f"has {counted(active, 'active NVLink')} where others have {max(others)}"
        return CardVerdict(status, f"{active} of {max(others)}", words, _reset(gpu))
    if count := gpu.health["nvlink_recoveries"]:
        return CardVerdict("warn", "retrained", f"has had to retrain its NVLinks {counted(count, 'time')}", _DCGM)
    if not others:
        return CardVerdict(
            "not_measured", f"{active} up", f"has {counted(active, 'active NVLink')}, and no like card to compare"
        )
    return CardVerdict("pass", f"{active} up")


def _p2p(gpu: Gpu, gpus: list[Gpu]) -> CardVerdict:
    def reached(card: Gpu) -> list[bool]:
        return [status == 0 for other in gpus if (status := card.health["p2p"][other.index]) is not None]

    peers = reached(gpu)
    if not peers:
        return CardVerdict("not_measured", "no data", "lacks a peer to ask about")
    label = f"{sum(peers)} of {len(peers)}"
    # Consumer cards have no peer access, and many boards none across sockets. Only the odd one out is a fault.
    if not any(peers) and any(any(reached(other)) for other in _alike(gpu, gpus)):
        return CardVerdict(
            "warn",
            label,
            "has no peer-to-peer access, unlike the others",
            Fix("See how it is attached.", "nvidia-smi topo -m"),
        )
    return CardVerdict("pass", label)


def _exercised(
    gpu: Gpu,
    gpus: list[Gpu],
    test: str,
    result: Callable[[Exercise], _TestResult | None],
    words: Callable[[float], str],
    share: float,
) -> CardVerdict:
    if error := gpu.exercise.get("error"):
        if "out of memory" in error:
            return CardVerdict("not_measured", "no room", "had no room for the test")
        fix = next((fix for pattern, fix in _SETUP_FIXES.items() if re.search(pattern, error)), _DCGM)
        return CardVerdict("fail", "error", f"failed the test ({error})", REBOOT if gpu.exercise.get("lost") else fix)
    own = result(gpu.exercise)
    if own is None:
        return CardVerdict("not_measured", "not run", gpu.why_untested)
    if own.wrong:
        return CardVerdict("fail", "wrong", f"gave wrong numbers in the {test}", _DCGM)
    others = [each.rate for other in _alike(gpu, gpus) if (each := result(other.exercise))]
    if others and own.rate < share * median(others):
        slow = f"reached {words(own.rate)} where others reach {words(median(others))}"
        return CardVerdict("warn", words(own.rate), slow, _DCGM)
    return CardVerdict("pass", words(own.rate))


def _matmul(gpu: Gpu, gpus: list[Gpu]) -> CardVerdict:
    def result(exercise: Exercise) -> _TestResult | None:
        found = exercise.get("matmul")
        return _TestResult(found["wrong"], found["flops"]) if found else None

    return _exercised(gpu, gpus, "matmul", result, flops_text, _SLOW_MATMUL)


def _copy(gpu: Gpu, gpus: list[Gpu]) -> CardVerdict:
    def slower_way(exercise: Exercise) -> _TestResult | None:
        found = exercise.get("copy")
        return (
            _TestResult(found["wrong"], min(found["to_gpu_bytes_per_s"], found["from_gpu_bytes_per_s"]))
            if found
            else None
        )

    return _exercised(gpu, gpus, "copy", slower_way, rate_text, _SLOW_COPY)


def flops_text(flops: float) -> str:
    return f"{flops / 1e12:,.{0 if flops >= 1e13 else 1}f} TFLOP/s"


class CardCheck(NamedTuple):
    judge: Callable[[Gpu, list[Gpu]], CardVerdict]
    healthy: str  # its summary where all is well
    kept: Callable[[Gpu], Mapping[str, object]]  # the readings that its `measured` has for each card


CHECKS = {
    "gpu.ecc": CardCheck(
        _ecc,
        "No uncorrected ECC error since the driver loaded",
        lambda gpu: {
            key: gpu.health[key]
            for key in ("ecc_enabled", "ecc_corrected", "ecc_uncorrected", "ecc_uncorrected_lifetime")
        },
    ),
    "gpu.remapped_rows": CardCheck(
        _rows,
        "No memory repair is pending or has failed",
        lambda gpu: {key: gpu.health[key] for key in ("rows_remapped", "remap_pending", "remap_failed")},
    ),
    "gpu.throttling": CardCheck(
        _throttling,
        "No slowdown from heat or the power brake",
        lambda gpu: {key: gpu.load[key] for key in ("clock_reasons", "celsius")},
    ),
    "gpu.pcie": CardCheck(
        _pcie,
        "PCIe runs at full width",
        lambda gpu: {
            **{
                key: gpu.health[key]
                for key in ("pcie_max_width", "pcie_max_generation", "pcie_bypassed", "pcie_replays")
            },
            **{key: gpu.load[key] for key in ("pcie_width", "pcie_generation")},
        },
    ),
    "gpu.nvlink": CardCheck(
        _nvlink,
        "Like cards have as many NVLinks up",
        lambda gpu: {
            key: gpu.health[key]
            for key in ("nvlinks", "nvlinks_active", "nvlink_replays", "nvlink_recoveries", "nvlink_crc_errors")
        },
    ),
    "gpu.p2p": CardCheck(_p2p, "Peer-to-peer access is alike", lambda gpu: CardRow(p2p=gpu.health["p2p"])),
    "gpu.matmul": CardCheck(
        _matmul,
        "A half-precision matmul gave the right numbers",
        lambda gpu: CardRow(matmul=gpu.exercise["matmul"]) if "matmul" in gpu.exercise else {},
    ),
    "gpu.copy": CardCheck(
        _copy,
        "A copy to the GPU and back was intact",
        lambda gpu: CardRow(copy=gpu.exercise["copy"]) if "copy" in gpu.exercise else {},
    ),
}
_TESTS = ("gpu.matmul", "gpu.copy")


def _remarks(gpus: list[Gpu], marks: list[CardVerdict], statuses: tuple[Status, ...]) -> str:
    """`GPU 3 is hot; GPU 4, 5 each have ...`, with cards that say the same thing together."""
    groups: dict[str, list[int]] = {}
    for status in statuses:
        for gpu, mark in zip(gpus, marks, strict=True):
            if mark.status == status:
                groups.setdefault(mark.words, []).append(gpu.index)
    phrases = []
    for words, indices in groups.items():
        several = "every GPU" if len(indices) == len(gpus) else f"each of GPUs {listed(indices, 8)}"
        phrases.append(f"{several if len(indices) > 1 else f'GPU {indices[0]}'} {words}")
    return sentence(listed(phrases, 3, "; ")) if phrases else ""


def _rates(name: str, gpus: list[Gpu]) -> str:
    """What a test that passed measured, on the slowest card."""
    least = " or more" * (len(gpus) > 1)
    if name == "gpu.matmul":
        return f", at {flops_text(min(gpu.exercise['matmul']['flops'] for gpu in gpus))}{least}"
    if name == "gpu.copy":
        return f", at {rate_text(min(gpu.exercise['copy']['to_gpu_bytes_per_s'] for gpu in gpus))}{least} to the GPU"
    return ""


def _verdict(name: str, gpus: list[Gpu]) -> Verdict:
    judge, healthy, kept = CHECKS[name]
    marks = [judge(gpu, gpus) for gpu in gpus]
    rows = [
        {**CardRow(index=gpu.index, status=mark.status, label=mark.label), **kept(gpu)}
        for gpu, mark in zip(gpus, marks, strict=True)
    ]
    statuses = [mark.status for mark in marks]
    for status in ("fail", "warn"):
        if status in statuses:
            fixes = [mark.fix for mark in marks if mark.fix]
            unique = [fix for at, fix in enumerate(fixes) if fix not in fixes[:at]]
            return Verdict(status, _remarks(gpus, marks, ("fail", "warn")), {"gpus": rows}, unique)
    gaps = _remarks(gpus, marks, ("not_measured",))
    passed = [gpu for gpu, status in zip(gpus, statuses, strict=True) if status == "pass"]
    if name == "gpu.p2p" and not any(0 in gpu.health["p2p"] for gpu in gpus):
        healthy = "NCCL must copy through the host: there is no peer-to-peer access"
    summary = f"{healthy} on {counted(len(passed), 'GPU')}{_rates(name, passed)}. {gaps}".strip() if passed else gaps
    if not gaps:
        return Verdict("pass", summary, {"gpus": rows})
    # A model may lack a counter. But every card can run the tests, and can tell what its twin tells.
    twins = any(other not in passed for gpu in passed for other in _alike(gpu, gpus))
    return Verdict("not_measured", summary, {"gpus": rows}, optional=not (name in _TESTS or twins))


def verdicts(gpus: list[Gpu]) -> dict[str, Verdict]:
    return {name: _verdict(name, gpus) for name in CHECKS}
