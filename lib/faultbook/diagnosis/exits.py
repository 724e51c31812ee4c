"""Decode the exit codes and signals that launchers report."""

from math import inf

import msgspec

from faultbook.inputs.clues import Clue
from faultbook.records.diagnosis import Confidence, Role

# Linux's numbers, whatever machine reads the log.
_SIGNALS = {1: "HUP", 2: "INT", 3: "QUIT", 4: "ILL", 6: "ABRT", 7: "BUS", 8: "FPE", 9: "KILL", 11: "SEGV", 15: "TERM"}
_DESCRIPTIONS = {
    "Hangup": "HUP",
    "Interrupt": "INT",
    "Illegal instruction": "ILL",
    "Aborted": "ABRT",
    "Bus error": "BUS",
    "Floating point exception": "FPE",
    "Killed": "KILL",
    "Segmentation fault": "SEGV",
    "Terminated": "TERM",
}
_WINDOWS = {0xC0000005: "SEGV", 0xC00000FD: "SEGV", 0xC0000374: "SEGV", 0xC0000409: "ABRT", 0xC000001D: "ILL"}
_OUTSIDE = "a request to stop. If no other node failed first, it came from a scheduler or a person"
_MEANINGS: dict[str, tuple[str, Role, Confidence, str]] = {
    "BUS": (
        "shm.exhausted",
        "cause",
        "likely",
        "which is what writing to a full /dev/shm does to it",
    ),
    "KILL": ("memory.host_oom", "cause", "possible", "most often from the kernel's out-of-memory killer"),
    "SEGV": ("app.crash", "cause", "likely", "an invalid memory access in native code"),
    "ILL": ("app.crash", "cause", "likely", "an instruction that this processor does not have"),
    "FPE": ("app.crash", "cause", "likely", "an integer division by zero or the like in native code"),
    "ABRT": ("app.crash", "hint", "possible", "which native code raises after it prints a fatal error"),
    "TERM": ("job.killed", "hint", "possible", _OUTSIDE),
    "HUP": ("job.killed", "cause", "likely", "which a process gets when its terminal closes"),
    "INT": ("job.killed", "cause", "likely", "as from Ctrl-C"),
    "QUIT": ("job.killed", "hint", "possible", _OUTSIDE),
}
_OF_A_SHELL = {
    "124": ("job.killed", "`timeout` says that it stopped a command"),
    "126": ("launch.config", "a shell says that a command may not be executed"),
    "127": ("launch.config", "a shell says that it did not find a command, or a library that the command needs"),
}
_ENDINGS = ("code", "signal", "exited")  # a report of an exit has one of these fields
DECODED = "signal"


def is_exit(clue: Clue) -> bool:
    return clue.kind in ("launcher", "exit", "last_line") and not clue.fields.keys().isdisjoint(_ENDINGS)


def signal_name(text: str) -> str:
    """`HUP` for `1`, `Hangup`, `SIGHUP` and `Signals.SIGHUP`."""
    number = int(text) if text.isdecimal() and len(text) < 4 else 0
    return _SIGNALS.get(number) or _DESCRIPTIONS.get(text) or text.rpartition("SIG")[2]


def signal_of(clue: Clue) -> str | None:
    """Python reports signal n as -n and shells as 128+n. A launcher that passes -n to exit makes it 256-n."""
    if name := clue.fields.get("signal"):
        return signal_name(name)
    code = int(clue.fields.get("code", 0))
    if code in _WINDOWS or code + 2**32 in _WINDOWS:
        return _WINDOWS[code % 2**32]
    return _SIGNALS.get(-code) or _SIGNALS.get(code - 128) or (_SIGNALS.get(256 - code) if 245 <= code <= 250 else None)


def is_plain_status(clue: Clue) -> bool:
    """The process gave this status itself, and no signal ended it."""
    return 0 < int(clue.fields.get("code", 0)) < 128


def is_own_death(clue: Clue) -> bool:
    """A process that only misses another is sent SIGTERM, aborts or exits."""
    return is_exit(clue) and signal_of(clue) in ("KILL", "SEGV", "BUS")


def without_sruns_kills(clues: list[Clue]) -> list[Clue]:
    """Once srun has said that it ends a step, `Killed` is its own doing and not the out-of-memory killer's."""
    aborted = {c.source: c.number for c in reversed(clues) if c.marks == "clean_up" and c.launcher == "srun"}
    return [
        clue
        for clue in clues
        if not (clue.launcher == "srun" and clue.number > aborted.get(clue.source, inf) and signal_of(clue) == "KILL")
    ]


def own_exits(clues: list[Clue]) -> list[Clue]:
    """The exits of processes that ended by themselves, rather than in the launcher's clean-up."""
    closed = {(clue.source, clue.pid) for clue in clues if clue.marks == "clean_up" and clue.pid}
    exits = [clue for clue in without_sruns_kills(clues) if is_exit(clue)]
    first = next(iter(exits), None)
    if first and first.marks == "table_row":  # the log begins within torchrun's table, which lists the first exit last
        first = next((clue for clue in exits if "root" in clue.fields), first)
    first_signal = first and signal_of(first)

    def is_clean_up(clue: Clue) -> bool:
        if (clue.source, clue.pid) in closed and clue.marks != "agent_failure":
            return signal_of(clue) in ("TERM", "KILL", "INT", "HUP")
        stops = ("TERM",) if clue.launcher == "torchrun" else ("TERM", "KILL")
        return signal_of(clue) in stops and first_signal != signal_of(clue)

    return [clue for clue in exits if not is_clean_up(clue)]


def decoded(exits: list[Clue]) -> list[Clue]:
    """For each death by signal, and each of a shell's own codes, a clue to the cause that it suggests."""
    clues = []
    for clue in exits:
        if (signal := signal_of(clue)) in _MEANINGS:
            cause, role, confidence, meaning = _MEANINGS[signal]
            code = f" (exit code {clue.fields['code']})" if "code" in clue.fields else ""
            summary = f"A process died of SIG{signal}{code}, {meaning}."
            fields = clue.fields | {"signal": f"SIG{signal}"}
            changes = {"cause": cause, "role": role, "confidence": confidence, "summary": summary, "fields": fields}
            clues.append(msgspec.structs.replace(clue, signature=DECODED, **changes))
        elif (code := clue.fields.get("code", "")) in _OF_A_SHELL:
            cause, meaning = _OF_A_SHELL[code]
            summary = f"Exit code {code} is how {meaning}."
            role = "cause" if clue.kind == "launcher" and cause == "launch.config" else "hint"
            changes = {"cause": cause, "role": role, "confidence": "possible", "summary": summary}
            clues.append(msgspec.structs.replace(clue, **changes))
    return clues
