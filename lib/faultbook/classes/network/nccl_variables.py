"""Variables that nothing reads: misspelt, removed or renamed. NCCL ignores them without a word."""

import difflib
import re
from functools import cache
from pathlib import Path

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
}
_OLDEST_NCCL = (2, 14)  # torch 2.0's, assumed where no wheel tells the version, so that nothing is called dead wrongly
# These are torch's own, and took the prefix TORCH_ in 2.2.
_RENAMED = {"NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG", "NCCL_ENABLE_TIMING"}
_TIMEOUT = re.compile(r"(TORCH_)?NCCL_(SOCKET_|WATCHDOG_)?TIMEOUT(_MS|_S|_SEC|_SECONDS)?")
# Read by network plug-ins, RCCL, nccl-tests, images and build scripts.
_OTHERS = re.compile(
    r"NCCL_(FASTRAK_|GPUDIRECTTCPX_|SHIMNET_|OFI_|SHARP_|UCX_|IBEXT_|PLUGIN_|MSCCL|TESTS_|TUNER_CONFIG|"
    r"(VERSION|HOME|ROOT|ROOT_DIR|DIR|PATH|INCLUDE_DIR|LIB_DIR|LIBRARY)$)"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")


@cache
def _known() -> frozenset[str]:
    lines = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


def _meant(name: str) -> str | None:
    name = name.upper()
    for candidate in (name, f"TORCH_{name}", name.removeprefix("TORCH_")):
        if candidate in _known():
            return candidate
    # Compared without the prefix, which would make every two names look alike.
    bodies = {known.partition("_")[2] if not known.startswith("GLOO") else known: known for known in sorted(_known())}
    body = name if name.startswith("GLOO") else name.partition("_")[2]
    return next((bodies[match] for match in difflib.get_close_matches(body, bodies, 1, 0.8)), None)


def _rename(old: str, new: str) -> Fix:
    return Fix(f"Rename `{old}` where it is set.", f'export {new}="${old}"; unset {old}' if old.isidentifier() else "")


def _objection(name: str, nccl: Release, torch: Release) -> tuple[str, Fix] | None:
    if name in _REMOVED:
        last, successor = _REMOVED[name]
        if (nccl or _OLDEST_NCCL) <= last:
            return None
        fix = Fix(f"Remove `{name}`" + (f", and see `{successor}`." if successor else "."), f"unset {name}")
        return f"`{name}` is obsolete: NCCL has not read it since {last[0]}.{last[1]}", fix
    if name in _RENAMED:
        old = torch is None or torch < (2, 2)
        return None if old else (f"`{name}` is deprecated for `TORCH_{name}`", _rename(name, f"TORCH_{name}"))
    if name in _known() or _OTHERS.match(name):
        return None
    if _TIMEOUT.fullmatch(name):
        fix = Fix("Set the timeout in code.", "dist.init_process_group(timeout=datetime.timedelta(minutes=30))")
        return f"neither NCCL nor torch reads `{name}`", fix
    meant = _meant(name)
    return (f"`{name}` looks like a misspelling of `{meant}`", _rename(name, meant)) if meant else None


def _shown(name: str, value: str) -> str:
    """A value is kept only where the name is known to hold no secret."""
    harmless = name in _known() | _RENAMED | _REMOVED.keys() or (_OTHERS.match(name) and not _SECRET.search(name))
    return value if harmless else "(not kept)"


def review(settings: dict[str, str], nccl: Release, torch: Release) -> Verdict:
    objections = {name: objection for name in settings if (objection := _objection(name, nccl, torch))}
    measured = {
        "variables": {name: _shown(name, value) for name, value in settings.items()},
        "problems": {name: words for name, (words, _) in objections.items()},
    }
    if objections:
        summary = listed(measured["problems"].values(), 3, "; ")
        return Verdict("warn", sentence(summary), measured, [fix for _, fix in objections.values()])
    if not settings:
        return Verdict("pass", "No NCCL or Gloo variable is set.", measured)
    return Verdict(
        "pass", f"Of {counted(len(settings), 'NCCL or Gloo variable')}, none looks obsolete or misspelt.", measured
    )
