"""Compare /dev/shm with what the job needs, and time copies through it."""

import re
import shlex
from collections.abc import Sequence
from typing import TypedDict

from msgspec import Struct, to_builtins

from faultbook.children import Place, Progress, Reading, run_worker
from faultbook.classes.shm import estimates
from faultbook.errors import FaultbookError
from faultbook.options import Option, Values
from faultbook.probes import NO_SUCH_FOLDER, Verdict, as_checks, judged_again, not_applicable, release
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Status
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import GIB, MIB, counted, rate_text, size_text
from faultbook.workers.shm import PinnedCopies, PinnedRate, ShmRate, ShmReadings

DEFAULT_PATH = "/dev/shm"
# Used where there is no GPU to count, because 4 ranks need more than Docker's default 64 MiB and 1 does not.
ASSUMED_RANKS = 4
ASSUMED_BATCH_BYTES = 32 * MIB
DEADLINE_S = 90
_LOADER_WORKER = re.compile(
    r"DataLoader worker(?: process (\d{1,3})\b)?|bus error encountered in worker|file </torch_\d"
)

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
    Option("nodes", "count", None, "Nodes of the job. Default: several.", low=1, fact="nodes", slider=(1, 2, 4, 8)),
    Option(
        "nccl_version",
        "text",
        "unknown",
        "The NCCL that the job loads, such as 2.21.5. If unknown, that of the torch installed here.",
        fact="nccl_version",
        slider=("unknown", "2.14.3", "2.18.1", "2.19.3", "2.21.5", "2.26.2", "2.27.5", "2.29.7", "2.32.3"),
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
        ASSUMED_BATCH_BYTES,
        "The bytes of one rank's collated batch.",
        low=1,
        slider=tuple(MIB << power for power in range(13)),
    ),
)


class ShmMachine(Struct, omit_defaults=True):
    """The part of `shm.capacity`'s `measured` that does not depend on the job."""

    path: str
    total_bytes: int
    free_bytes: int
    memory_bytes: int = 0
    room_bytes: int | None = None
    gpus: int | None = None
    installed_nccl: str | None = None
    errno: int | None = None
    error: str = ""


class ShmJob(TypedDict):
    """The part of it that is computed for the job."""

    ranks: int
    needed_bytes: int
    ample_bytes: int
    nccl_bytes: int
    loader_bytes: int
    request_bytes: int


class ShmThroughput(TypedDict):
    bytes_per_s: float
    points: list[ShmRate]


class PinnedGpu(TypedDict, total=False):
    index: int
    name: str | None
    points: list[PinnedRate]
    error: str  # in place of `points`


class PinnedThroughput(TypedDict):
    gpus: list[PinnedGpu]
    bytes_per_s: float  # of the slowest


def values_from_log(diagnosis: Diagnosis) -> Values:
    """The DataLoader workers that the log proves, and the NCCL of its torch where it names no other."""
    values: Values = {}
    lines = [event.text for event in diagnosis.events]
    lines += [line.text for finding in diagnosis.findings for line in finding.evidence]
    if numbers := [int(match[1] or 0) for line in lines if (match := _LOADER_WORKER.search(line))]:
        values["workers"] = max(numbers) + 1  # they are numbered from 0
    torch = diagnosis.facts.get("torch_version", "")
    nccl = estimates.NCCL_OF_TORCH.get(release(torch) or (0, 0))
    if nccl and "cpu" not in torch and "nccl_version" not in diagnosis.facts:
        values["nccl_version"] = nccl
    return values


def missed(diagnosis: Diagnosis, checks: Sequence[Check]) -> str:
    return ""


def read(values: Values, place: Place, progress: Progress | None) -> Reading[ShmReadings]:
    estimates.parse_nccl_version(values["nccl_version"])
    path = values["path"]
    reading: Reading[ShmReadings] = run_worker(
        "shm", {"path": path}, deadline_s=DEADLINE_S, place=place, progress=progress, modules=["pynvml"]
    )
    found = reading.readings
    if found and path != DEFAULT_PATH and found["errno"] in NO_SUCH_FOLDER:
        raise FaultbookError(f"{path} is not a folder on {reading.host}: {found['error']}")
    return reading


def _resizing_fixes(request_bytes: int, memory_bytes: int) -> list[Fix]:
    """Each has the id of the catalogue's fix that it computes."""
    size, ray = request_bytes // GIB, estimates.ray_shm_to_request(request_bytes, memory_bytes) // GIB
    volume = (
        f"volumes:\n  - name: shm\n    emptyDir: {{medium: Memory, sizeLimit: {size}Gi}}\n"
        "containers:\n  - name: trainer\n    volumeMounts:\n      - {name: shm, mountPath: /dev/shm}"
    )
    return [
        Fix(
            "Docker or Podman: create the container again, with a size.",
            f"docker run --shm-size={size}g ...",
            id="shm-docker",
        ),
        Fix("Compose: give the service a size.", f"services:\n  trainer:\n    shm_size: {size}gb", id="shm-compose"),
        Fix(
            "Kubernetes: mount memory in the pod's spec. What it holds counts against the memory limit.",
            volume,
            id="shm-kubernetes",
        ),
        Fix(
            f"Ray: its object store also takes 30% of the memory ({size_text(memory_bytes)} here) from /dev/shm.",
            f'docker:\n  run_options: ["--shm-size={ray}g"]',
            id="shm-ray",
        ),
        Fix(
            "Slurm, Apptainer, enroot and pyxis normally use the host's /dev/shm. Only if `df -h /dev/shm` there"
            f" shows under {size}G, have an administrator resize it.",
            f"mount -o remount,size={size}G /dev/shm",
            id="shm-host",
        ),
    ]


def _fixes(machine: ShmMachine, need: estimates.ShmNeed, pools_bytes: int, request_bytes: int) -> list[Fix]:
    fixes = _resizing_fixes(request_bytes, machine.memory_bytes)
    free, used = machine.free_bytes, machine.total_bytes - machine.free_bytes
    if free < min(used, need.ample):
        text = f"{size_text(used)} is in use. If no job is running, remove what your finished ones left behind."
        fixes.insert(0, Fix(text, f"ls -lhS {shlex.quote(machine.path)} | head"))
    # These two are offered only where they can be enough.
    if need.loader_bytes and need.nccl_bytes <= free:
        fixes.append(Fix("In the same container: lower `num_workers` or `prefetch_factor`. 0 workers use none."))
    over_sockets = need.loader_bytes + pools_bytes
    if over_sockets < need.ample and over_sockets <= free:
        fixes.append(Fix("In the same container, but slower: make NCCL use sockets.", "export NCCL_SHM_DISABLE=1"))
    return fixes


def _assumptions(machine: ShmMachine, values: Values, nccl: str, ranks: int) -> list[str]:
    notes = []
    version, transport = estimates.parse_nccl_version(nccl), values["transport"]
    if values["ranks"] is None:
        notes.append("Assumed one rank for each GPU." if machine.gpus else f"Assumed {ranks} ranks: no GPU to count.")
    if values["workers"] and values["batch_bytes"] == ASSUMED_BATCH_BYTES:
        notes.append("The batch's size is the default: give yours as `batch_bytes`.")
    elif values["workers"] and values["batch_bytes"] < 4096:
        notes.append("`batch_bytes` is a size such as 64M, and not a number of samples.")
    pool = f"{size_text(estimates.pool_bytes(version))} for each rank's proxy pool"
    if version is None:
        notes.append(f"Assumed {pool}, which NCCL 2.32 doubles: NCCL version unknown.")
    else:
        whose = "" if nccl == values["nccl_version"] else " (that of the torch installed here)"
        late = version >= estimates.LATE_POOL_FROM and transport != "net"
        when = " once it uses the network, as on several nodes, or with NCCL_CUMEM_ENABLE=0" if late else ""
        notes.append(f"NCCL {nccl}{whose} takes {pool}{when}.")
    if ranks > 1 and transport == "unknown":
        notes.append("Assumed the shared-memory transport.")
    if ranks > 1 and transport in ("unknown", "shm") and version and version >= estimates.CUMEM_FROM:
        notes.append(
            "It keeps its buffers elsewhere, except with a driver before CUDA 12.6,"
            " in Docker without `--cap-add SYS_NICE`, or with NCCL_CUMEM_HOST_ENABLE=0."
        )
    return notes


def _capacity(machine: ShmMachine, values: Values) -> Verdict:
    job = {name: values[name] for name in ("transport", "workers", "prefetch", "batch_bytes")}
    job |= {"ranks": values["ranks"] or machine.gpus or ASSUMED_RANKS, "nodes": values.get("nodes")}
    nccl = values["nccl_version"]
    if estimates.parse_nccl_version(nccl) is None and release(machine.installed_nccl):
        nccl = machine.installed_nccl
    version = estimates.parse_nccl_version(nccl)
    need = estimates.shm_need(version=version, **job)
    path, total, free = machine.path, machine.total_bytes, machine.free_bytes
    request = estimates.shm_to_request(need, total - free if free < need.ample else 0)
    computed: ShmJob = {
        "ranks": job["ranks"],
        "needed_bytes": need.least,
        "ample_bytes": need.ample,
        "nccl_bytes": need.nccl_bytes,
        "loader_bytes": need.loader_bytes,
        "request_bytes": request,
    }
    measured = {**to_builtins(machine), **job, "nccl_version": nccl, **computed}
    if machine.error:
        fix = Fix(f"Mount a writable tmpfs at {path}, with mode 1777 and inodes to spare.")
        return Verdict("fail", f"No file can be made in {path}: {machine.error}.", measured, [fix])
    status: Status = "fail" if free < need.least else "warn" if free < need.ample else "pass"
    flaw = "too full" if total >= (need.least if status == "fail" else need.ample) else "too small"
    verdict = {"fail": f"is {flaw}", "warn": f"may be {flaw}", "pass": "is large enough"}[status]
    loaders = f"{job['workers']:,} x {job['prefetch']:,} batches of {size_text(job['batch_bytes'])} in flight each"
    who = f"{counted(job['ranks'], 'rank')} with {loaders if job['workers'] else 'no DataLoader workers'}"
    span = " to ".join(dict.fromkeys(map(size_text, (need.least, need.ample))))
    sentences = [f"{path} {verdict}: {size_text(free)} of {size_text(total)} free. The need is {span} for {who}."]
    fixes = _fixes(machine, need, job["ranks"] * estimates.pool_bytes(version), request)
    if status != "pass" and 0 < machine.memory_bytes < need.least:
        sentences.append(f"That is more than all of this machine's memory, {size_text(machine.memory_bytes)}.")
        fixes = [Fix("Lower `num_workers`, `prefetch_factor` or the batch's size. A larger /dev/shm cannot help.")]
    if status == "pass" and machine.room_bytes is not None and machine.room_bytes < need.least:
        status = "warn"
        sentences.append(f"But its files count against the memory limit, which leaves {size_text(machine.room_bytes)}.")
        fixes = [Fix("Raise the job's memory limit, or keep fewer batches in flight.", "faultbook probe memory")]
    return Verdict(status, " ".join(sentences + _assumptions(machine, values, nccl, job["ranks"])), measured, fixes)


def _throughput(points: list[ShmRate], why_none: str) -> Verdict:
    if not points:
        return Verdict("not_measured", why_none)
    last = points[-1]
    summary = (
        f"Blocks of {size_text(last['bytes'])} are copied at {rate_text(last['shared_bytes_per_s'])},"
        f" against {rate_text(last['private_bytes_per_s'])} into private memory."
    )
    rows = [
        ShmRate(
            bytes=p["bytes"], shared_bytes_per_s=p["shared_bytes_per_s"], private_bytes_per_s=p["private_bytes_per_s"]
        )
        for p in points
    ]
    return Verdict("pass", summary, ShmThroughput(bytes_per_s=last["shared_bytes_per_s"], points=rows))


def _pinned_row(gpu: PinnedCopies) -> PinnedGpu:
    row = PinnedGpu(index=gpu["index"], name=gpu["name"])
    return {**row, "error": gpu["error"]} if gpu["error"] else {**row, "points": gpu["points"]}


def _pinned(gpus: list[PinnedCopies], why_left: str) -> Verdict:
    if not gpus:
        return not_applicable(why_left)
    rows = [_pinned_row(gpu) for gpu in gpus]
    if broken := [gpu for gpu in gpus if gpu["error"]]:
        summary = f"A copy to GPU {broken[0]['index']} failed: {broken[0]['error']}"
        return Verdict("warn", summary, {"gpus": rows}, [Fix("Examine the GPUs.", "faultbook probe gpu")], True)
    slowest = min(gpus, key=lambda gpu: gpu["points"][-1]["pinned_bytes_per_s"])
    last = slowest["points"][-1]
    among = f", the slowest of {len(gpus)}," if len(gpus) > 1 else ""
    summary = (
        f"GPU {slowest['index']}{among} takes {rate_text(last['pinned_bytes_per_s'])} from pinned memory and"
        f" {rate_text(last['pageable_bytes_per_s'])} from pageable memory."
    ) + (f" Left alone: {why_left}." if why_left else "")
    return Verdict("pass", summary, PinnedThroughput(gpus=rows, bytes_per_s=last["pinned_bytes_per_s"]), optional=True)


def judge(reading: Reading[ShmReadings], values: Values) -> list[Check]:
    found = reading.readings
    if found is None:
        capacity = throughput = Verdict("not_measured", reading.problem)
        pinned = not_applicable(reading.problem)
    else:
        space = found["space"]
        machine = ShmMachine(
            path=values["path"],
            total_bytes=space["total_bytes"],
            free_bytes=space["free_bytes"],
            memory_bytes=space["memory_bytes"],
            room_bytes=space["room_bytes"],
            gpus=found["gpus"],
            installed_nccl=found["nccl_version"],
            errno=found["errno"],
            error=found["error"],
        )
        capacity = _capacity(machine, values)
        throughput = _throughput(found["throughput"], found["why_no_throughput"])
        pinned = _pinned(found["pinned"], reading.problem or found["why_not_pinned"])
    return as_checks(
        reading.host, {"shm.capacity": capacity, "shm.throughput": throughput, "shm.pinned_copies": pinned}
    )


def reconsider(checks: list[Check], values: Values) -> list[Check]:
    """The same free space, against another job."""
    return judged_again(checks, "shm.capacity", ShmMachine, lambda machine: _capacity(machine, values))
