"""Each GPU's state and counters through NVML, and the driver's lines in the kernel log. It only reads."""

from __future__ import annotations

import base64
import os
import re
import time
from pathlib import Path
from typing import Any, Iterator, TypedDict

from . import devices, emit
from .cgroups import text_of

_CORRECTED, _UNCORRECTED, _VOLATILE, _AGGREGATE = 0, 1, 0, 1
_REPLAYS, _RECOVERIES, _CRC_ERRORS = 0, 1, 2
_P2P_READ = 0  # the bindings' own constant is a tuple, by accident
_P2P_UNKNOWN = 6
_RECORD = re.compile(r"\d+,(\d+),(\d+),[^;]*;(.*)")  # /dev/kmsg: priority, sequence, microseconds since boot


class Load(TypedDict):
    """The readings that change with load: an idle card slows its clocks and its PCIe link."""

    clock_reasons: int | None
    celsius: int | None
    pcie_width: int | None
    pcie_generation: int | None


class Health(TypedDict):
    """None stands for what the card did not tell."""

    index: int
    capability: tuple[int, int] | None
    ecc_enabled: int | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    ecc_uncorrected_lifetime: int | None
    rows_remapped: int | None
    remap_pending: int | None
    remap_failed: int | None
    pcie_max_width: int | None
    pcie_max_generation: int | None
    pcie_bypassed: bool
    pcie_replays: int | None
    nvlinks: int
    nvlinks_active: int
    nvlink_replays: int | None
    nvlink_recoveries: int | None
    nvlink_crc_errors: int | None
    p2p: list[int | None]  # NVML's status towards each card, by index: 0 is yes
    load: Load


class RingBuffer(TypedDict):
    error: str
    lines: list[tuple[str, float]]  # NVIDIA's, each with its age in seconds
    reach_s: float | None  # the age of the oldest record, if older ones were overwritten or cleared


class GpuReadings(TypedDict):
    cards: list[devices.Card]
    health: list[Health]  # of the cards that answer
    driver: str | None
    driver_cuda: str | None
    setting: str | None  # CUDA_VISIBLE_DEVICES
    no_gpu: str  # why there are no cards
    nvml_broken: bool
    on_the_bus: bool  # the machine has an NVIDIA card
    ring_buffer: RingBuffer | None


def under_load(library: devices.Nvml, handle: Any) -> Load:
    reasons = library.get("CurrentClocksEventReasons", handle)
    return {
        "clock_reasons": library.get("CurrentClocksThrottleReasons", handle) if reasons is None else reasons,
        "celsius": library.get("Temperature", handle, 0),
        "pcie_width": library.get("CurrPcieLinkWidth", handle),
        "pcie_generation": library.get("CurrPcieLinkGeneration", handle),
    }


def _health(library: devices.Nvml, index: int, handle: Any) -> Health:
    rows, c2c = library.get("RemappedRows", handle), library.get("C2cModeInfoV", handle)
    states = [library.get("NvLinkState", handle, link) for link in range(library.bindings.NVML_NVLINK_MAX_LINKS)]
    links = [link for link, state in enumerate(states) if state is not None]

    def link_errors(counter: int) -> int | None:
        counts = [library.get("NvLinkErrorCounter", handle, link, counter) for link in links]
        return sum(filter(None, counts)) if any(count is not None for count in counts) else None

    return {
        "index": index,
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
        "nvlinks": len(links),
        "nvlinks_active": sum(map(bool, states)),
        "nvlink_replays": link_errors(_REPLAYS),
        "nvlink_recoveries": link_errors(_RECOVERIES),
        "nvlink_crc_errors": link_errors(_CRC_ERRORS),
        "p2p": [],
        "load": under_load(library, handle),
    }


def _survey(library: devices.Nvml, cards: list[devices.Card]) -> list[Health]:
    """A card that is lost on the way gets its `error`, and what it said before does not count."""
    found, handles = [], {}
    for card in (card for card in cards if not card["error"]):
        handle = library.handle(card["index"])
        if handle is None:
            card["error"] = library.error
            continue
        health = _health(library, card["index"], handle)
        card["error"] = library.lost
        if not library.lost:
            found.append(health)
            handles[card["index"]] = handle
    for health in found:
        for other in range(len(cards)):
            asked = other in handles and other != health["index"]
            status = library.get("P2PStatus", handles[health["index"]], handles[other], _P2P_READ) if asked else None
            health["p2p"].append(None if status == _P2P_UNKNOWN else status)
    for index in handles:  # an error about a pair does not say which of the two is gone
        if (handle := library.handle(index)) is not None:
            library.get("Temperature", handle, 0)
        cards[index]["error"] = library.lost
    return [health for health in found if not cards[health["index"]]["error"]]


def _on_the_bus() -> bool:
    return any(
        text_of(device / "vendor") == "0x10de" and text_of(device / "class").startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def _records() -> Iterator[str]:
    descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    try:
        while True:
            try:
                record = os.read(descriptor, 8192)
            except BlockingIOError:
                return
            except BrokenPipeError:  # the record was overwritten while we read
                continue
            if not record:
                return
            yield record.decode(errors="replace")
    finally:
        os.close(descriptor)


def ring_buffer() -> RingBuffer:
    try:
        records = [match for match in map(_RECORD.match, _records()) if match]
    except OSError as error:
        return {"error": str(error.strerror), "lines": [], "reach_s": None}
    now = time.monotonic()
    aged = [(match[3], max(now - int(match[2]) / 1e6, 0)) for match in records]
    return {
        "error": "" if records else "it is empty",
        "lines": [(text, age_s) for text, age_s in aged if "NVRM" in text or "Xid" in text],
        "reach_s": aged[0][1] if records and int(records[0][1]) else None,
    }


def _send(path: str) -> None:
    """Hand a saved log to the parent, which knows how to decode it."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            emit(piece="")
            for piece in iter(lambda: file.read(1 << 15), b""):
                emit(piece=base64.b64encode(piece).decode())
    except FileNotFoundError:
        pass  # the parent then looks on its own machine
    except OSError as error:
        emit(unsent=error.strerror)


def read(own_log: bool, send: str | None = None) -> GpuReadings:
    if send:
        _send(send)
    found: GpuReadings = {
        "cards": [],
        "health": [],
        "driver": None,
        "driver_cuda": None,
        "setting": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "no_gpu": "NVML did not answer",
        "nvml_broken": True,
        "on_the_bus": _on_the_bus(),
        "ring_buffer": ring_buffer() if own_log else None,
    }
    # A sick GPU can make NVML hang, and the kernel log is then the best evidence.
    emit(readings=found)
    try:
        with devices.nvml() as library:
            found["cards"] = devices.cards(library)
            found["health"] = _survey(library, found["cards"])
            cuda = library.ask("SystemGetCudaDriverVersion")
            found["driver_cuda"] = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
            found["driver"] = library.ask("SystemGetDriverVersion")
            found["no_gpu"], found["nvml_broken"] = devices.NO_GPU, False
    except devices.NoNvml as error:
        found["no_gpu"], found["nvml_broken"] = str(error), error.broken
    return found
