"""What each Xid means and what to do first. The actions follow NVIDIA's Xid catalogue for Ampere and newer."""

import re
from collections.abc import Iterable
from typing import Any

from faultbook.records.diagnosis import Diagnosis
from faultbook.workers.xids import scan

RESET = "Drain the node and reset the GPU"
REBOOT = "Drain and reboot the node; if it returns, call the vendor"
_RESTART = "Restart the job; if it returns on other GPUs too, debug the code"
_NONE = "None by itself"

# Each Xid's meaning and action, by whether the GPU is unfit until somebody acts.
_UNFIT = {
    46: ("the GPU stopped processing", RESET),
    48: ("double-bit ECC error", RESET),
    54: ("auxiliary power is not connected", "Have the power cables checked"),
    62: ("a microcontroller halted", RESET),
    64: ("remapping a memory row failed", f"{RESET}; then call the vendor"),
    74: ("NVLink error", f"{RESET}; if it returns, call the vendor"),
    79: ("the GPU fell off the bus", REBOOT),
    95: ("uncontained memory error", RESET),
    109: ("context switch timed out", RESET),
    110: ("security fault", RESET),
    119: ("the GPU's system processor (GSP) timed out", RESET),
    120: ("the GPU's system processor (GSP) failed", RESET),
    136: ("link training failed", RESET),
    140: ("unrecovered ECC error", RESET),
    143: ("the GPU failed to initialise", RESET),
    155: ("NVLink error", RESET),
    156: ("a resource was retired", RESET),
    158: ("fatal timeout", RESET),
}
_FIT = {
    8: ("the GPU stopped processing", _RESTART),
    13: ("graphics engine exception, often an access out of range", _RESTART),
    31: ("memory page fault, often an illegal address", _RESTART),
    32: ("corrupt command stream", _RESTART),
    43: ("a program's work was stopped after its own fault", _NONE),
    45: ("clean-up after an earlier error or a killed process", "Follow the other Xid, if there is one"),
    63: ("a memory row was marked for remapping", "None at once; the next GPU reset applies it"),
    69: ("graphics engine class error", _RESTART),
    92: ("many single-bit ECC errors", "None at once; watch the ECC counters"),
    94: ("contained memory error", "Restart the job; reset the GPU when it is free"),
    121: ("corrected error on the link to the CPU (C2C)", _NONE),
    137: ("NVLink privilege error", _NONE),
    **dict.fromkeys(range(144, 151), ("NVLink error", "Decode it with NVIDIA's Xid catalogue: some are fatal")),
    **dict.fromkeys((37, 38, 44, 66, 67, 93, 106, 107, 141, 152, 153, 157, 160, 161), ("informational", _NONE)),
    154: ("the driver names the recovery that another Xid needs", "Do what the line says"),
}


def explained(xids: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """What `workers.xids.scan` found, with `meaning`, `action` and `unfit`; the unfit first."""
    rows = []
    for xid in xids:
        code = xid["xid"]
        meaning, action = (
            _UNFIT.get(code) or _FIT.get(code) or ("not known here", "Look it up in NVIDIA's Xid catalogue")
        )
        unfit = code in _UNFIT
        if code == 154 and (asked := re.search(r"to 0x[1-9a-f] \((.*)\)", xid["text"])):
            action, unfit = REBOOT if "Reboot" in asked[1] else RESET, True
        rows.append({**xid, "meaning": meaning, "action": action, "unfit": unfit})
    return sorted(rows, key=lambda row: not row["unfit"])


def in_diagnosis(diagnosis: Diagnosis) -> list[dict[str, Any]]:
    """The Xids among a job's events and evidence, each with the log that it is in."""
    by_source: dict[str, dict[int | None, str]] = {}
    quoted = [(line.source, line.line, line.text) for finding in diagnosis.findings for line in finding.evidence]
    for source, number, text in (*((e.source, e.line, e.text) for e in diagnosis.events), *quoted):
        by_source.setdefault(source, {})[number] = text
    return explained({**xid, "source": source} for source, lines in by_source.items() for xid in scan(lines.values()))
