"""Turn a judgement into a finding: the data of the pictures, the evidence and the advice."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from faultbook.causes.catalogue import load_catalogue
from faultbook.classes.collectives import settings
from faultbook.diagnosis import user_code
from faultbook.diagnosis.hangs.answers import doing, has_exited, more_time, summary, who
from faultbook.diagnosis.hangs.verdicts import (
    Judgement,
    LogContext,
    Standoff,
    call_text,
    finished_by_few,
    is_like_a_barrier,
    place_text,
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
from faultbook.units import ranks_text

_BEFORE, _AFTER = 4, 2
_MOST_WAITS = 64
_FROZEN = (
    "NCCL passes data round a ring. When a rank freezes, its neighbour never finishes the call, and the others stop "
    "in the next. The frozen rank's watchdog stands still too, so it reports nothing."
)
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
    if judgement.frozen:
        return "frozen"
    is_a_guess = judgement.by_silence and not (context.idle_ranks_are_silent and judgement.verdict == "absent")
    if len(judgement.ranks) != 1 or is_a_guess or context.activity.task:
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
    if judgement.frozen:
        found.title, found.explanation, found.confirm = "A rank froze within a collective", _FROZEN, ""
        found.fixes, found.futile = [fix for fix in found.fixes if fix.when.get("lone_rank") == "frozen"], []
    if inputs.dumps:
        found.fixes = [fix for fix in found.fixes if fix.id not in ("record-calls", "read-dumps")]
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
    elif inputs.context.idle_ranks_are_silent and (judgement.by_silence or judgement.verdict == "unclear"):
        found.fixes.append(settings.TRACE_FIX)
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
