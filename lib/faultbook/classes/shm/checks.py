"""Compare /dev/shm with what the job needs, and time copies through it."""

import errno
import re
import shlex
from typing import Any

from faultbook.children import Place, Progress, Reading, run_worker
from faultbook.classes.shm import estimates
from faultbook.errors import FaultbookError
from faultbook.options import Option, Values
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Status
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import GIB, MIB, counted, rate_text, size_text

DEFAULT_PATH = "/dev/shm"
# Without a GPU to count, one rank would pass Docker's 64 MiB. Four is the smallest common node that cannot start on it.
ASSUMED_RANKS = 4
DEADLINE_S = 90
_LOADER_WORKER = re.compile(r"DataLoader worker(?: process (\d{1,3})\b)?|bus error encountered in worker")

OPTIONS = (
    Option("path", "path", DEFAULT_PATH, "The shared-memory folder.", env="FAULTBOOK_SHM_PATH"),
    Option(
        "ranks",
        "count",
        None,
        f"Ranks on one host. Default: one for each GPU here, or {ASSUMED_RANKS} without any.",
        low=1,
        high=4096,
        fact="local_ranks",
        slider=(1, 2, 3, 4, 6, 8, 16),
    ),
    Option(
        "nccl_version",
        "text",
        "unknown",
        "The NCCL that the job's torch loads, such as 2.21.5.",
        fact="nccl_version",
        slider=("unknown", "2.14.3", "2.18.1", "2.19.3", "2.21.5", "2.26.2", "2.27.5", "2.29.7"),
    ),
    Option(
        "transport",
        "text",
        "unknown",
        "How NCCL connects one host's ranks; NCCL_DEBUG=INFO prints it after 'via'.",
        choices=("unknown", "shm", "p2p", "net"),
        fact="transport",
        slider=("unknown", "shm", "p2p", "net"),
    ),
    Option("workers", "count", 0, "DataLoader workers of each rank.", high=4096, slider=(0, 1, 2, 4, 8, 12, 16, 32)),
    Option("prefetch", "count", 2, "The DataLoader's prefetch_factor.", low=1, high=4096, slider=(1, 2, 4, 8, 16)),
    Option(
        "batch_bytes",
        "size",
        32 * MIB,
        "One rank's collated batch.",
        low=1,
        slider=tuple(MIB << power for power in range(13)),
    ),
)


def values_from_log(diagnosis: Diagnosis) -> Values:
    """The DataLoader workers that the log proves. They are numbered from 0, and one that died may have no number."""
    lines = [event.text for event in diagnosis.events]
    lines += [line.text for finding in diagnosis.findings for line in finding.evidence]
    numbers = [int(match[1] or 0) for line in lines if (match := _LOADER_WORKER.search(line))]
    return {"workers": max(numbers) + 1} if numbers else {}


def read(values: Values, place: Place, progress: Progress | None) -> Reading[Any]:
    estimates.parse_nccl_version(values["nccl_version"])
    path = values["path"]
    reading = run_worker(
        "shm", {"path": path}, deadline_s=DEADLINE_S, place=place, progress=progress, modules=["pynvml"]
    )
    found = reading.readings or {}
    if path != DEFAULT_PATH and found.get("errno") in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
        raise FaultbookError(f"{path} is not a folder on {reading.host}: {found['error']}")
    return reading


def _fixes(measured: dict[str, Any]) -> list[Fix]:
    size, memory = measured["request_bytes"] // GIB, measured.get("memory_bytes", 0)
    ray = estimates.ray_shm_to_request(measured["request_bytes"], memory) // GIB
    volume = (
        f"volumes:\n  - name: shm\n    emptyDir: {{medium: Memory, sizeLimit: {size}Gi}}\n"
        "containers:\n  - name: trainer\n    volumeMounts:\n      - {name: shm, mountPath: /dev/shm}"
    )
    fixes = [
        Fix("Docker or Podman: create the container again, with a size.", f"docker run --shm-size={size}g ..."),
        Fix("Compose: give the service a size.", f"services:\n  trainer:\n    shm_size: {size}gb"),
        Fix("Kubernetes: mount memory in the pod's spec. What it holds counts against the memory limit.", volume),
        Fix(
            f"Ray: its object store also takes 30% of the memory ({size_text(memory)} here) from /dev/shm.",
            f'docker:\n  run_options: ["--shm-size={ray}g"]',
        ),
        Fix(
            "Slurm, Apptainer, enroot and pyxis normally use the host's /dev/shm. Only if `df -h /dev/shm` there"
            f" shows under {size}G, have an administrator resize it.",
            f"mount -o remount,size={size}G /dev/shm",
        ),
    ]
    used = measured["total_bytes"] - measured["free_bytes"]
    if measured["free_bytes"] < min(used, measured["ample_bytes"]):
        text = f"{size_text(used)} is in use. If no job is running, remove what your finished ones left behind."
        fixes.insert(0, Fix(text, f"ls -lhS {shlex.quote(measured['path'])} | head"))
    # These two are offered only where they can be enough.
    if measured["loader_bytes"] and measured["nccl_bytes"] <= measured["free_bytes"]:
        fixes.append(Fix("In the same container: lower `num_workers` or `prefetch_factor`. 0 workers use none."))
    without_buffers = measured["loader_bytes"] + measured["ranks"] * estimates.PROXY_BYTES
    if without_buffers < measured["ample_bytes"] and without_buffers <= measured["free_bytes"]:
        fixes.append(Fix("In the same container, but slower: make NCCL use sockets.", "export NCCL_SHM_DISABLE=1"))
    return fixes


def _assumptions(values: Values, gpus: int) -> list[str]:
    notes = []
    if values["ranks"] is None:
        notes.append("Assumed one rank for each GPU." if gpus else f"Assumed {ASSUMED_RANKS} ranks: no GPU to count.")
    if values["transport"] in ("p2p", "net"):
        return notes
    version = estimates.parse_nccl_version(values["nccl_version"])
    unknown = ["version"] * (version is None) + ["transport"] * (values["transport"] == "unknown")
    if unknown:
        notes.append(f"Assumed the shared-memory transport: NCCL {' and '.join(unknown)} unknown.")
    if version and version >= estimates.CUMEM_FROM:
        notes.append(
            f"NCCL {values['nccl_version']} keeps its buffers elsewhere, except with a driver before CUDA 12.6,"
            " in Docker without `--cap-add SYS_NICE`, or with NCCL_CUMEM_HOST_ENABLE=0."
        )
    return notes


def _capacity(host: str, found: dict[str, Any], values: Values) -> Check:
    job = {name: values[name] for name in ("transport", "workers", "prefetch", "batch_bytes")}
    ranks = values["ranks"] or found.get("gpus") or ASSUMED_RANKS
    need = estimates.shm_need(ranks=ranks, version=estimates.parse_nccl_version(values["nccl_version"]), **job)
    path, total, free = found["path"], found["total_bytes"], found["free_bytes"]
    measured = found | job
    measured |= {
        "ranks": ranks,
        "nccl_version": values["nccl_version"],
        "needed_bytes": need.least,
        "ample_bytes": need.ample,
        "nccl_bytes": need.nccl_bytes,
        "loader_bytes": need.loader_bytes,
        "request_bytes": estimates.shm_to_request(need, total - free if free < need.ample else 0),
    }
    status: Status = "fail" if free < need.least else "warn" if free < need.ample else "pass"
    flaw = "too full" if total >= (need.least if status == "fail" else need.ample) else "too small"
    verdict = {"fail": f"is {flaw}", "warn": f"may be {flaw}", "pass": "is large enough"}[status]
    loaders = f"{job['workers']:,} x {job['prefetch']:,} batches of {size_text(job['batch_bytes'])} in flight each"
    who = f"{counted(ranks, 'rank')} with {loaders if job['workers'] else 'no DataLoader workers'}"
    span = " to ".join(dict.fromkeys(map(size_text, (need.least, need.ample))))
    summary = f"{path} {verdict}: {size_text(free)} of {size_text(total)} free. The need is {span} for {who}."
    summary, fixes = " ".join([summary, *_assumptions(values, found.get("gpus", 0))]), _fixes(measured)
    if "error" in found:
        status, summary = "fail", f"No file can be made in {path}: {found['error']}."
        fixes = [Fix(f"Mount a writable tmpfs at {path}, with mode 1777 and inodes to spare.")]
    return Check(id="shm.capacity", host=host, status=status, summary=summary, measured=measured, fixes=fixes)


def _throughput(host: str, found: dict[str, Any]) -> Check:
    if "points" not in found:
        return Check(id="shm.throughput", host=host, status="not_measured", summary=found["why"])
    last = found["points"][-1]
    shared, private = last["shared_bytes_per_s"], last["private_bytes_per_s"]
    summary = (
        f"Blocks of {size_text(last['bytes'])} are copied at {rate_text(shared)},"
        f" against {rate_text(private)} into private memory."
    )
    return Check(
        id="shm.throughput", host=host, status="pass", summary=summary, measured={"bytes_per_s": shared} | found
    )


def _pinned(host: str, found: dict[str, Any]) -> Check:
    check = Check(id="shm.pinned_copies", host=host, status="not_measured", summary=found["why"], optional=True)
    if "gpus" not in found:
        return check
    check.measured = {"gpus": found["gpus"]}
    if broken := [gpu for gpu in found["gpus"] if "error" in gpu]:
        check.status, check.summary = "warn", f"A copy to GPU {broken[0]['index']} failed: {broken[0]['error']}"
        check.fixes = [Fix("Examine the GPUs.", "faultbook probe gpu")]
        return check
    slowest = min(found["gpus"], key=lambda gpu: gpu["points"][-1]["pinned_bytes_per_s"])
    last = slowest["points"][-1]
    among = f", the slowest of {len(found['gpus'])}," if len(found["gpus"]) > 1 else ""
    check.status, check.measured["bytes_per_s"] = "pass", last["pinned_bytes_per_s"]
    check.summary = (
        f"GPU {slowest['index']}{among} takes {rate_text(last['pinned_bytes_per_s'])} from pinned memory and"
        f" {rate_text(last['pageable_bytes_per_s'])} from pageable memory."
    ) + (f" Left alone: {found['why']}." if found["why"] else "")
    return check


def judge(reading: Reading[Any], values: Values) -> list[Check]:
    host = reading.host
    if reading.readings is None:
        unmeasured = Check(id="shm.capacity", host=host, status="not_measured", summary=reading.problem)
        return [unmeasured, _throughput(host, {"why": reading.problem}), _pinned(host, {"why": reading.problem})]
    found = {"path": values["path"], **reading.readings}
    throughput = found.pop("throughput", {"why": f"no file can be made in {values['path']}"})
    pinned = found.pop("pinned", {"why": reading.problem or "the GPU or its driver hung or crashed the probe"})
    return [_capacity(host, found, values), _throughput(host, throughput), _pinned(host, pinned)]


def reconsider(checks: list[Check], values: Values) -> list[Check]:
    """The same free space, against another job."""
    return [_capacity(c.host, c.measured, values) if c.id == "shm.capacity" and c.measured else c for c in checks]
