"""The figures of torch's out-of-memory message, and what they say: fragmentation, neighbours or real need."""

import re
from collections.abc import Container
from typing import TypedDict

from msgspec import structs

from faultbook.records.base import Fix
from faultbook.records.diagnosis import Finding
from faultbook.units import GIB, MIB, listed, parse_size, size_text

_SIZE = r"(\d{1,15}(?: bytes|(?:\.\d+)? [KMGT]iB))"
_START = re.compile(r"Tried to allocate|Allocation on device")
# Each figure as torch words it: from 2.1, before 2.1, and with the cudaMallocAsync backend.
_WORDINGS = {
    "requested": ("Tried to allocate {}", "Requested ?: {}"),
    "total": ("total capaci?ty of {}", "{} total capacity", "Device limit ?: {}"),
    "free": ("of which {} is free", "{} free;", r"Free \(according to \w+\) ?: {}"),
    "allocated": ("{} is allocated by PyTorch", "{} already allocated", "Currently allocated ?: {}"),
    "unallocated": ("{} is reserved by PyTorch but unallocated", r"{} cached\)"),
    "reserved": ("{} reserved in total",),
    "allowed": ("{} allowed;", r"memory fraction\) ?: {}"),
    "process": ("this process has {} memory in use",),
}
_CONTEXT_BYTES = 2 * GIB  # what a CUDA context, libraries and NCCL may hold beside the allocator without surprise
# A healthy job leaves some cache unused. Below both of these, packing it better only delays the failure.
_NOTABLE_SHARE, _NOTABLE_BYTES = 0.05, GIB
_FULL_SHARE = 0.9  # torch empties its cache before it gives up, so some of a full card is free when it reports

# The fix to put first for each verdict. Where the catalogue has one with the same id, that one is taken.
_FIXES = {
    "oversized": Fix(
        "Check the shape of the tensor made at the traceback's last line: a broadcast, or one very long sample.",
        id="tensor-shape",
    ),
    "capped": Fix("Raise or remove the cap that `torch.cuda.set_per_process_memory_fraction` sets.", id="memory-cap"),
    "outside": Fix("See who else holds this GPU.", "faultbook probe memory", id="other-processes"),
    "fragmentation": Fix(
        "Let the allocator grow its segments, so that free pieces join up.",
        "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        id="expandable-segments",
    ),
}
_SPLIT_LESS = Fix(
    "Stop the allocator from splitting large blocks (`expandable_segments` needs torch 2.1).",
    "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128",
    id="expandable-segments",
)
_OWN_LIBRARIES = Fix(
    "No other process is on this GPU, so a library in this one holds the rest. Cap its pool, as TensorFlow, JAX, CuPy "
    "and DGL each keep one, or make fewer process groups, each of which has NCCL buffers.",
    "export TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false",
    id="other-processes",
)
_SPREAD_MODEL = Fix(
    "Processes that were started together all hold memory on this GPU. If they are this job's ranks, each has spread "
    'its own model over all GPUs, as `device_map="auto"` does. Give each rank its own GPU, or start a single process.',
    'from_pretrained(name, device_map={"": int(os.environ["LOCAL_RANK"])})',
    id="other-processes",
)
_FEWEST_SIBLINGS, _PIDS_APART = 3, 4


class OomFigures(TypedDict):
    """Allocated, unallocated, other processes, overhead and free add up to the total."""

    gpu: int | None
    requested_bytes: int
    total_bytes: int
    allowed_bytes: int | None
    allocated_bytes: int
    unallocated_bytes: int
    other_processes_bytes: int | None  # None where the message does not list processes
    other_pids: list[int]  # the largest first
    overhead_bytes: int  # with other processes, where the message does not list them
    free_bytes: int


class JudgedOom(OomFigures):
    """What `annotate` adds to a finding's `details`."""

    verdict: str
    reason: str


def _bytes(text: str) -> int:
    return parse_size(text.removesuffix("ytes"))


def _other_processes(message: str, reserved: int, own: int | None) -> list[tuple[int, int]] | None:
    """The bytes and the id of each, the smallest first. None if the message does not tell."""
    listing = re.findall(rf"Process (\d{{1,10}}) has {_SIZE} memory in use", message)
    held = sorted((_bytes(size), int(pid)) for pid, size in listing)
    if own is None:
        # In a container torch does not recognise its own process id, and lists itself among the others.
        candidates = [process for process in held if process[0] >= reserved * 0.99]
        if not candidates:
            return None
        held.remove(candidates[0])
    return held


def figures(message: str) -> OomFigures | None:
    """The sizes in one message, or None if it was cut before them."""
    message = " ".join(message.split())
    found: dict[str, int] = {}
    for name, wordings in _WORDINGS.items():
        if match := re.search("|".join(wording.format(_SIZE) for wording in wordings), message):
            found[name] = _bytes(next(filter(None, match.groups())))
    if "more than 1EB" in message:
        found["requested"] = 1 << 60
    if not (found.keys() >= {"requested", "total", "free", "allocated"} and found["total"]):
        return None
    if "is allocated by PyTorch" in message and "unallocated" not in found:  # cut before its last figure
        return None
    allocated = found["allocated"]
    if allocated > found["total"]:  # torch still counts what vLLM has given back in its sleep
        allocated = found.get("process", max(found["total"] - found["free"], 0))
    unallocated = found.get("unallocated", max(found.get("reserved", 0) - allocated, 0))
    outside = max(found["total"] - found["free"] - allocated - unallocated, 0)
    processes = _other_processes(message, allocated + unallocated, found.get("process"))
    others = None if processes is None else sum(size for size, _ in processes)
    gpu = re.search(r"(?:GPU|on device) (\d{1,4})\b", message)
    return {
        "gpu": int(gpu[1]) if gpu else None,
        "requested_bytes": found["requested"],
        "total_bytes": found["total"],
        "allowed_bytes": found.get("allowed"),
        "allocated_bytes": allocated,
        "unallocated_bytes": unallocated,
        "other_processes_bytes": None if others is None else min(others, outside),
        "other_pids": [pid for _, pid in reversed(processes or ())],
        "overhead_bytes": outside - min(others or 0, outside),
        "free_bytes": found["free"],
    }


def verdict(sizes: OomFigures) -> tuple[str, str]:
    """Why the request failed: a word, and a sentence with the figures."""
    requested, total, free = sizes["requested_bytes"], sizes["total_bytes"], sizes["free_bytes"]
    allocated, unallocated, allowed = sizes["allocated_bytes"], sizes["unallocated_bytes"], sizes["allowed_bytes"]
    others, overhead = sizes["other_processes_bytes"] or 0, sizes["overhead_bytes"]
    asked, card = size_text(requested), size_text(total)
    if requested > total:
        return "oversized", f"One request of {asked} is larger than the whole GPU ({card}): no setting makes it fit."
    is_full = allocated > _FULL_SHARE * total and free < _NOTABLE_SHARE * total
    if allowed and requested <= free and allocated + unallocated + requested > allowed * 0.99:
        capped = f"The process reached its own cap of {size_text(allowed)}, with {size_text(free)} still free."
        return ("need", f"{capped} Lifting the cap gains no more than that.") if is_full else ("capped", capped)
    if free > requested * 1.05 + 256 * MIB and not is_full:
        return "unexplained", (
            f"{size_text(free)} was free just after the request for {asked} failed, so the figures do not explain it: "
            "another process may have let go meanwhile, or the host ran short (Windows, WSL)."
        )
    notable, unused = min(_NOTABLE_SHARE * total, _NOTABLE_BYTES), unallocated + free
    pids = f"process{'es' * (len(sizes['other_pids']) > 1)} {listed(sizes['other_pids'], 3)}"
    neighbours = f"Other processes held {size_text(others)} of the GPU's {card} ({pids})." if others else ""
    unnamed = sizes["other_processes_bytes"] is None
    outsiders = (
        f"{size_text(overhead)} of the GPU's {card} was held outside PyTorch's allocator:"
        f" by libraries such as NCCL{', or other processes' * unnamed}."
    )
    excess = max(overhead - _CONTEXT_BYTES, 0)
    if others >= max(notable, unallocated, excess) and others + unused >= requested:
        word, sentences = "outside", [neighbours, f"Without them the request for {asked} fits."]
    elif others + excess >= max(0.15 * total, unallocated) and others + excess + unused >= requested:
        word, sentences = "outside", [outsiders, neighbours]
    elif unallocated >= notable and (unallocated >= requested or unused >= requested + notable):
        word = "fragmentation"
        first = f"Fragmentation: {size_text(unallocated)} was reserved but unused, in pieces too small for {asked}."
        sentences = [first, neighbours, outsiders if excess >= notable else ""]
    else:
        word = "need"
        held = f"tensors held {size_text(allocated)} of {card} and asked for {asked} more"
        first = f"Real need, not fragmentation: {held}, with {size_text(unused)} unused."
        if unused >= requested:
            first = (
                f"Little room was left: {held}. The {size_text(unused)} that was unused would cover that, so"
                " fragmentation played a part, but curing it gains no more than that."
            )
        sentences = [first, neighbours, outsiders if excess >= notable else ""]
    return word, " ".join(filter(None, sentences))


def _is_alone(sizes: OomFigures) -> bool:
    """No other process is listed, and the figures leave no room for one."""
    return not sizes["other_processes_bytes"] and sizes["overhead_bytes"] < _CONTEXT_BYTES


def _holds_all(message: str, sizes: OomFigures) -> bool:
    """The process's own figure covers what is in use. An empty list is not enough: a container hides its neighbours."""
    own = re.search(_WORDINGS["process"][0].format(_SIZE), message)
    return own is not None and _bytes(own[1]) > sizes["total_bytes"] - sizes["free_bytes"] - _CONTEXT_BYTES


def _were_started_together(pids: list[int]) -> bool:
    return len(pids) >= _FEWEST_SIBLINGS and max(pids) - min(pids) <= _PIDS_APART * len(pids)


def _fitting_first(fixes: list[Fix], word: str, message: str, sizes: OomFigures) -> list[Fix]:
    if word not in _FIXES:
        return fixes
    wanted = _FIXES[word]
    when = {"gpu": "amd"} if word == "fragmentation" and "PYTORCH_HIP_ALLOC_CONF" in message else {}
    first = next((fix for fix in fixes if fix.id == wanted.id and fix.when == when), wanted)
    if word == "fragmentation" and "already allocated" in message and not when:  # before torch 2.1
        first = _SPLIT_LESS
    if word == "outside" and _holds_all(message, sizes):
        first = _OWN_LIBRARIES
    elif word == "outside" and sizes["gpu"] and _were_started_together(sizes["other_pids"]):  # GPU 0 is every default
        first = _SPREAD_MODEL
    # As a fix for this verdict it stays ahead of those that the signature brings.
    return [structs.replace(first, when={"verdict": word}), *(fix for fix in fixes if fix.id != wanted.id)]


def annotate(finding: Finding, workers: Container[int | None] = ()) -> None:
    """Add the first whole message's figures and verdict to a `memory.gpu_oom` finding, and put its fix first.

    `workers` holds the ids of the job's own processes.
    """
    if finding.cause != "memory.gpu_oom" or "verdict" in finding.details:
        return
    # A message may be wrapped over several lines. That of cudaMallocAsync has a line for each figure.
    text = " ".join([str(finding.details.pop("figures", "")), *(line.text for line in finding.evidence)])
    starts = [match.start() for match in _START.finditer(text)]
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        if sizes := figures(text[start:end]):
            word, sentence = verdict(sizes)
            finding.details = {**finding.details, **JudgedOom(**sizes, verdict=word, reason=sentence)}
            own = [pid for pid in sizes["other_pids"][:1] if pid in workers]
            about = [f"Process {pid} is another worker of this job, so two ranks use this GPU." for pid in own]
            finding.notes = [sentence, *about, *finding.notes]
            if _is_alone(sizes):
                finding.fixes = [fix for fix in finding.fixes if fix.id != "other-processes"]
            if word == "fragmentation" and "still_allocating" in finding.details:  # what that frees would soon be used
                return
            finding.fixes = _fitting_first(finding.fixes, word, text[start:end], sizes)
            return
