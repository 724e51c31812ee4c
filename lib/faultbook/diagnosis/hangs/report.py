"""Turn a judgement into a finding: the three answers, the data of the pictures, the evidence and the advice."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from faultbook.causes.catalogue import load_catalogue
from faultbook.classes.collectives import settings
from faultbook.diagnosis import user_code
from faultbook.diagnosis.hangs.verdicts import (
    NEED_EVERY_RANK,
    Judgement,
    LogContext,
    Standoff,
    call_text,
    finished_by_few,
    is_like_a_barrier,
    place_text,
    subject,
    where_held,
)
from faultbook.records.base import Fix
from faultbook.records.diagnosis import (
    AlikeRanks,
    CallStack,
    CallState,
    CodeLine,
    Event,
    Evidence,
    Finding,
    Hang,
    JobFacts,
    Wait,
)
from faultbook.records.dumps import Dump
from faultbook.units import capitalised, duration_text, ranks_text, rate_text, size_text

Helps = Literal["yes", "no", "unknown"]

_SLOWEST_LINK = 10e6  # bytes a second: a tenth of gigabit Ethernet
_FROZEN = (
    "NCCL passes data round a ring. When a rank freezes, its neighbour never finishes the call, and the others stop "
    "in the next. The frozen rank's watchdog stands still too, so it reports nothing."
)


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
        return f"Undecided: either {absent} got held up, or {waiting} made a call too many."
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
    return judgement.verdict == "absent" and not context.exited.keys().isdisjoint(judgement.ranks)


def is_frozen(judgement: Judgement, context: LogContext) -> bool:
    is_silent = judgement.by_silence and bool(judgement.ranks and judgement.standoff.passed)
    call = judgement.standoff.call()
    had_entered = call is not None and call.op in NEED_EVERY_RANK  # or no other rank could have finished it
    return is_silent and had_entered and context.killed.issuperset(judgement.ranks)


def doing(judgement: Judgement, context: LogContext, stacks: Sequence[CallStack]) -> str:
    """Empty if nothing here shows it. A traceback still may: see `user_code.add_to`."""
    standoff, activity = judgement.standoff, context.activity
    if has_exited(judgement, context):
        return "Nothing: it had ended, and no launcher says that it failed."
    if is_frozen(judgement, context):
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


_BEFORE, _AFTER = 4, 2
_MOST_WAITS = 64
_FRAME = re.compile(r"#(\d{1,3}) (\S+) from (.+:\d+)\s*$")


def _cell(standoff: Standoff, rank: int, seq: int | None, odd: set[int]) -> tuple[CallState, str]:
    lane = standoff.lanes.get(rank)
    if seq == standoff.seq and rank in standoff.entered:
        call = standoff.entered[rank]
        state: CallState = "finished" if standoff.over else "waiting"
        state = "different" if rank in odd else "late" if rank in standoff.late else state
        return state, call_text(call) if call else ""
    if not lane or seq is None:
        if rank in standoff.behind and (seq or 0) >= (standoff.seq or 0):
            return "absent", ""
        return "finished" if rank in standoff.passed and seq == standoff.seq else "unknown", ""
    call = lane.call(seq)
    if seq > lane.last:
        return "absent", ""
    hidden = lane.hides_timeouts and not standoff.over and seq > (standoff.seq or 0)
    return "finished" if seq <= lane.finished and not hidden else "waiting", call_text(call) if call else ""


def grid(standoff: Standoff) -> tuple[list[int | None], list[AlikeRanks]]:
    seqs: list[int | None] = [standoff.seq]
    if standoff.seq is not None and standoff.lanes:
        last = max(lane.last for lane in standoff.lanes.values())
        before = _BEFORE if standoff.basis == "dumps" else 1
        seqs = list(range(max(standoff.seq - before, min(standoff.seq, 1)), min(standoff.seq + _AFTER, last) + 1))
    sides = standoff.sides()
    tie = len(sides) > 1 and len(sides[0][1]) == len(sides[1][1])
    odd = {rank for _, ranks in sides[0 if tie else 1 :] for rank in ranks}
    alike: defaultdict[tuple[tuple[CallState, str], ...], list[int]] = defaultdict(list)
    for rank in sorted({*standoff.entered, *standoff.behind, *standoff.passed, *standoff.silent, *standoff.forgotten}):
        alike[tuple(_cell(standoff, rank, seq, odd) for seq in seqs)].append(rank)
    return seqs, [AlikeRanks(ranks, [s for s, _ in cells], [c for _, c in cells]) for cells, ranks in alike.items()]


def waits(judgement: Judgement, standoffs: Sequence[Standoff]) -> list[Wait]:
    """The root's wait first."""
    root = judgement.standoff
    found = []
    if judgement.missing and judgement.verdict != "stuck" and len(root.sides()) < 2:
        ranks = sorted(set(root.entered) - set(judgement.missing))
        awaited = set(judgement.missing) & (root.behind | root.silent | root.entered.keys()) | root.behind
        found.append(Wait(ranks, place_text(root), sorted(awaited)))
    elif not root.over:
        found.append(Wait(sorted(root.entered), place_text(root, with_call=len(root.sides()) < 2), []))
    held = {rank for standoff in standoffs for rank in standoff.entered}
    for standoff in standoffs:
        if standoff is not root and not standoff.over and (standoff.whole or standoff.behind or standoff.silent):
            awaited = standoff.behind | (standoff.silent & held)
            if judgement.verdict == "deadlock" and not awaited:
                awaited = standoff.entered.keys() & set(judgement.entered)
            found.append(Wait(sorted(standoff.entered.keys() - awaited), place_text(standoff), sorted(awaited)))
    return [wait for wait in found if wait.ranks][:_MOST_WAITS]


def _last_stack(dump: Dump) -> CallStack | None:
    issues = [
        (issue, f"#{seq}, {call_text(lane.call(seq))}")
        for lane in dump.lanes.values()
        for seq, issue in lane.issues.items()
    ]
    issues += [(transfer.issue, call_text(transfer.call)) for transfer in dump.transfers]
    issue, call = max(issues, key=lambda pair: pair[0].order, default=(None, ""))
    if not (issue and issue.frames):
        return None
    is_over = not any(transfer.issue is issue for transfer in dump.transfers)
    return CallStack(dump.rank, f"its last call, {call}", list(issue.frames), at_fault=True, finished=is_over)


def printed_stacks(judgement: Judgement, printed: Sequence[Event]) -> list[CallStack]:
    """With the recorder on, each watchdog prints the stack of the call that it gave up on."""
    found = []
    for at, line in enumerate(printed):
        if "Stack trace of the failed collective:" in line.text and line.rank is not None:
            frames: list[str] = []
            for later in printed[at + 1 : at + 60]:
                if (match := _FRAME.search(later.text)) and int(match[1]) == len(frames):
                    frames.append(f"{match[3]} in {match[2]}")
                elif frames:
                    break
            call = call_text(judgement.standoff.entered.get(line.rank))
            found += [CallStack(line.rank, call, frames, line.rank in judgement.ranks)] if frames else []
    return sorted(found, key=lambda stack: not stack.at_fault)


def stacks(judgement: Judgement, dumps: Sequence[Dump]) -> list[CallStack]:
    """Of one rank at fault, and of one that waited, to compare."""
    standoff, by_rank = judgement.standoff, {dump.rank: dump for dump in dumps}
    suspects = sorted(judgement.ranks or judgement.missing)
    if not suspects and judgement.verdict == "mismatch":
        suspects = standoff.sides()[-1][1]
    found = []
    for rank in (*suspects[:1], *sorted(standoff.entered.keys() - set(suspects))[:1]):
        issue = standoff.issues.get(rank)
        if issue and issue.frames:
            stack: CallStack | None = CallStack(rank, call_text(standoff.entered[rank]), list(issue.frames), False)
        else:
            stack = _last_stack(by_rank[rank]) if rank in by_rank and rank in suspects else None
        if stack:
            stack.at_fault = rank in judgement.ranks
            found.append(stack)
    return found


_MOST_QUOTED = 6


class HangInputs(Struct):
    """All that was given, beside the standoffs."""

    context: LogContext
    dumps: Sequence[Dump]
    facts: JobFacts
    printed: Sequence[Event]
    ranks_seen: set[int]  # on any line of the log


def evidence(judgement: Judgement) -> list[Evidence]:
    """The lines of two ranks at fault, then those of two that waited."""
    by_rank, entered = judgement.standoff.evidence, judgement.standoff.entered
    first = sorted(by_rank.keys() & set(judgement.ranks or judgement.missing))[:2]
    if not first and judgement.verdict == "mismatch":
        first = [rank for _, ranks in judgement.standoff.sides()[:2] for rank in ranks[:1] if rank in by_rank]
    others = sorted(by_rank.keys() - set(first), key=lambda rank: (rank in judgement.ranks, rank not in entered, rank))
    lines = [line for rank in (*first, *others[:2]) for line in by_rank[rank][:2]]
    return list({(line.source, line.line, line.text): line for line in lines}.values())[:_MOST_QUOTED]


def _code(judgement: Judgement, standoffs: Sequence[Standoff], printed: Sequence[Event]) -> list[CodeLine]:
    """Where each rank waits. A rank that waits in no call has no line: it has left its last one."""
    root = judgement.standoff
    stacks: dict[int, Sequence[str]] = {stack.rank: stack.frames for stack in printed_stacks(judgement, printed)}
    for rank, places in where_held([standoff for standoff in standoffs if not standoff.over]).items():
        if issue := (root if root in places else places[0]).issues.get(rank):
            stacks[rank] = issue.frames or stacks.get(rank, ())
    if root.over:
        stacks = {rank: issue.frames for rank, issue in root.issues.items()}
    frames = {rank: frame for rank, stack in stacks.items() if (frame := user_code.innermost(stack))}
    return user_code.grouped(frames.items(), judgement.ranks)


def _cause(judgement: Judgement) -> str:
    standoff = judgement.standoff
    if judgement.verdict == "deadlock":  # by a skipped call, or by calls in another order
        skipped = judgement.ranks and set(judgement.missing) <= standoff.behind | standoff.silent
        return "collective.absent_rank" if skipped else "collective.mismatch"
    if judgement.verdict in ("absent", "alone", "late"):
        return "collective.absent_rank"
    return "collective.mismatch" if judgement.verdict == "mismatch" else "collective.timeout"


def _hang(judgement: Judgement, standoffs: Sequence[Standoff], inputs: HangInputs) -> Hang:
    standoff, call, activity = judgement.standoff, judgement.standoff.call(), inputs.context.activity
    if judgement.verdict == "alone":
        call = standoff.entered.get(min(judgement.entered)) or call
    hang = Hang(verdict=judgement.verdict, group=standoff.group, seq=standoff.seq, timeout_s=standoff.timeout_s)
    hang.op, hang.silent = call.op if call else None, sorted(standoff.silent | standoff.forgotten)
    if call and (sizes := call.byte_range()):
        hang.bytes_low, hang.bytes_high = sizes
        hang.explaining_bytes_per_s = hang.bytes_high / hang.timeout_s if hang.timeout_s else None
    hang.seqs, hang.rows = grid(standoff)
    hang.waits = waits(judgement, standoffs)
    hang.stacks = stacks(judgement, inputs.dumps) or printed_stacks(judgement, inputs.printed)[:1]
    hang.printed = [f"{line.source}:{line.line}: {line.text.strip()[:300]}" for line in activity.lines]
    hang.who = who(judgement, inputs.context)
    hang.doing = doing(judgement, inputs.context, hang.stacks)
    return hang


def _lone_rank(judgement: Judgement, context: LogContext) -> str:
    """What sets the one rank at fault apart, where that chooses the first fix."""
    if is_frozen(judgement, context):
        return "frozen"
    if len(judgement.ranks) != 1 or judgement.by_silence or context.activity.task:
        return ""
    if 0 not in judgement.ranks:
        return judgement.verdict
    return "awaited" if judgement.verdict == "absent" and is_like_a_barrier(judgement.standoff.call(), context) else ""


def hang_finding(judgement: Judgement, standoffs: Sequence[Standoff], inputs: HangInputs) -> Finding:
    standoff, hang = judgement.standoff, _hang(judgement, standoffs, inputs)
    helps, hang.more_time, hang.suggested_timeout_s = more_time(judgement, inputs.context, hang)
    found = load_catalogue()[_cause(judgement)].finding(
        judgement.confidence,
        summary(judgement, inputs.context),
        ranks=sorted(judgement.ranks),
        entered=sorted(judgement.entered),
        missing=sorted(judgement.missing),
        evidence=evidence(judgement),
        longer_timeout_helps=helps,
        hang=hang,
        code=_code(judgement, standoffs, inputs.printed),
    )
    if judgement.verdict == "alone":
        found.title = f"A call to {hang.op or 'a collective'} that the other ranks never made"
    if judgement.verdict == "mismatch" and judgement.ranks and (odd := standoff.entered[min(judgement.ranks)]):
        found.details["odd_call"] = odd.op
    if judgement.verdict == "mismatch" and len({call.op for call in standoff.entered.values() if call}) == 1:
        found.details["calls_differ_in"] = "tensors"
    if judgement.verdict == "absent" and inputs.context.activity.task == "evaluating":
        found.details["activity"] = "evaluating"
    if judgement.verdict == "alone" and standoff.ranks_in("saving"):
        found.title, found.details["stuck_in"] = "A save that the other ranks never began", "saving"
    if has_exited(judgement, inputs.context):
        found.details["left_with"] = 0
        found.evidence[1:1] = list(inputs.context.exited.values())[:1]
    elif lone := _lone_rank(judgement, inputs.context):
        found.details["lone_rank"] = lone
    if is_frozen(judgement, inputs.context):
        found.title, found.explanation, found.confirm = "A rank froze within a collective", _FROZEN, ""
        found.fixes, found.futile = [fix for fix in found.fixes if fix.when.get("lone_rank") == "frozen"], []
    if inputs.dumps:
        found.fixes = [fix for fix in found.fixes if fix.id != "record-calls"]
    if judgement.verdict == "deadlock" and hang.op in ("send", "recv"):
        found.details["odd_call"] = hang.op
    if inputs.context.activity.skipped:
        found.details["skipped"] = "batch"
    if inputs.context.activity.erred:
        found.details["before_wait"] = "error"
    if judgement.verdict == "stuck" and finished_by_few(standoff):
        found.details["finished_by"] = "few"
    if judgement.verdict == "stuck" and judgement.ranks:
        text = f"Check the GPU of {ranks_text(judgement.ranks)} on its host, and the kernel's log for an Xid."
        found.fixes.insert(0, Fix(text, "faultbook probe gpu"))
    if hang.suggested_timeout_s:
        found.fixes.insert(0, settings.timeout_fix(inputs.facts.get("framework"), hang.suggested_timeout_s))
        found.fixes = [fix for fix in found.fixes if fix.id != "longer-timeout"]
        found.futile = [fix for fix in found.futile if fix.id != "no-longer-timeout"]
    elif not inputs.dumps and (judgement.by_silence or judgement.verdict in ("unclear", "stuck")):
        ahead = next((at for at, fix in enumerate(found.fixes) if fix.id == "prepare-first"), 1)
        at = len(found.fixes) if judgement.by_silence else ahead
        found.fixes.insert(at, settings.recorder_fix(inputs.facts.get("torch_version"), inputs.context.on_gloo))
    if judgement.verdict == "stuck" and judgement.ranks and standoff.silent:
        quiet = ranks_text(standoff.silent)
        found.notes.append(
            f"Look at {quiet} too, which left no dump: a rank that freezes in a call holds up its neighbour."
        )
    if standoff.over:
        found.notes.append("These calls ran to their end, so they may have exchanged wrong numbers without an error.")
    elif standoff.basis == "dumps" and not inputs.context.timed_out and judgement.verdict not in ("mismatch", "late"):
        found.notes.append("This assumes that the job hung: dumps taken while a job runs show ranks waiting too.")
    return found
