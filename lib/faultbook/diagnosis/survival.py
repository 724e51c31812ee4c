"""Set aside what the job survived, and exceptions that only wrap another error."""

from collections import defaultdict
from itertools import pairwise

from faultbook.inputs.clues import Clue
from faultbook.inputs.meaning import CUT_OFF, EXCEPTION, STEPS_TO_SURVIVE, was_caught
from faultbook.inputs.reader import START, Ending

_CHAIN_LINES = 400
# Raised in the ordinary course of polling, so they often open a chain that is about something else.
_POLLING = ("Empty", "StopIteration", "TimeoutError")
_FINAL = ("gpu.hardware", "job.killed", "app.crash")
# These keep training from starting, so training after them shows that a fallback worked.
_AT_START = ("gpu.driver", "network.interface", "network.p2p", "rendezvous.port_in_use")


def _survived(clue: Clue, ending: Ending, *, supervised: bool) -> bool:
    """`supervised`: a launcher started the job, and has reported no failure."""
    if clue.raised and clue.raised.ignored and clue.cause in (None, EXCEPTION.cause):
        return True
    steps = sum(line > clue.last_line for line in ending.progress)
    completed = ending.completion > clue.last_line
    clue.went_on = clue.went_on or steps >= STEPS_TO_SURVIVE or completed
    if clue.handled:
        return clue.went_on or steps > 0
    # torchrun's --tee copies each rank's lines in its own time, so the last line need not come last.
    outlived = steps >= STEPS_TO_SURVIVE or (supervised and (steps or ending.completion))
    if outlived and was_caught(clue) and clue.catchable:
        return True
    if supervised and steps and completed and clue.cause not in _FINAL:
        return True
    # Output is buffered, a bar is redrawn as it closes, and other ranks carry on for a while.
    # So mere progress refutes only a doubtful line.
    beheaded = clue.raised and clue.raised.frames and clue.raised.start is None  # so it may have been uncaught
    doubtful = clue.role != "cause" or clue.confidence == "possible" or clue.signature == EXCEPTION.id
    if doubtful or (clue.cause in _AT_START and not clue.raised):
        return completed or (steps >= STEPS_TO_SURVIVE and not beheaded)
    # A batch script says "done" whatever became of the job, so a real cause needs more.
    caught = clue.raised and clue.raised.start is not None
    return completed and bool(caught or (steps and clue.confidence != "certain")) and clue.cause not in _FINAL


def _ended_a_helper(clue: Clue, ending: Ending, supervised: set[str]) -> bool:
    """A launcher reports any rank's death, so a traceback in a job that it let finish was not a rank's last."""
    unprefixed = clue.raised and clue.rank is None and clue.kind != "launcher"
    finished = ending.completion > clue.last_line and any(line > clue.last_line for line in ending.progress)
    return bool(unprefixed and finished and clue.source in supervised)


def signs_of_failure(clues: list[Clue], endings: dict[str, Ending]) -> list[Clue]:
    """The clues that show that the job failed. Empty for a healthy job."""
    signs = [clue for clue in clues if clue.role in ("cause", "consequence") or (clue.role == "hint" and clue.raised)]
    signs = [clue for clue in signs if clue.kind != "hang" or clue.fatal]
    supervised = {clue.source for clue in clues if clue.signature == START}
    if any(clue.fatal and not _ended_a_helper(clue, endings[clue.source], supervised) for clue in signs):
        return signs
    return [clue for clue in signs if not _survived(clue, endings[clue.source], supervised=clue.source in supervised)]


def _is_message_of(clue: Clue, exception: Clue) -> bool:
    """Some messages begin on the line after the exception's name."""
    message = exception.fields.get("message", "")
    unfinished = not message or message.endswith(":") or message.startswith("Caught ")
    return unfinished and clue.number - exception.number <= (_CHAIN_LINES if message[:7] == "Caught " else 4)


def wrappers(clues: list[Clue]) -> set[int]:
    """The `id` of each ordinary exception that adds nothing to the error next to it."""
    streams: dict[object, list[Clue]] = defaultdict(list)
    for clue in clues:
        if clue.role not in ("fact", "harmless") and (clue.raised or clue.time is None):
            streams[clue.source, None if clue.inherited else clue.rank].append(clue)
    found = set()
    for stream in streams.values():
        stream.sort(key=lambda clue: clue.number)
        for first, second in pairwise(stream):
            chained = bool(first.raised and first.raised.chained and second.number - first.number < _CHAIN_LINES)
            if first.signature == EXCEPTION.id:
                polling = chained and first.fields["exception"].endswith(_POLLING)
                replaced = chained and second.role == "cause"
                continued = _is_message_of(second, first) and second.signature != CUT_OFF.id
                if polling or replaced or (continued and _continues(second, first)):
                    found.add(id(first))
            elif chained and second.signature == EXCEPTION.id and first.role != "hint":
                found.add(id(second))
    return found


def _continues(clue: Clue, exception: Clue) -> bool:
    if clue.kind == "launcher":
        return clue.signature == "launcher.spawn.raised"
    return bool(clue.raised) == exception.fields["message"].startswith("Caught ")
