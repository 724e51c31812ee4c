"""Each GPU's state and counters through NVML, and the kernel log's Xids. It only reads."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from . import devices, xids
from .cgroups import text_of

_CORRECTED, _UNCORRECTED, _VOLATILE, _AGGREGATE = 0, 1, 0, 1
_NVLINK_COUNTERS = {"replays": 0, "recoveries": 1, "crc_errors": 2}
_P2P_READ = 0  # the bindings' own constant is a tuple, by accident


def under_load(library: devices.Nvml, handle: Any) -> dict[str, Any]:
    """The readings that change with load: an idle card slows its clocks and its PCIe link."""
    reasons = library.get("CurrentClocksEventReasons", handle)
    return {
        "clock_reasons": library.get("CurrentClocksThrottleReasons", handle) if reasons is None else reasons,
        "celsius": library.get("Temperature", handle, 0),
        "pcie_width": library.get("CurrPcieLinkWidth", handle),
        "pcie_generation": library.get("CurrPcieLinkGeneration", handle),
    }


def _nvlinks(library: devices.Nvml, handle: Any) -> dict[str, Any]:
    states = [library.get("NvLinkState", handle, link) for link in range(library.bindings.NVML_NVLINK_MAX_LINKS)]
    links = [link for link, state in enumerate(states) if state is not None]
    found: dict[str, Any] = {"nvlinks": len(links), "nvlinks_active": sum(map(bool, states))}
    for name, counter in _NVLINK_COUNTERS.items():
        counts = [library.get("NvLinkErrorCounter", handle, link, counter) for link in links]
        found[f"nvlink_{name}"] = sum(filter(None, counts)) if any(n is not None for n in counts) else None
    return found


def _health(library: devices.Nvml, handle: Any) -> dict[str, Any]:
    rows, c2c = library.get("RemappedRows", handle), library.get("C2cModeInfoV", handle)
    return {
        "capability": library.get("CudaComputeCapability", handle),
        "ecc_enabled": (library.get("EccMode", handle) or [None])[0],
        "ecc_corrected": library.get("TotalEccErrors", handle, _CORRECTED, _VOLATILE),
        "ecc_uncorrected": library.get("TotalEccErrors", handle, _UNCORRECTED, _VOLATILE),
        "ecc_uncorrected_lifetime": library.get("TotalEccErrors", handle, _UNCORRECTED, _AGGREGATE),
        "rows_remapped": rows and rows[0] + rows[1],
        "remap_pending": rows[2] if rows else library.get("RetiredPagesPendingStatus", handle),  # before Ampere
        "remap_failed": rows and rows[3],
        "pcie_max_width": library.get("MaxPcieLinkWidth", handle),
        "pcie_max_generation": library.get("MaxPcieLinkGeneration", handle),
        "pcie_bypassed": bool(c2c and c2c.isC2cEnabled),
        "pcie_replays": library.get("PcieReplayCounter", handle),
        **under_load(library, handle),
        **_nvlinks(library, handle),
    }


def _survey(library: devices.Nvml) -> dict[str, Any]:
    cards, setting = devices.cards(library), os.environ.get("CUDA_VISIBLE_DEVICES")
    handles = {card["index"]: library.get("HandleByIndex", card["index"]) for card in cards if not card["error"]}
    for index, handle in handles.items():
        cards[index].update(_health(library, handle))
        cards[index]["p2p"] = [
            library.get("P2PStatus", handle, handles[other], _P2P_READ) if other in handles and other != index else None
            for other in range(len(cards))
        ]
    cuda = library.ask("SystemGetCudaDriverVersion")
    indices, stopped_at = devices.visible(cards, setting)
    return {
        "gpus": cards,
        "driver": library.ask("SystemGetDriverVersion"),
        "driver_cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
        "setting": setting,
        "visible": indices,
        "stopped_at": stopped_at,
        "idle": [card["index"] for card in cards if card["index"] in indices and not devices.why_not_idle(card)],
    }


def _on_the_bus() -> bool:
    return any(
        text_of(device / "vendor") == "0x10de" and text_of(device / "class").startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def read(kernel_log: str | None) -> dict[str, Any]:
    found: dict[str, Any] = {"gpus": [], "no_gpu": devices.NO_GPU, "driver_broken": False}
    try:
        with devices.nvml() as library:
            found.update(_survey(library))
    except devices.NoNvml as error:
        # The library without a card is only an image that was built for GPUs.
        found.update(no_gpu=str(error), driver_broken=error.broken and _on_the_bus())
    if kernel_log or devices.permitted(found["gpus"]) or found["driver_broken"]:
        found["kernel_log"] = xids.kernel_log(kernel_log)
    return found
