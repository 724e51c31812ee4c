"""Host memory, the cgroup's limit, and who holds each GPU's memory. It only reads."""

from __future__ import annotations

import os
from typing import TypedDict

from . import cgroups, devices


class HostMemory(TypedDict):
    total_bytes: int
    available_bytes: int
    shared_bytes: int
    swap_bytes: int


class MemoryReadings(TypedDict):
    host: HostMemory
    host_oom_kills: int | None
    cgroup: cgroups.CgroupUsage | None
    gpus: list[devices.Card]  # the visible ones
    no_gpu: str  # why there are none


def _gpus() -> tuple[list[devices.Card], str]:
    try:
        with devices.nvml() as library:
            cards = devices.cards(library)
    except devices.NoNvml as error:
        return [], str(error)
    indices, _ = devices.visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return [cards[index] for index in indices], "no GPU is visible"


def read() -> MemoryReadings:
    kib = cgroups.counters("/proc/meminfo")
    if not kib.get("MemTotal") or "MemFree" not in kib:
        raise OSError("/proc/meminfo cannot be read")
    gpus, no_gpu = _gpus()
    return {
        "host": {
            "total_bytes": kib["MemTotal"] << 10,
            "available_bytes": kib.get("MemAvailable", kib["MemFree"]) << 10,
            "shared_bytes": kib.get("Shmem", 0) << 10,
            "swap_bytes": kib.get("SwapTotal", 0) << 10,
        },
        "host_oom_kills": cgroups.counters("/proc/vmstat").get("oom_kill"),
        "cgroup": cgroups.sample(cgroups.locate()),
        "gpus": gpus,
        "no_gpu": no_gpu,
    }
