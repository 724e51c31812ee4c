"""NVIDIA GPUs: driver, visible devices, ECC, throttling, links, Xids, and a verified matmul and copy on idle ones."""

from typing import Any

from faultbook.children import Place, Progress, Reading, run_worker
from faultbook.classes.gpu import cards as gpu_cards
from faultbook.classes.gpu import driver as gpu_driver
from faultbook.classes.gpu.xids import explained
from faultbook.errors import FaultbookError
from faultbook.options import Option, Values
from faultbook.probes import Verdict, as_checks, sentence, unmeasured
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Status
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import counted, duration_text, listed
from faultbook.workers.devices import permitted

OPTIONS = (
    Option(
        "ranks",
        "count",
        1,
        "Ranks on this machine, each with a GPU.",
        1,
        4096,
        fact="local_ranks",
        slider=(1, 2, 4, 8, 16),
    ),
    Option(
        "kernel_log",
        "path",
        None,
        "Saved output of dmesg or journalctl -k to read Xids from, instead of the machine's own.",
    ),
)
_IDS = ("gpu.driver", "gpu.devices", *gpu_cards.CHECKS, "gpu.xid")
_RECENT_S = 24 * 3600
_PATIENCE_S = 60  # for one GPU, most of it for starting and ending CUDA on a busy host


def _by_instance(found: dict[str, Any]) -> bool:
    return bool(found.get("stopped_at", "").startswith("MIG-"))


def _ours(found: dict[str, Any]) -> list[int]:
    """The indices of this job's GPUs. A MIG instance may be on any card that is split."""
    if _by_instance(found):
        return [gpu["index"] for gpu in found["gpus"] if gpu.get("mig")]
    return list(found.get("visible", ()))


def values_from_log(diagnosis: Diagnosis) -> Values:
    return {}


def read(values: Values, place: Place, progress: Progress | None) -> Reading[Any]:
    """Two workers, so that a GPU that hangs under load cannot take NVML's readings with it."""
    shared: dict[str, Any] = {"place": place, "progress": progress, "modules": ["pynvml"]}
    reading = run_worker("gpu", {"kernel_log": values["kernel_log"]}, deadline_s=60, **shared)
    found = reading.readings or {}
    if values["kernel_log"] and (error := found.get("kernel_log", {}).get("error")):
        raise FaultbookError(f"cannot read {values['kernel_log']}: {error}")
    if _ours(found):
        idle = [(index, found["gpus"][index]["uuid"]) for index in found["idle"]]
        arguments = {"gpus": idle, "patience_s": _PATIENCE_S}
        second = run_worker("gpu_exercise", arguments, deadline_s=120 + (_PATIENCE_S + 5) * len(idle), **shared)
        found["torch_problem"] = second.problem
        reading.versions |= second.versions
        for message in second.messages:
            if "build" in message:
                found["build"] = message["build"]
            if "exercise" in message:
                found["gpus"][message["index"]]["exercise"] = message["exercise"]
    return reading


def _devices(seen: dict[str, Any], ranks: int) -> Verdict:
    """`seen` is also what the check keeps, so that it can be judged again for other ranks."""
    measured, count, setting = {**seen, "ranks": ranks}, seen["visible_count"], seen["setting"]
    if seen["lost"]:
        summary = listed((f"GPU {index} does not answer the driver" for index in seen["lost"]), 3, "; ")
        summary += ". Such a card has often fallen off the bus."
        return Verdict("fail", summary, measured, [gpu_cards.REBOOT])
    if seen["mig"]:
        return Verdict("not_measured", "MIG splits these GPUs, and instances are not counted.", measured, optional=True)
    summary = f"CUDA would see {count} of {counted(seen['count'], 'GPU')}, for {counted(ranks, 'rank')}"
    fixes = []
    if setting is not None and (seen["stopped_at"] or count < min(ranks, seen["count"])):
        summary += f": `CUDA_VISIBLE_DEVICES={setting}`"
        summary += f" is not valid at `{seen['stopped_at']}`" * bool(seen["stopped_at"])
        valid = ",".join(map(str, range(seen["count"])))
        fixes.append(
            Fix(
                "Ask the scheduler for more GPUs or, if they are all yours, list each once.",
                f"export CUDA_VISIBLE_DEVICES={valid}",
            )
        )
    if 0 < count < ranks:
        fixes.append(
            Fix("Start one rank for each GPU: NCCL refuses two on one.", f"torchrun --nproc-per-node {count} ...")
        )
    return Verdict("fail" if count < ranks else "warn" if fixes else "pass", f"{summary}.", measured, fixes)


def _xid_status(xid: dict[str, Any], ours: bool) -> Status:
    """One step milder on another job's GPU or after a day, since the log does not show a reset."""
    remote = not ours or (xid["age_s"] or 0) > _RECENT_S
    steps: tuple[Status, ...] = ("pass", "warn", "fail")
    return steps[(2 if xid["unfit"] else 1) - remote]


def _xids(log: dict[str, Any], gpus: list[dict[str, Any]], visible: list[int], saved: bool) -> Verdict:
    if "error" in log:
        fix = Fix(
            "Save the kernel log on the host and pass it in.",
            "sudo dmesg > dmesg.txt\nfaultbook probe gpu --kernel-log dmesg.txt",
        )
        return Verdict("not_measured", f"The kernel log cannot be read: {log['error']}.", {}, [fix], optional=True)
    # A saved log may be another machine's, with the same bus ids. A lost GPU tells no bus id, so any may be its own.
    indices = {} if saved else {gpu.get("bus"): gpu["index"] for gpu in permitted(gpus)}
    rows = [{**xid, "index": indices.get(xid["bus"])} for xid in explained(log["xids"])]
    for row in rows:
        row["status"] = _xid_status(
            row, row["index"] in visible or not indices or (None in indices and row["index"] is None)
        )
    measured = {"source": log["source"], "xids": rows}
    for status in ("fail", "warn"):
        if worst := [row for row in rows if row["status"] == status]:
            words = (f"Xid {r['xid']} on {_where(r)}{_when(r)}: {r['meaning']}" for r in worst)
            fixes = [Fix(f"Xid {r['xid']} on {_where(r)}: {r['action']}.") for r in worst[:4]]
            return Verdict(status, f"{listed(words, 2, '; ')}.", measured, fixes)
    mild = ", but for programs' own faults that are old or on other GPUs" * bool(rows)
    return Verdict("pass", f"No Xid in {log['source']}{mild}.", measured)


def _where(xid: dict[str, Any]) -> str:
    return f"the GPU at {xid['bus']}" if xid["index"] is None else f"GPU {xid['index']}"


def _when(xid: dict[str, Any]) -> str:
    return "" if xid["age_s"] is None else f", {duration_text(xid['age_s'])} ago"


def _with_gpus(found: dict[str, Any], ranks: int) -> dict[str, Verdict]:
    gpus, by_instance = permitted(found["gpus"]), _by_instance(found)
    ours = [gpu for gpu in gpus if gpu["index"] in _ours(found)]
    answering = [gpu for gpu in ours if "error" not in gpu]
    seen = {
        "count": len(gpus),
        "visible_count": len(ours),
        "names": sorted({gpu["name"] for gpu in answering if gpu["name"]}),
        "setting": found["setting"],
        "stopped_at": found["stopped_at"],
        "lost": [gpu["index"] for gpu in ours if "error" in gpu],
        "mig": by_instance or any(gpu["mig"] for gpu in answering),
    }
    verdicts = {"gpu.devices": _devices(seen, ranks)}
    if answering:
        verdicts |= {
            "gpu.driver": gpu_driver.versions(found, answering),
            **gpu_cards.verdicts(answering, gpu_driver.why_untested(found)),
        }
    return verdicts


def judge(reading: Reading[Any], values: Values) -> list[Check]:
    if reading.readings is None:
        return as_checks(reading.host, unmeasured(_IDS, reading.problem))
    found = reading.readings
    if not permitted(found["gpus"]):
        verdicts = unmeasured(_IDS, found["no_gpu"])
    elif found["setting"] in ("", "-1", "NoDevFiles"):  # the last is Slurm's, for a job without GPUs
        verdicts = unmeasured(_IDS, "`CUDA_VISIBLE_DEVICES` hides every GPU")
    else:
        verdicts = unmeasured(_IDS, "no visible GPU answers") | _with_gpus(found, values["ranks"])
    if found["driver_broken"]:
        verdicts["gpu.driver"] = Verdict("fail", sentence(found["no_gpu"]), {}, gpu_driver.revivals(found["no_gpu"]))
    if "kernel_log" in found:
        verdicts["gpu.xid"] = _xids(found["kernel_log"], found["gpus"], _ours(found), bool(values["kernel_log"]))
    return as_checks(reading.host, verdicts)


def reconsider(checks: list[Check], values: Values) -> list[Check]:
    return [
        as_checks(check.host, {check.id: _devices(check.measured, values["ranks"])})[0]
        if check.id == "gpu.devices" and check.measured
        else check
        for check in checks
    ]
