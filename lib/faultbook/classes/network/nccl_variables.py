"""Variables that nothing reads: unknown, misspelt, removed or renamed. NCCL ignores them without a word."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TypedDict

from faultbook.probes import Verdict, sentence
from faultbook.records.base import Fix
from faultbook.units import counted, listed

Release = tuple[int, ...] | None

# The last release of NCCL whose source reads each, and what took its place.
_REMOVED = {
    "NCCL_CHECKS_DISABLE": ((2, 2), "NCCL_CHECK_POINTERS"),
    "NCCL_SINGLE_RING_THRESHOLD": ((2, 2), ""),
    "NCCL_IB_CUDA_SUPPORT": ((2, 3), "NCCL_NET_GDR_LEVEL"),
    "NCCL_IB_GDR_LEVEL": ((2, 3), "NCCL_NET_GDR_LEVEL"),
    "NCCL_LL_THRESHOLD": ((2, 4), "NCCL_PROTO"),
    "NCCL_RINGS": ((2, 4), ""),
    "NCCL_THREAD_THRESHOLD": ((2, 4), "NCCL_THREAD_THRESHOLDS"),
    "NCCL_TREE_THRESHOLD": ((2, 4), "NCCL_ALGO"),
    "NCCL_SHARED_BUFF_COUNT": ((2, 8), ""),
    "NCCL_GDRCOPY_TAIL_ENABLE": ((2, 11), ""),
    "NCCL_AGG_ALLOC_MODE": ((2, 12), ""),
    "NCCL_AGG_CHANNEL_SIZE": ((2, 19), ""),
    "NCCL_CUDA_PATH": ((2, 20), ""),
    "NCCL_MNNVL": ((2, 20), "NCCL_MNNVL_ENABLE"),
    "NCCL_WORK_FIFO_DEPTH": ((2, 21), "NCCL_WORK_FIFO_BYTES"),
    "NCCL_PROXY_PROFILE": ((2, 22), ""),
    "NCCL_CREATE_THREAD_CONTEXT": ((2, 29), ""),
    "NCCL_GIN_COUNTER_POOL_SIZE": ((2, 29), ""),
    "NCCL_GIN_EXCLUSIVE_CONTEXTS": ((2, 29), ""),
    "NCCL_GIN_NCONTEXTS": ((2, 29), ""),
    "NCCL_GIN_SIGNAL_POOL_SIZE": ((2, 29), ""),
    "NCCL_SHM_MEMCPY_MODE": ((2, 29), ""),
    "NCCL_SHM_USE_CUDA_MEMCPY": ((2, 29), ""),
    "NCCL_MLOPART_RDMA_ENABLE": ((2, 31), ""),
    "NCCL_NET_GDR_MLOPART": ((2, 31), ""),
}
_OLDEST_NCCL = (2, 14)  # torch 2.0's, assumed where no wheel tells the version, so that nothing is called dead wrongly
# These are torch's own, and took the prefix TORCH_ in 2.2.
_RENAMED = {"NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG", "NCCL_ENABLE_TIMING"}
_TIMEOUT = re.compile(r"(TORCH_)?NCCL_(SOCKET_|WATCHDOG_)?TIMEOUT(_MS|_S|_SEC|_SECONDS)?")
# Read by network plug-ins, RCCL, nccl-tests, images and build scripts.
_OTHERS = re.compile(
    r"NCCL_(FASTRAK_|GPUDIRECTTCPX_|SHIMNET_|OFI_|SHARP_|UCX_|IBEXT_|PLUGIN_|MSCCL|TESTS_|TUNER_CONFIG|INSPECTOR_|"
    r"(VERSION|HOME|ROOT|ROOT_DIR|DIR|PATH|INCLUDE_DIR|LIB_DIR|LIBRARY)$)|GLOO_DEVICE_TRANSPORT_"
)
_OPPOSITES = {"ENABLE": "DISABLE", "DISABLE": "ENABLE"}
_NUMBER = re.compile(r"\s*[-+]?\d")
_SECRET = re.compile(r"(?<!_P)KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|PSK")  # a PKEY only names a partition


@cache
def _known() -> frozenset[str]:
    lines = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


@cache
def _vocabulary() -> frozenset[str]:
    return frozenset(word for name in _known() for word in name.split("_"))


def _slips(word: str) -> Iterator[str]:
    """The word without one of its letters, for each in turn."""
    return (word[:at] + word[at + 1 :] for at in range(len(word)))


def _same_word(typed: str, word: str) -> bool:
    """Equal but for an ending or one slip. A short word, or another real one, may differ in meaning: IB, MIN."""
    if typed in (word, f"{word}S", f"{word}D", f"{word}ED") or word == f"{typed}S":
        return True
    if typed in _vocabulary() or len(word) < 4 or re.sub(r"\D", "", typed) != re.sub(r"\D", "", word):
        return False
    return not {typed, *_slips(typed)}.isdisjoint({word, *_slips(word)})


def _meant(name: str) -> str | None:
    """The one known name with the same words, in any order. No word is added, dropped or exchanged."""
    typed = name.upper().removeprefix("TORCH_")

    def fits(known: str) -> bool:
        words, left = typed.split("_"), known.removeprefix("TORCH_").split("_")
        if "".join(words) == "".join(left):
            return True
        for word in words:
            if (same := next((each for each in left if _same_word(word, each)), None)) is None:
                return False
            left.remove(same)
        return not left

    found = list(filter(fits, _known()))
    return found[0] if len(found) == 1 else None


def _inverted(name: str, value: str) -> tuple[str, Fix] | None:
    """For a switch that exists only the other way round."""
    words = [_OPPOSITES.get(word.removesuffix("D"), word) for word in name.upper().split("_")]
    if not (meant := _meant("_".join(words))):
        return None
    code = f"export {meant}={1 - int(value)}; unset {name}" if value in ("0", "1") and name.isidentifier() else ""
    return f"nothing reads `{name}`", Fix(f"The switch is `{meant}`, which takes the opposite value.", code)


def _rename(old: str, new: str) -> Fix:
    return Fix(f"Rename `{old}` where it is set.", f'export {new}="${old}"; unset {old}' if old.isidentifier() else "")


def _objection(name: str, value: str, nccl: Release, torch: Release) -> tuple[str, Fix] | None:
    if name in _REMOVED:
        last, successor = _REMOVED[name]
        if (nccl or _OLDEST_NCCL) <= last:
            return None
        fix = Fix(f"Remove `{name}`" + (f", and see `{successor}`." if successor else "."), f"unset {name}")
        return f"`{name}` is obsolete: NCCL has not read it since {last[0]}.{last[1]}", fix
    if name in _RENAMED:
        old = torch is None or torch < (2, 2)
        return None if old else (f"`{name}` is deprecated for `TORCH_{name}`", _rename(name, f"TORCH_{name}"))
    if name in _known() and re.fullmatch(r"NCCL_\w+_(EN|DIS)ABLE", name) and value and not _NUMBER.match(value):
        return f"NCCL ignores `{name}`, whose value is not a number", Fix(f"Set `{name}` to 1 or 0.")
    if name in _known() or _OTHERS.match(name):
        return None
    if _TIMEOUT.fullmatch(name):
        fix = Fix("Set the timeout in code.", "dist.init_process_group(timeout=datetime.timedelta(minutes=30))")
        return f"neither NCCL nor torch reads `{name}`", fix
    if meant := _meant(name):
        return f"`{name}` looks like a misspelling of `{meant}`", _rename(name, meant)
    unknown = Fix(f"Remove `{name}`, unless a plug-in, your own code or a newer release reads it.")
    return _inverted(name, value) or (f"`{name}` is no variable of NCCL 2.32 or torch 2.16", unknown)


def _shown(name: str, value: str) -> str:
    """A value is kept only where the name is known to hold no secret."""
    is_known = name in _known() | _RENAMED | _REMOVED.keys() or _OTHERS.match(name)
    return value if is_known and not _SECRET.search(name) else "(not kept)"


class NcclSettings(TypedDict):
    """What `network.environment` measured, each by the variable's name."""

    variables: dict[str, str]
    problems: dict[str, str]


def review(settings: dict[str, str], nccl: Release, torch: Release) -> Verdict:
    objections = {
        name: objection for name, value in settings.items() if (objection := _objection(name, value, nccl, torch))
    }
    measured: NcclSettings = {
        "variables": {name: _shown(name, value) for name, value in settings.items()},
        "problems": {name: words for name, (words, _) in objections.items()},
    }
    if objections:
        summary = listed(measured["problems"].values(), 3, "; ")
        return Verdict("warn", sentence(summary), measured, [fix for _, fix in objections.values()])
    if not settings:
        return Verdict("pass", "No NCCL or Gloo variable is set.", measured)
    return Verdict(
        "pass", f"Of {counted(len(settings), 'NCCL or Gloo variable')}, none is unknown or obsolete.", measured
    )
