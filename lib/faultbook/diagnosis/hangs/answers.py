"""A judgement in words: its summary, which rank, doing what, and whether more time would help."""

from collections.abc import Sequence
from typing import Literal

from faultbook.classes.collectives import settings
from faultbook.diagnosis import user_code
from faultbook.diagnosis.hangs.verdicts import (
    Judgement,
    LogContext,
    call_text,
    finished_by_few,
    place_text,
    subject,
)
from faultbook.records.diagnosis import CallStack, Hang
from faultbook.units import capitalised, duration_text, ranks_text, rate_text, size_text

Helps = Literal["yes", "no", "unknown"]

_SLOWEST_LINK = 10e6  # bytes a second: a tenth of gigabit Ethernet


def _likewise(judgement: Judgement, here: set[int]) -> str:
    """The ranks at fault beyond the root's group."""
    others = set(judgement.ranks) - here
    return f" The same goes for {ranks_text(others)}, in another group." if others else ""


def summary(judgement: Judgement, context: LogContext) -> str:
    standoff, place = judgement.standoff, place_text(judgement.standoff)
    entered, missing = subject(judgement.entered), ranks_text(judgement.missing)
    waited = f" for {duration_text(standoff.timeout_s)}" if standoff.timeout_s and standoff.basis != "dumps" else ""
    match judgement.verdict:
        case "absent" if has_exited(judgement, context):
            return f"{entered} waited{waited} in {place} for {missing}, which had left the program."
        case "absent" if judgement.frozen:
            stuck, passed = ranks_text(standoff.entered), ranks_text(standoff.passed)
            return f"{subject(judgement.missing)} fell silent in {place}, which {passed} finished and {stuck} did not."
        case "absent" | "alone" if judgement.by_silence:
            word = "no dump" if standoff.basis == "dumps" else "no timeout"
            waiting = f"Only {ranks_text(judgement.entered)}" if judgement.verdict == "alone" else entered
            return f"{waiting} waited{waited} in {place}, and there is {word} from {missing}."
        case "absent":
            waiting = ranks_text(judgement.entered) if judgement.entered else "other ranks"
            here = set(judgement.missing) & standoff.behind or set(judgement.missing)
            return f"{subject(here)} never entered {place}, where {waiting} waited.{_likewise(judgement, here)}"
        case "alone" if standoff.ranks_in("saving"):
            return f"Only {ranks_text(judgement.entered)} began to save or gather weights: {missing} never did."
        case "alone" if len(standoff.sides()) > 1:
            call = call_text(standoff.entered[min(judgement.entered)])
            return f"Only {ranks_text(judgement.entered)} called {call}, while {missing} waited in a barrier."
        case "alone":
            return f"Only {ranks_text(judgement.entered)} called {place}: {missing} never did."
        case "late" if not any(standoff.late.values()):
            return f"{entered} gave up on {place}, and {missing} then found its peers gone."
        case "late":
            lateness = duration_text(max(standoff.late.values()))
            return f"{subject(judgement.missing)} reached {place} {lateness} after {ranks_text(judgement.entered)}."
        case "mismatch":
            calls = [f"{ranks_text(ranks)} called {call_text(call)}" for call, ranks in reversed(standoff.sides()[:3])]
            where = "" if standoff.seq is None else f"As {place_text(standoff, with_call=False)}, "
            return capitalised(f"{where}{', but '.join(calls)}.")
        case "deadlock":
            return f"{entered} waited in {place} for {missing}, which waited in another call: a deadlock."
        case "stuck":
            here, passed = set(standoff.entered), ranks_text(standoff.passed)
            return f"{subject(here)} never finished {place}, although {passed} did.{_likewise(judgement, here)}"
        case "all_entered":
            return f"All {len(judgement.entered):,} ranks made the same {place}, and none finished it."
    place = f"different calls, such as {place}" if standoff.varied else place
    return f"{entered} waited{waited} in {place}, and nothing shows for whom."


def who(judgement: Judgement, context: LogContext) -> str:
    standoff, ranks = judgement.standoff, subject(judgement.ranks)
    if judgement.verdict == "all_entered":
        return "None: every rank made the same call, so look at the network and the GPUs."
    if judgement.verdict == "unclear" and context.filtered and standoff.basis == "log":
        return "Unknown. The launcher was told to show the output of only some ranks."
    if judgement.verdict == "unclear":
        quiet = standoff.silent | standoff.forgotten
        rest = f" There is no report from {ranks_text(quiet)}: the rank at fault may be among them." if quiet else ""
        return f"Unknown. A rank that reports a timeout is usually one that waited.{rest}"
    if not judgement.ranks and judgement.verdict == "absent":
        absent, waiting = ranks_text(judgement.missing), ranks_text(judgement.entered)
        fault = "left too soon" if has_exited(judgement, context) else "got held up"
        return f"Undecided: either {absent} {fault}, or {waiting} made a call too many."
    if not judgement.ranks:
        sides = [ranks for _, ranks in standoff.sides()] if judgement.verdict == "mismatch" else []
        sides = sides or [list(standoff.entered), list(judgement.missing or standoff.passed)]
        return f"Undecided between {' and '.join(ranks_text(side) for side in sides[:2])}."
    if judgement.by_silence and not has_exited(judgement, context):
        return f"{ranks}, {'probably' if judgement.confidence == 'likely' else 'possibly'}: this rests on silence."
    lane = standoff.lanes.get(min(judgement.ranks))
    if len(judgement.ranks) == 1 and lane and 0 < lane.last < (standoff.seq or 0):
        return f"{ranks}, whose last call in this group was #{lane.last}."
    return f"{ranks}."


def has_exited(judgement: Judgement, context: LogContext) -> bool:
    return judgement.verdict == "absent" and not context.exited.keys().isdisjoint(judgement.ranks or judgement.missing)


def doing(judgement: Judgement, context: LogContext, stacks: Sequence[CallStack]) -> str:
    """Empty if nothing here shows it. A traceback still may: see `user_code.add_to`."""
    standoff, activity = judgement.standoff, context.activity
    if has_exited(judgement, context):
        return "Nothing: it had ended, and no launcher says that it failed."
    if judgement.frozen:
        return "Nothing: it froze within that call, and needed SIGKILL. It was stopped, or stuck in the kernel."
    odd = next((call for rank in judgement.ranks if (call := standoff.entered.get(rank))), None)
    if activity.moving:
        return f"{(activity.task or 'Working').capitalize()}: a progress bar kept moving while the others waited."
    hint = f" The job's last output shows it {activity.task}." if activity.task else ""
    if judgement.verdict in ("alone", "mismatch") and odd:
        others = "which needs every rank" if judgement.by_silence else "which the others did not call"
        return f"Calling {call_text(odd)}, {others}.{hint}"
    if judgement.verdict == "deadlock" and (call := standoff.call()) and call.op in ("send", "recv"):
        return f"Waiting in a call of its own, ahead of the one that would answer this {call.op}.{hint}"
    if judgement.verdict == "deadlock":
        return f"Waiting in another group: it skipped this call, or used its groups in another order.{hint}"
    if judgement.verdict == "stuck" and judgement.ranks:
        return "Waiting for its own GPU, which never finished the call: a GPU fault, or an earlier kernel that hangs."
    if judgement.verdict == "stuck" and finished_by_few(standoff):
        smaller = f"{ranks_text(standoff.passed)} passed a smaller tensor"
        return f"Waiting in {call_text(standoff.call())}: either {smaller}, or a link stalled."
    if judgement.verdict in ("all_entered", "stuck"):
        return f"Waiting in {call_text(standoff.call())}: a link or a GPU stalled, or a kernel before it never ended."
    if judgement.verdict == "mismatch":
        calls = [f"{ranks_text(ranks)} in {call_text(call)}" for call, ranks in standoff.sides()[:3]]
        return f"{'Making' if standoff.over else 'Waiting in'} different calls: {', '.join(calls)}.{hint}"
    if last := next((stack for stack in stacks if stack.at_fault and stack.finished), None):
        frame = user_code.innermost(last.frames)
        place = f", which it made at `{frame[0]}:{frame[1]}`" if frame else ""
        return f"Something after its last call{place}. The recorder does not see how far it got.{hint}"
    return hint.strip()


def _bandwidth(hang: Hang) -> str:
    if not (hang.explaining_bytes_per_s and hang.bytes_low and hang.bytes_high and hang.timeout_s):
        return ""
    size = " to ".join(dict.fromkeys(map(size_text, (hang.bytes_low, hang.bytes_high))))
    if hang.explaining_bytes_per_s < 1000:
        return f" It is not bandwidth: the call moves {size}."
    opening = "It is not bandwidth" if hang.explaining_bytes_per_s < _SLOWEST_LINK else "Bandwidth may matter"
    rate = rate_text(hang.explaining_bytes_per_s)
    return f" {opening}: {size} would take {duration_text(hang.timeout_s)} only on a link slower than {rate}."


def more_time(judgement: Judgement, context: LogContext, hang: Hang) -> tuple[Helps, str, int | None]:
    """Whether a longer timeout helps, why, and the timeout to set if it does."""
    verdict, bandwidth, activity = judgement.verdict, _bandwidth(hang), context.activity
    if has_exited(judgement, context):
        return "no", "No: the rank was gone.", None
    if verdict == "late" and not any(judgement.standoff.late.values()):
        return "unknown", "Probably, if that rank was only late: the log has no clock to show by how much.", None
    if verdict == "late":
        lateness = max(judgement.standoff.late.values())
        return "yes", f"Yes: the call was only made late, by {duration_text(lateness)}.", settings.timeout_for(lateness)
    if len(judgement.standoff.sides()) > 1:
        return "no", "No, and nor would more bandwidth: calls that differ can never pair up.", None
    if verdict == "deadlock":
        return "no", "No, and nor would more bandwidth: each side waits for the other.", None
    if verdict == "absent" and activity.moving and activity.task and hang.timeout_s:
        if not activity.needs_s:
            text = "Yes: the work was still advancing, although its bar does not say how long it needs."
            return "yes", text + bandwidth, settings.timeout_for(2 * hang.timeout_s)
        text = f"Yes: by its own estimate the work needs {duration_text(activity.needs_s)}."
        return "yes", text + bandwidth, settings.timeout_for(max(activity.needs_s, hang.timeout_s))
    if verdict in ("all_entered", "stuck") and (hang.explaining_bytes_per_s or _SLOWEST_LINK) < _SLOWEST_LINK:
        return "no", f"No: the call has stalled, and is not merely slow.{bandwidth}", None
    if verdict == "absent" and activity.task:
        return "unknown", f"Only if that rank was still {activity.task}, as the last output suggests.{bandwidth}", None
    if verdict == "alone":
        return "unknown", f"Unlikely: only if the other ranks were merely late.{bandwidth}", None
    return "unknown", f"Only if a rank was merely slow, and nothing here shows that.{bandwidth}", None
