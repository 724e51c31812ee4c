"""The driver against what torch and NCCL were built for."""

import re
from typing import Any

from faultbook.probes import Verdict, release
from faultbook.records.base import Fix
from faultbook.units import listed

_RELOAD = Fix(
    "Reboot the node: after a driver upgrade, the kernel module and the libraries differ until then.",
    "cat /proc/driver/nvidia/version; nvidia-smi",
)
_NEW_CONTAINER = Fix("If `nvidia-smi` works on the host, restart the container: a reload of systemd can take its GPUs.")
_JOBS_PYTHON = Fix("Point the probe at the job's interpreter.", "export FAULTBOOK_PYTHON=/path/to/bin/python")
_ONE_NCCL = Fix(
    "Keep only the NCCL that torch came with: look at `LD_PRELOAD`, `LD_LIBRARY_PATH` and the wheels.",
    "pip list | grep -i nccl",
)


def revivals(reason: str) -> list[Fix]:
    """For NVML that does not start."""
    return [_NEW_CONTAINER, _RELOAD] if "Unknown Error" in reason else [_RELOAD]


def why_untested(found: dict[str, Any]) -> str:
    """Why torch ran on no GPU, or stopped before the last."""
    if "build" in found and not found["build"]["torch_cuda"]:
        return f"torch {found['build']['torch']} was built without CUDA"
    return str(found.get("torch_problem") or "torch was not started")


def _has_kernels(architectures: list[str], capability: list[int]) -> bool:
    """Machine code (sm_80) runs on later cards of its own generation, and PTX (compute_80) on every later card."""
    card = capability[0] * 10 + capability[1]
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    return not built or any(int(n) <= card and (kind == "compute" or int(n) // 10 == card // 10) for kind, n in built)


def _nccl_doubt(build: dict[str, Any], driver_cuda: tuple[int, ...] | None) -> str:
    built, loaded = release(build["nccl_built"]), release(build["nccl_loaded"])
    if built and loaded and loaded < built:
        return f"torch was built for NCCL {build['nccl_built']}, but the older {build['nccl_loaded']} is loaded"
    for wheel in build["nccl_wheels"]:
        if driver_cuda and int(wheel[-2:]) > max(driver_cuda, release(build["torch_cuda"]) or ())[0]:
            return f"`{wheel}` is installed, and needs a newer CUDA than the driver's"
    return ""


def versions(found: dict[str, Any], gpus: list[dict[str, Any]]) -> Verdict:
    build = found.get("build", {})
    nccl = build.get("nccl_loaded") or build.get("nccl_built")
    measured = {"driver": found["driver"], "driver_cuda": found["driver_cuda"], "nccl": nccl, **build}
    driver = f"Driver {found['driver']} supports CUDA {found['driver_cuda']}"
    if not build.get("torch_cuda"):
        problem = why_untested(found)
        if problem.startswith(("ImportError", "OSError")):
            return Verdict("fail", f"torch does not load: {problem}", measured, [_ONE_NCCL])
        return Verdict("not_measured", f"{driver}, but {problem}.", measured, [_JOBS_PYTHON])
    torch = f"torch {build['torch']} has CUDA {build['torch_cuda']}"
    offered, wanted = release(found["driver_cuda"]), release(build["torch_cuda"])
    # A test that ran outranks the numbers: NVIDIA's forward-compatibility package lets an old driver run a new CUDA.
    ran = {gpu["name"] for gpu in gpus if "matmul" in gpu.get("exercise", {})}
    if offered and wanted and offered[0] < wanted[0] and not ran:
        fix = Fix(f"Install a torch built for CUDA {offered[0]}, or a driver that supports CUDA {wanted[0]}.")
        return Verdict("fail", f"{driver}, but {torch}.", measured, [fix])
    unbuilt = {
        f"{gpu['name']} (sm_{gpu['capability'][0]}{gpu['capability'][1]})"
        for gpu in gpus
        if gpu["capability"] and gpu["name"] not in ran and not _has_kernels(build["architectures"], gpu["capability"])
    }
    if unbuilt:
        built = listed(build["architectures"], 9)
        summary = f"torch {build['torch']} has no kernels for {listed(sorted(unbuilt))}, only for {built}."
        return Verdict("fail", summary, measured, [Fix("Install a torch that was built for this card.")])
    if doubt := _nccl_doubt(build, offered):
        return Verdict("warn", f"{doubt}.", measured, [_ONE_NCCL])
    if not offered:
        return Verdict("not_measured", "The driver does not say which CUDA it supports.", measured)
    newer = " A CUDA newer than the driver runs, but PTX compiled at run time may not." * bool(
        wanted and offered < wanted
    )
    return Verdict("pass", f"{driver}; {torch} and {f'NCCL {nccl}' if nccl else 'no NCCL'}.{newer}", measured)
