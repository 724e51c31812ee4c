"""Standoffs, to which logs and dumps both reduce: where a group stopped, and which ranks are at fault for it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from faultbook.diagnosis.hangs.activity import LastWork
from faultbook.records.diagnosis import Confidence, Evidence, HangVerdict
from faultbook.records.dumps import Call, Issue, Lane
from faultbook.units import ranks_text

Basis = Literal["dumps", "log", "report"]  # a report is a message that itself compares the ranks

_MOST_GROUPS_OF_A_RANK = 3  # tensor, data and pipeline
_FEWEST_WAITING = 3  # for the one rank that does not wait to stand out
_NEED_EVERY_RANK = ("all_reduce", "all_gather", "reduce_scatter")  # no rank finishes one before all have entered


class Standoff(Struct, kw_only=True, eq=False):
    basis: Basis
    group: str = ""  # for people; empty for the default group or an unknown one
    seq: int | None = None
    entered: dict[int, Call | None] = {}  # issued it and did not finish
    behind: set[int] = set()  # shown not to have issued it
    passed: set[int] = set()  # finished it
    silent: set[int] = set()  # members with no line or dump
    forgotten: set[int] = set()  # members whose buffer no longer reaches back to it
    late: dict[int, float] = {}  # seconds after the first rank, or 0 where the log has no clock
    whole: bool = True  # whether every member of the group is known
    routine: bool = False  # a call that every rank makes in every step, so that none entered it by mistake
    varied: bool = False  # the ranks wait in several kinds of call, as a pipeline's stages do, and one is shown
    stages: dict[int, str] = {}  # by rank: the part of training that its traceback shows
    over: bool = False  # a mismatch that ran to its end, so that nobody waits in it
    timeout_s: float | None = None
    issues: dict[int, Issue] = {}
    lanes: dict[int, Lane] = {}
    evidence: dict[int, list[Evidence]] = {}  # by rank

    def sides(self) -> list[tuple[Call, list[int]]]:
        """The different calls that ranks made here, with the ranks of each, the commonest first."""
        alike: defaultdict[Call, list[int]] = defaultdict(list)
        for rank, call in sorted(self.entered.items()):
            if call:
                alike[call.shared()].append(rank)
        found = [(self.entered[ranks[0]] or shared, ranks) for shared, ranks in alike.items()]
        return sorted(found, key=lambda side: -len(side[1]))

    def ranks_in(self, stage: str) -> set[int]:
        return {rank for rank, own in self.stages.items() if own == stage}

    def call(self) -> Call | None:
        return next((call for call, _ in self.sides()), None)


def differ(calls: Iterable[Call | None]) -> bool:
    distinct = set(calls)
    return len(distinct) > 1 and len({call.shared() for call in distinct if call}) > 1


def first_unfinished(lanes: Mapping[int, Lane]) -> int | None:
    return min((lane.finished + 1 for lane in lanes.values() if lane.finished < lane.last), default=None)


def standoff_at(seq: int, lanes: dict[int, Lane], members: Iterable[int], basis: Basis) -> Standoff:
    standoff = Standoff(basis=basis, seq=seq, lanes=lanes, silent=set(members) - lanes.keys())
    mismatched = differ(lane.call(seq) for lane in lanes.values())
    for rank, lane in lanes.items():
        if lane.last < seq:
            standoff.behind.add(rank)
        elif lane.finished < seq or lane.hides_timeouts or mismatched:
            standoff.entered[rank] = lane.call(seq)
        else:
            standoff.passed.add(rank)
        if rank in standoff.entered and seq in lane.issues:
            standoff.issues[rank] = lane.issues[seq]
    standoff.timeout_s = min((issue.timeout_s for issue in standoff.issues.values() if issue.timeout_s), default=None)
    return standoff


_DTYPES = {"Float": "float32", "Half": "float16", "Double": "float64", "Int": "int32", "Long": "int64", "Byte": "uint8"}


def call_text(call: Call | None) -> str:
    """`all_reduce of 1,024 float32`."""
    if call is None:
        return "a collective"
    dtype, count = _DTYPES.get(call.dtype, call.dtype.lower()), call.elements()
    if call.op == "barrier" or not (count or call.shape):
        return call.op
    if call.shape:
        return f"{call.op} of {call.shape} {dtype}".rstrip()
    sizes = [call.elements_in or count, call.elements_out or count]
    amount = " to ".join(f"{size:,}" for size in dict.fromkeys(sizes))
    return f"{call.op} of {amount} {dtype or ('element' if count == 1 else 'elements')}"


def place_text(standoff: Standoff, with_call: bool = True) -> str:
    """`all_reduce #212 of group 3 (tp)`."""
    call = standoff.call() if with_call else None
    name = call.op if call else "a collective" if standoff.seq is None else "collective"
    number = "" if standoff.seq is None else f" #{standoff.seq}"
    return f"{name}{number}{f' of group {standoff.group}' if standoff.group else ''}"


def subject(ranks: Collection[int]) -> str:
    """To begin a sentence."""
    return ranks_text(ranks).capitalize() if ranks else "A rank"


def group_text(name: str, description: str) -> str:
    if description == "default_pg" or name in ("", "0"):
        return ""
    return name if description in ("", "undefined") else f"{name} ({description})"


class LogContext(Struct, kw_only=True):
    """What the rest of the log adds."""

    activity: LastWork
    timed_out: bool = False  # the log reports a timeout, so the dumps are no snapshot of a healthy job
    alive: set[int] = set()  # outlived the timeout in a whole log: told to dump, or ended by the launcher
    killed: set[int] = set()  # needed SIGKILL, as a frozen process does
    exited: dict[int, Evidence] = {}  # had left before the first timeout, and torchrun lists no failure of theirs
    in_all_reduce: bool = False  # a printed stack ends in `all_reduce`, so that call is no barrier
    whole_log: bool = False  # it goes on to the launcher's report, so that a rank's silence is not a cut in the text
    other_failure: bool = False
    on_gloo: bool = False
    idle_ranks_are_silent: bool = False  # from torch 2.15, a rank that waits in no call prints and dumps nothing
    filtered: bool = False  # the launcher shows only some ranks' lines, so silence means nothing


class Judgement(Struct, kw_only=True):
    verdict: HangVerdict
    confidence: Confidence
    standoff: Standoff
    ranks: Collection[int] = ()
    entered: Collection[int] = ()
    missing: Collection[int] = ()
    by_silence: bool = False
    frozen: bool = False  # the silent ranks had entered the call, or no other rank could have finished it


def where_held(standoffs: Sequence[Standoff]) -> dict[int, list[Standoff]]:
    """Where each waiting rank is held: at its oldest unfinished call, since its later ones queue behind that."""
    oldest: dict[int, tuple[int, list[Standoff]]] = {}
    for standoff in standoffs:
        for rank in standoff.entered:
            order = standoff.issues[rank].order if rank in standoff.issues else 1 << 62
            if rank not in oldest or order < oldest[rank][0]:
                oldest[rank] = (order, [standoff])
            elif order == oldest[rank][0]:
                oldest[rank][1].append(standoff)
    return {rank: places for rank, (_, places) in oldest.items()}


def _elsewhere(standoff: Standoff, held: dict[int, list[Standoff]]) -> set[int]:
    members = standoff.entered.keys() | standoff.behind | standoff.silent
    return {rank for rank in members if rank in held and standoff not in held[rank]}


def mismatch(standoff: Standoff, exact: bool) -> Judgement:
    (_, commonest), *others = standoff.sides()
    odd = [rank for _, ranks in others for rank in ranks]
    return Judgement(
        verdict="mismatch",
        confidence="certain" if exact else "likely",
        standoff=standoff,
        ranks=odd if len(odd) < len(commonest) else (),
        entered=standoff.entered,
        missing=standoff.behind,
    )


def _alone_before_barrier(standoff: Standoff) -> Judgement | None:
    """A few ranks work in a branch of their own, while the rest wait for them in the barrier that follows it."""
    waiting = {rank for rank, call in standoff.entered.items() if call and call.op == "barrier"}
    working = {rank for rank, call in standoff.entered.items() if call and call.op != "barrier"}
    if len(standoff.sides()) > 2 or len(working) > len(waiting) or standoff.basis == "report":
        return None
    return Judgement(
        verdict="alone", confidence="likely", standoff=standoff, ranks=working, entered=working, missing=waiting
    )


def _saving_alone(standoff: Standoff) -> Judgement | None:
    """A save that needs every rank was called by a few, as under `if rank == 0`."""
    saving = standoff.ranks_in("saving")
    others = standoff.stages.keys() - saving
    if 0 not in saving or len(saving) > len(others):
        return None
    return Judgement(
        verdict="alone", confidence="likely", standoff=standoff, ranks=saving, entered=saving, missing=others
    )


def _out_of_step(standoff: Standoff, context: LogContext) -> Judgement | None:
    """With as many ranks on each side, those in a backward pass do what every step does. Rank 0 may train alone."""
    training = standoff.ranks_in("backward")
    others = standoff.entered.keys() - training
    if len(training) != len(others) or (0 in training and not context.activity.skipped):
        return None
    judgement = mismatch(standoff, exact=False)
    judgement.ranks = others
    return judgement


def is_like_a_barrier(call: Call | None, context: LogContext) -> bool:
    """A log calls NCCL's barrier an all_reduce of one element."""
    if call is None or context.in_all_reduce:
        return False
    return call.op == "barrier" or (call.op, call.elements()) == ("all_reduce", 1)


def _absence(root: Standoff, missing: set[int], waiting: Collection[int], context: LogContext) -> Judgement:
    """`missing` may reach beyond the root's group, and `waiting` are the ranks held in any group."""
    entered, behind = root.entered.keys() | root.passed, len(missing & root.behind)
    judgement = Judgement(verdict="absent", confidence="likely", standoff=root, entered=entered, missing=missing)
    unknown = len(root.silent | root.forgotten)
    if behind < len(entered) or (root.basis == "report" and (behind == len(entered) or not root.whole)):
        judgement.ranks = missing
    elif len(entered) < behind:
        judgement.verdict, judgement.ranks = "alone", entered
    elif len(missing) < len(waiting):  # a tie, but other groups wait as well
        judgement.ranks = missing
    elif (context.activity.task or context.activity.moving) and {0} in (entered, missing):  # such work is rank 0's
        judgement.verdict, judgement.ranks = "alone" if 0 in entered else "absent", [0]
    elif missing == {0} and is_like_a_barrier(root.call(), context):  # that is how a rank waits for rank 0's own work
        judgement.ranks = missing
        return judgement
    if judgement.verdict == "alone" and unknown >= behind - len(entered):
        judgement.confidence = "possible"
    elif (
        judgement.ranks
        and root.lanes
        and root.whole
        and not unknown
        and context.timed_out
        and not context.other_failure
    ):
        judgement.confidence = "certain"
    return judgement


def _suspects_by_silence(
    root: Standoff, silent: set[int], context: LogContext
) -> tuple[HangVerdict, Collection[int], bool]:
    """The verdict, the ranks at fault, and whether anything but silence supports it."""
    if context.filtered and root.basis == "log":
        return "unclear", (), True
    entered, activity = root.entered.keys(), context.activity
    worker = activity.rank or 0  # progress and checkpoints are rank 0's, unless the line says otherwise
    few, outlived = len(silent) < len(entered), silent <= context.alive
    if (activity.task or activity.moving) and worker in silent:
        return "absent", [worker], activity.moving or len(silent) == 1
    if activity.task and entered == {worker} and (context.whole_log or activity.task in ("saving", "uploading")):
        return "alone", entered, context.whole_log
    if gone := silent & context.exited.keys():
        if context.idle_ranks_are_silent and entered == {0} and not root.whole:
            return "absent", (), False  # it may have been alone among many
        # The rest may be those of a node whose log is missing.
        is_alone = len(gone | (silent & context.alive)) > len(entered)
        return ("alone", entered, True) if is_alone else ("absent", gone, True)
    if outlived and (few or (root.routine and len(silent) == len(entered))):
        return "absent", silent, True
    if outlived and len(entered) == 1:
        return ("alone", entered, False) if len(silent) > 1 else ("absent", (), False)
    # One gap among many is a gap, and not where a pasted log was cut.
    gap = len(silent) == 1 and (len(entered) >= (3 if 0 in silent else 5) or (few and root.whole))
    few_in_whole_log = context.whole_log and 2 * len(silent) <= len(entered)
    if gap or few_in_whole_log or root.basis == "report" or (few and root.basis == "dumps"):
        return "absent", silent, False
    return "unclear", (), True


def _silence(root: Standoff, silent: set[int], context: LogContext) -> Judgement:
    """Logs are cut and dumps get lost, so silence never makes a verdict certain."""
    verdict, ranks, supported = _suspects_by_silence(root, silent, context)
    return Judgement(
        verdict=verdict,
        confidence="likely" if supported else "possible",
        standoff=root,
        ranks=ranks,
        entered=root.entered,
        missing=() if verdict == "unclear" else ranks if verdict == "absent" and ranks else silent,
        by_silence=verdict != "unclear",
    )


def _nobody_missing(root: Standoff, silent: set[int], context: LogContext) -> Judgement:
    judgement = Judgement(verdict="unclear", confidence="likely", standoff=root, entered=root.entered)
    if root.late:
        judgement.verdict, judgement.missing = "late", root.late.keys()
        judgement.entered = root.entered.keys() - root.late.keys()
        judgement.confidence = "likely" if any(root.late.values()) else "possible"
        judgement.ranks = judgement.entered if len(judgement.entered) < len(root.late) else root.late
    elif root.passed:
        judgement.verdict, judgement.entered = "stuck", root.entered.keys() | root.passed
        judgement.confidence = "likely" if context.timed_out else "possible"
    elif silent and root.entered:
        return _silence(root, silent, context)
    elif root.entered and root.whole and not root.forgotten and (root.seq is not None or root.basis == "dumps"):
        judgement.verdict = "all_entered"
    return judgement


def _absent_by_silence(standoff: Standoff, ranks: set[int], confidence: Confidence) -> Judgement:
    return Judgement(
        verdict="absent",
        confidence=confidence,
        standoff=standoff,
        ranks=ranks,
        entered=standoff.entered.keys() | standoff.passed,
        missing=ranks,
        by_silence=True,
    )


def _only_idle_rank(root: Standoff, live: Sequence[Standoff], context: LogContext) -> Judgement | None:
    """A log does not list a subgroup's members. But if all ranks but one wait in some group, they wait for that one."""
    waiting = {rank for standoff in live for rank in standoff.entered}
    idle = context.alive - waiting
    if context.filtered or len(idle) != 1 or len(waiting) < _FEWEST_WAITING:
        return None
    if sum(len(standoff.entered) == 1 for standoff in live) > _MOST_GROUPS_OF_A_RANK:
        return None  # one rank cannot be the missing partner in so many groups, so another node is
    return _absent_by_silence(root, idle, "possible")


def _all_took_part(standoff: Standoff) -> bool:
    """Whether a rank that finished vouches for those whose dump is lost. A broadcast's root does not."""
    call = standoff.call()
    return standoff.basis == "dumps" and call is not None and call.op in _NEED_EVERY_RANK


def finished_by_few(standoff: Standoff) -> bool:
    """A rank also finishes alone if its tensor is smaller, or if it only sends. A log shows no finished call's size."""
    call = standoff.call()
    only_sent = len(standoff.passed) == 1 and call is not None and call.op in ("broadcast", "scatter")
    return standoff.basis == "log" and (only_sent or 0 < len(standoff.passed) < len(standoff.entered))


def stuck_ranks(standoffs: Sequence[Standoff], context: LogContext) -> Judgement | None:
    """The ranks, in any group, whose oldest unfinished call is one that their peers finished: they wait for nobody."""
    live = [standoff for standoff in standoffs if not standoff.over]
    held = where_held(live)
    left = [s for s in live if s.passed and not (s.behind or s.late) and (not s.silent or _all_took_part(s))]
    left = [standoff for standoff in left if not finished_by_few(standoff)]
    stuck = {standoff: {rank for rank in standoff.entered if standoff in held[rank]} for standoff in left}
    ranks = set[int]().union(*stuck.values())
    known = {rank for standoff in live for rank in (*standoff.entered, *standoff.passed)}
    if not ranks or 2 * len(ranks) > len(known):  # most of a job's GPUs do not fail at once
        return None
    root = max(left, key=lambda standoff: len(stuck[standoff]))
    return Judgement(
        verdict="stuck",
        confidence="likely" if context.timed_out else "possible",
        standoff=root,
        ranks=ranks,
        entered=root.passed - ranks,
        missing=ranks,
    )


def _killed_in_silence(standoff: Standoff, context: LogContext) -> Judgement | None:
    """A rank that freezes within a call holds up its neighbour in the ring, though the others may finish."""
    silent, heard = standoff.silent, standoff.entered.keys() | standoff.passed
    if not (standoff.passed and silent <= context.killed and 0 < len(silent) < len(heard)):
        return None
    judgement, call = _absent_by_silence(standoff, silent, "likely"), standoff.call()
    judgement.frozen = call is not None and call.op in _NEED_EVERY_RANK
    return judgement


def _deadlock(standoffs: Sequence[Standoff], held: dict[int, list[Standoff]]) -> Judgement:
    """Every group waits for ranks that are held in another. The fewest ranks that would free one are at fault."""
    awaited = sorted(((_elsewhere(s, held), s) for s in standoffs), key=lambda pair: len(pair[0]))
    # Groups that merely queue behind the cycle hold no rank that another needs.
    needed = {rank for ranks, _ in awaited for rank in ranks}
    holding = {id(standoff) for rank in needed for standoff in held[rank]}
    awaited = [(ranks, standoff) for ranks, standoff in awaited if id(standoff) in holding] or awaited
    fewest, root = awaited[0]
    tie = any(len(ranks) == len(fewest) and ranks != fewest for ranks, _ in awaited[1:])
    return Judgement(
        verdict="deadlock",
        confidence="likely",
        standoff=root,
        ranks=() if tie else fewest,
        entered=root.entered.keys() - fewest,
        missing=fewest,
    )


def _on_gloo(standoff: Standoff) -> bool:
    return any(lane.hides_timeouts for lane in standoff.lanes.values())


def judge(standoffs: Sequence[Standoff], context: LogContext) -> Judgement | None:
    live = [standoff for standoff in standoffs if not standoff.over]
    held = where_held(live)
    if saving := next(filter(None, map(_saving_alone, live)), None):
        return saving
    if mismatched := [standoff for standoff in live if len(standoff.sides()) > 1]:
        root = min(mismatched, key=lambda standoff: len(_elsewhere(standoff, held)))
        exact = root.basis == "report" or (root.whole and (root.basis == "dumps" or root.seq is not None))
        return _out_of_step(root, context) or _alone_before_barrier(root) or mismatch(root, exact)
    # With no peer in sight, a Gloo call is suspect only as the place where another group's missing rank may be.
    live = [s for s in live if s.basis != "dumps" or s.whole or len(s.lanes) != 1 or not _on_gloo(s)]
    if not live:
        return None
    free = {id(standoff): standoff.behind - held.keys() for standoff in live}
    if roots := [standoff for standoff in live if free[id(standoff)]]:
        direct = [standoff for standoff in roots if not _elsewhere(standoff, held)] or roots
        root = max(direct, key=lambda standoff: len(standoff.entered) - len(free[id(standoff)]))
        lesser = [standoff for standoff in direct if len(free[id(standoff)]) <= len(standoff.entered)]
        return _absence(root, free[id(root)].union(*(free[id(standoff)] for standoff in lesser)), held, context)
    if killed := next(filter(None, (_killed_in_silence(standoff, context) for standoff in live)), None):
        return killed
    if stuck := stuck_ranks(live, context):
        return stuck
    if ends := [standoff for standoff in live if not _elsewhere(standoff, held)]:
        root = max(ends, key=lambda standoff: (bool(standoff.passed or standoff.late), len(standoff.entered)))
        judgement = _nobody_missing(root, root.silent, context)
        is_open = judgement.verdict == "unclear" or (judgement.by_silence and not judgement.ranks)
        idle = _only_idle_rank(root, live, context) if is_open else None
        return idle or judgement
    if unheard := [standoff for standoff in live if standoff.silent - held.keys()]:
        root = max(unheard, key=lambda standoff: len(standoff.entered))
        return _nobody_missing(root, root.silent - held.keys(), context)
    return _deadlock(live, held)
