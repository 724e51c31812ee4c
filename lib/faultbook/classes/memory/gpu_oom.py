"""The figures of torch's out-of-memory message, and what they say: fragmentation, neighbours or real need."""

import re
from typing import Any

from faultbook.records.base import Fix
from faultbook.records.diagnosis import Finding
from faultbook.units import GIB, MIB, parse_size, size_text

_SIZE = r"(\d{1,15}(?:\.\d+)? (?:bytes|[KMGT]iB))"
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
_FRAGMENTED_SHARE = 0.05  # some cache is always left over: below this share, packing it better only delays the failure

# For each verdict, how to know the catalogue's fix for it, and the fix where the catalogue has none.
_FIXES = {
    "oversized": (
        "shape",
        Fix("Check the shape of the tensor made at the traceback's last line: a broadcast, or one very long sample."),
    ),
    "capped": (
        "memory_fraction",
        Fix("Raise or remove the cap that `torch.cuda.set_per_process_memory_fraction` sets."),
    ),
    "outside": (
        "nvidia-smi|other process",
        Fix(
            "See who else holds this GPU. Ranks that skip `torch.cuda.set_device(local_rank)`, or load a checkpoint "
            "without `map_location`, all land on GPU 0.",
            "faultbook probe memory",
        ),
    ),
    "fragmentation": (
        "expandable_segments",
        Fix(
            "Let the allocator grow its segments, so that free pieces join up.",
            "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        ),
    ),
    "need": (
        "batch",
        Fix("Lower the batch size and accumulate gradients, checkpoint activations, or shard the model (FSDP, ZeRO)."),
    ),
}
_SPLIT_LESS = Fix(
    "Stop the allocator from splitting large blocks (`expandable_segments` needs torch 2.1).",
    "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128",
)


def _bytes(text: str) -> int:
    return parse_size(text.removesuffix("ytes"))


def _other_processes(message: str, reserved: int, own: int | None) -> int | None:
    held = sorted(map(_bytes, re.findall(rf"Process \d+ has {_SIZE} memory in use", message)))
    if own is None:
        # In a container torch does not recognise its own process id, and lists itself among the others.
        candidates = [size for size in held if size >= reserved * 0.99]
        if not candidates:
            return None
        held.remove(candidates[0])
    return sum(held)


def figures(message: str) -> dict[str, Any] | None:
    """The sizes in one message, or None if it was cut before them. The five parts of the card add up to its total."""
    message = " ".join(message.split())
    found: dict[str, int] = {}
    for name, wordings in _WORDINGS.items():
        if match := re.search("|".join(wording.format(_SIZE) for wording in wordings), message):
            found[name] = _bytes(next(filter(None, match.groups())))
    if "more than 1EB" in message:
        found["requested"] = 1 << 60
    if not (found.keys() >= {"requested", "total", "free", "allocated"} and found["total"]):
        return None
    allocated = found["allocated"]
    unallocated = found.get("unallocated", max(found.get("reserved", 0) - allocated, 0))
    outside = max(found["total"] - found["free"] - allocated - unallocated, 0)
    others = _other_processes(message, allocated + unallocated, found.get("process"))
    gpu = re.search(r"(?:GPU|on device) (\d{1,4})\b", message)
    return {
        "gpu": int(gpu[1]) if gpu else None,
        "requested_bytes": found["requested"],
        "total_bytes": found["total"],
        "allowed_bytes": found.get("allowed"),
        "allocated_bytes": allocated,
        "unallocated_bytes": unallocated,
        "other_processes_bytes": None if others is None else min(others, outside),
        "overhead_bytes": outside - min(others or 0, outside),  # with other processes, where the message omits them
        "free_bytes": found["free"],
    }


def verdict(sizes: dict[str, Any]) -> tuple[str, str]:
    """Why the request failed: a word, and a sentence with the figures."""
    requested, total, free = sizes["requested_bytes"], sizes["total_bytes"], sizes["free_bytes"]
    allocated, unallocated, allowed = sizes["allocated_bytes"], sizes["unallocated_bytes"], sizes["allowed_bytes"]
    others, overhead = sizes["other_processes_bytes"] or 0, sizes["overhead_bytes"]
    asked, card = size_text(requested), size_text(total)
    if requested > total:
        return "oversized", f"One request of {asked} is larger than the whole GPU ({card}): no setting makes it fit."
    if allowed is not None and requested <= free and allocated + unallocated + requested > allowed * 0.99:
        return "capped", f"The process reached its own cap of {size_text(allowed)}, with {size_text(free)} still free."
    if free > requested * 1.05 + 256 * MIB:
        return "unexplained", (
            f"{size_text(free)} was free just after the request for {asked} failed, so the figures do not explain it: "
            "another process may have let go meanwhile, or the host ran short (Windows, WSL)."
        )
    held_outside = others + max(overhead - _CONTEXT_BYTES, 0)
    if held_outside >= max(0.15 * total, unallocated) and held_outside + unallocated + free >= requested:
        if others >= overhead:
            return "outside", f"Other processes held {size_text(others)} of the GPU's {card}. Without them it fits."
        who = "libraries such as NCCL" + (", or other processes" if sizes["other_processes_bytes"] is None else "")
        return "outside", f"{size_text(overhead)} of the GPU's {card} was held outside PyTorch's allocator: by {who}."
    if unallocated + free >= requested and unallocated >= _FRAGMENTED_SHARE * total:
        return "fragmentation", (
            f"Fragmentation: {size_text(unallocated)} was reserved but unused, in pieces too small for {asked}."
        )
    return "need", (
        f"Real need, not fragmentation: tensors held {size_text(allocated)} of {card} and asked for {asked} more, "
        f"with {size_text(unallocated + free)} unused."
    )


def _fitting_first(fixes: list[Fix], word: str, before_2_1: bool) -> list[Fix]:
    if word not in _FIXES:
        return fixes
    pattern, fallback = _FIXES[word]
    fitting = [fix for fix in fixes if re.search(pattern, fix.text + fix.code)]
    if word == "fragmentation" and before_2_1:
        return [_SPLIT_LESS, *(fix for fix in fixes if fix not in fitting)]
    first = fitting[0] if fitting else fallback
    return [first, *(fix for fix in fixes if fix != first)]


def annotate(finding: Finding) -> None:
    """Add the first whole message's figures and verdict to a `memory.gpu_oom` finding, and put its fix first."""
    if finding.cause != "memory.gpu_oom" or "verdict" in finding.details:
        return
    text = " ".join(line.text for line in finding.evidence)  # a message may be wrapped over several lines
    starts = [match.start() for match in _START.finditer(text)]
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        if sizes := figures(text[start:end]):
            word, sentence = verdict(sizes)
            finding.details = {**finding.details, **sizes, "verdict": word, "reason": sentence}
            finding.notes = [sentence, *finding.notes]
            finding.fixes = _fitting_first(finding.fixes, word, "already allocated" in text[start:end])
            return
