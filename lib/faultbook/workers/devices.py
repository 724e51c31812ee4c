"""Which NVIDIA GPUs a process here would get, and who is using them. Through NVML, so CUDA is never initialised."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from typing import Any, Iterator, TypedDict

from .cgroups import text_of

# From inside a container, NVML lists no process of another container. Their memory still shows.
IN_USE_BYTES = 256 << 20
NO_GPU = "the NVIDIA driver offers this job no GPU"
_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND, _UNKNOWN_ERROR = 9, 12, 999
_LOST = (15, 16)  # the GPU is lost; it needs a reset
_REFUSED = (4, 17)  # no permission; blocked by the operating system
_COMPUTE_PROHIBITED = 2
_HOST_PIDS = "pid:[4026531836]"  # the kernel gives its first namespace this fixed number
_SHADOWED = "an old `pynvml` package hides nvidia-ml-py: `pip uninstall pynvml`"


class GpuProcess(TypedDict):
    pid: int
    name: str
    bytes: int | None


class Card(TypedDict):
    """None stands for what the card did not tell."""

    index: int  # as in nvidia-smi
    error: int | None  # NVML's code, for a card that is lost or that this job may not open
    uuid: str | None
    name: str | None
    bus: str | None
    total_bytes: int | None
    used_bytes: int | None
    processes: list[GpuProcess] | None
    mig: bool
    prohibited: bool


class IdleGpu(TypedDict):
    ordinal: int  # the N of `cuda:N`
    index: int
    uuid: str | None
    name: str | None


class IdleGpus(TypedDict):
    idle: list[IdleGpu]
    visible: int  # busy and lost ones too
    why: str  # why any were left out, or why there are none
    setting: str | None  # with a lost card: the CUDA_VISIBLE_DEVICES under which the ordinals hold


class NoNvml(Exception):
    """NVML did not start. It is `broken` unless it is merely absent, or this job was given no GPU."""

    def __init__(self, reason: str, broken: bool = False) -> None:
        super().__init__(reason)
        self.broken = broken


class Nvml:
    """nvidia-ml-py, with None for whatever this card, driver or release of the bindings lacks."""

    def __init__(self, bindings: Any) -> None:
        self.bindings = bindings
        self.error: int | None = None  # of the last call
        self.lost: int | None = None  # the error of any call since `handle` that found the card gone

    def ask(self, name: str, *arguments: Any) -> Any:
        self.error = None
        if not hasattr(self.bindings, f"nvml{name}"):
            return None
        try:
            return getattr(self.bindings, f"nvml{name}")(*arguments)
        except self.bindings.NVMLError as error:
            self.error = error.value
            self.lost = error.value if error.value in _LOST else self.lost
            return None

    def get(self, name: str, *arguments: Any) -> Any:
        return self.ask(f"DeviceGet{name}", *arguments)

    def handle(self, index: int) -> Any:
        """Begin the questions about one card."""
        self.lost = None
        return self.get("HandleByIndex", index)


@contextlib.contextmanager
def nvml() -> Iterator[Nvml]:
    try:
        bindings = importlib.import_module("pynvml")
    except ImportError as error:
        raise NoNvml("nvidia-ml-py is not installed" if error.name == "pynvml" else _SHADOWED) from None
    if not hasattr(bindings, "nvmlMemory_v2"):
        raise NoNvml(_SHADOWED)
    try:
        bindings.nvmlInit()
    except bindings.NVMLError as error:
        if error.value == _LIBRARY_NOT_FOUND:
            raise NoNvml("no NVIDIA driver here (libnvidia-ml.so.1 was not found)") from None
        shut_out = error.value in _REFUSED or (
            error.value == _DRIVER_NOT_LOADED and os.path.exists("/proc/driver/nvidia")
        )
        raise NoNvml(f"NVML did not start: {error}", not shut_out) from None
    library = Nvml(bindings)
    try:
        yield library
    finally:
        library.ask("Shutdown")


def _name(pid: int) -> str:
    """Not the command line, which may hold a secret. In a container, NVML's id may be the host's."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self/ns/pid") == _HOST_PIDS or "/dev/nvidia" in text_of(f"/proc/{pid}/maps"):
            return text_of(f"/proc/{pid}/comm")
    return ""


def _processes(library: Nvml, handle: Any) -> list[GpuProcess] | None:
    found = library.get("ComputeRunningProcesses", handle)
    if found is None:
        return None
    return [{"pid": p.pid, "name": _name(p.pid), "bytes": p.usedGpuMemory} for p in found]


def _card(library: Nvml, index: int) -> Card:
    handle = library.handle(index)
    card: Card = {
        "index": index,
        "error": library.error,
        "uuid": None,
        "name": None,
        "bus": None,
        "total_bytes": None,
        "used_bytes": None,
        "processes": None,
        "mig": False,
        "prohibited": False,
    }
    if handle is None:
        return {**card, "error": library.error or _UNKNOWN_ERROR}
    pci = library.get("PciInfo", handle)
    card["uuid"], card["name"] = library.get("UUID", handle), library.get("Name", handle)
    card["bus"] = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
    # The first version of this call counts the driver's own reserve as used.
    memory = library.get("MemoryInfo", handle, library.bindings.nvmlMemory_v2) or library.get("MemoryInfo", handle)
    unknown_error = library.error if library.error == _UNKNOWN_ERROR else None
    card["total_bytes"], card["used_bytes"] = (memory.total, memory.used) if memory else (None, None)
    card["processes"] = _processes(library, handle)
    card["mig"] = bool((library.get("MigMode", handle) or [0])[0])
    card["prohibited"] = library.get("ComputeMode", handle) == _COMPUTE_PROHIBITED
    library.get("Temperature", handle, 0)  # the driver may answer the others from memory, but must ask the card this
    return {**card, "error": library.lost or unknown_error}


def cards(library: Nvml) -> list[Card]:
    """Every GPU, numbered as nvidia-smi does."""
    count = library.get("Count")
    if count is None:
        raise NoNvml(f"NVML cannot count the GPUs (error {library.error})", broken=True)
    return [_card(library, index) for index in range(count)]


def permitted(gpus: list[Card]) -> list[Card]:
    """Without the cards that the job may not open. NVML counts them, and CUDA gives them no number."""
    return [gpu for gpu in gpus if gpu["error"] not in _REFUSED]


def visible(gpus: list[Card], setting: str | None) -> tuple[list[int], str]:
    """The indices that CUDA_VISIBLE_DEVICES selects, in CUDA's order, and the entry at which CUDA stops reading."""
    gpus = permitted(gpus)
    if setting is None:
        return [gpu["index"] for gpu in gpus], ""
    chosen: list[int] = []
    for entry in (part.strip() for part in setting.split(",")):
        number = re.match(r"\+?\d+", entry)
        matches = [gpu["index"] for at, gpu in enumerate(gpus) if number and at == int(number[0])]
        if entry.startswith("GPU-"):
            # A lost card no longer tells its UUID, so one that no card claims is taken for a lost card's.
            nameless = [gpu["index"] for gpu in gpus if gpu["error"] and not gpu["uuid"] and gpu["index"] not in chosen]
            matches = [gpu["index"] for gpu in gpus if (gpu["uuid"] or "").startswith(entry)] or nameless[:1]
        if len(matches) != 1:
            return chosen, entry
        if matches[0] in chosen:  # a repeat makes the whole list invalid
            return [], entry
        chosen += matches
    return chosen, ""


def why_not_idle(gpu: Card) -> str:
    if gpu["error"]:
        return f"is lost: it does not answer (NVML error {gpu['error']})"
    if gpu["mig"]:
        return "is split by MIG"
    if gpu["prohibited"]:
        return "is in the compute mode Prohibited"
    if gpu["processes"]:
        return f"is in use by process {gpu['processes'][0]['pid']}"
    if gpu["used_bytes"] and gpu["used_bytes"] > IN_USE_BYTES:
        return f"has {gpu['used_bytes'] >> 20:,} MiB in use"
    if gpu["processes"] is None and gpu["used_bytes"] is None:
        return "does not say whether it is in use"
    return ""


def _idle_among(gpus: list[Card]) -> IdleGpus:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    indices, stopped_at = visible(gpus, setting)
    answering = [gpu for gpu in gpus if not gpu["error"]]
    # Unless told otherwise CUDA numbers the fastest card first, so among unlike cards a number may be any of them.
    ordered = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or (setting or "").startswith("GPU-")
    doubt = ""
    if len({gpu["name"] for gpu in answering}) > 1 and not ordered and any(map(why_not_idle, answering)):
        doubt = "cannot be told from a busy one (set CUDA_DEVICE_ORDER=PCI_BUS_ID)"
    sound = [gpus[index] for index in indices if not gpus[index]["error"]]
    idle: list[IdleGpu] = [
        {"ordinal": ordinal, "index": gpu["index"], "uuid": gpu["uuid"], "name": gpu["name"]}
        for ordinal, gpu in enumerate(sound)
        if not (why_not_idle(gpu) or doubt)
    ]
    left_out = [f"GPU {index} {reason}" for index in indices if (reason := why_not_idle(gpus[index]) or doubt)]
    if stopped_at.startswith("MIG-"):
        left_out.append("CUDA_VISIBLE_DEVICES names a MIG instance")
    elif not indices:
        left_out.append("CUDA_VISIBLE_DEVICES selects no GPU" if permitted(gpus) else NO_GPU)
    by_uuid = ",".join(str(gpu["uuid"]) for gpu in sound) if len(answering) < len(permitted(gpus)) else None
    return {"idle": idle, "visible": len(indices), "why": "; ".join(left_out), "setting": by_uuid}


def idle_gpus() -> IdleGpus:
    """The visible GPUs that nobody is using. Call it before this process initialises CUDA, or it finds itself."""
    try:
        with nvml() as library:
            return _idle_among(cards(library))
    except NoNvml as error:
        return {"idle": [], "visible": 0, "why": str(error), "setting": None}


def use_idle_gpus() -> IdleGpus:
    """`idle_gpus`, for a process that will use the ordinals. It hides a lost card, which CUDA may or may not count."""
    found = idle_gpus()
    if found["setting"] is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = found["setting"]
    return found
