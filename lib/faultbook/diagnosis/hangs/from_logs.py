"""Reduce a log to standoffs: NCCL's watchdog lines, messages that name ranks, and Gloo's timeouts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from faultbook.diagnosis.hangs.verdicts import Standoff, first_unfinished, group_text, standoff_at
from faultbook.records.diagnosis import Event, Evidence
from faultbook.records.dumps import MOST_RANKS, Call, Issue, Lane, op_name

_FIRST_BARE_CALL = "SequenceNumber=0OpType="  # a fingerprint with no tensors has no comma there


def named(events: Iterable[Event], *names: str) -> list[Event]:
    """The events of these signatures of collective.toml."""
    ids = {f"collective.{name}" for name in names}
    return [event for event in events if event.signature in ids]


def number(event: Event, field: str) -> int | None:
    text = event.fields.get(field, "")
    return int(text) if text.removeprefix("-").isdecimal() and len(text) <= 21 else None


def rank_list(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d{1,9}", text) if int(word) < MOST_RANKS]


def rank_of(event: Event) -> int | None:
    """The global rank if the line gives it, or else the rank within the group, which in most jobs is the same."""
    in_world = event.fields.get("description") == "default_pg"
    member = number(event, "member")
    for rank in (number(event, "outer"), member if in_world else None, event.rank, member):
        if rank is not None and rank < MOST_RANKS:
            return rank
    return None


def timeout_of(events: Sequence[Event]) -> float | None:
    """Where only the wait is given, that is up to a second longer."""
    waits_s = (ms // 1000 for event in events if (ms := number(event, "waited_ms")))
    return next((ms / 1000 for event in events if (ms := number(event, "timeout_ms"))), min(waits_s, default=None))


def quote(event: Event) -> Evidence:
    return Evidence(event.source, event.line, event.text)


def quotes(events: Iterable[Event]) -> dict[int, list[Evidence]]:
    """The first line of each signature, by rank. Lines of an unknown rank go under -1."""
    first: dict[int, dict[str, Evidence]] = {}
    for event in events:
        rank = rank_of(event)
        first.setdefault(-1 if rank is None else rank, {}).setdefault(event.signature, quote(event))
    return {rank: list(lines.values()) for rank, lines in first.items()}


_UNSET = 1 << 62  # torch prints an unset count as 2**64 - 1
_TRANSFERS = ("send", "recv", "coalesced")


def _count(event: Event, field: str) -> int | None:
    value = number(event, field)
    return value if value is not None and value < _UNSET else None


def _call(event: Event) -> Call | None:
    if "timeout_ms" not in event.fields:  # it comes last, so the line was cut, and its call would seem to differ
        return None
    op = op_name(event.fields.get("op", "collective"))
    given, filled = _count(event, "numel_in"), _count(event, "numel_out")
    if op == "coalesced" and given and filled and given != filled and max(given, filled) % min(given, filled) == 0:
        op = "all_gather" if given < filled else "reduce_scatter"  # DTensor's. A batch of transfers has no sizes
    return Call(op, given, filled)


def _group_size(call: Call | None) -> int:
    """A gather or scatter across the group gives its size away."""
    if not (call and call.op in ("all_gather", "reduce_scatter") and call.elements_in and call.elements_out):
        return 0
    size, rest = divmod(call.elements(), min(call.elements_in, call.elements_out))
    return size if not rest and 1 < size < MOST_RANKS else 0


def _by_group(timeouts: Sequence[Event], counters: Sequence[Event]) -> dict[str, list[Event]]:
    """A timeout line names no group: the counters printed after it do."""
    numbered = [event for event in counters if "seq" in event.fields]
    numbered += [event for event in timeouts if "seq" in event.fields and "group" in event.fields]
    of_rank = {(rank_of(event), event.fields["seq"]): event.fields.get("group", "") for event in reversed(numbered)}
    of_seq = {seq: group for (_, seq), group in of_rank.items()}
    # With no such line, a dump signal from the default group that is stuck at the same number will do.
    for event in counters:
        completed, enqueued = _count(event, "completed"), _count(event, "enqueued")
        if completed is not None and enqueued is not None and completed < enqueued:
            of_seq.setdefault(str(max(completed, 0) + 1), event.fields.get("group", ""))
        elif completed is not None and not numbered:
            of_seq.setdefault(str(completed + 1), event.fields.get("group", ""))
    groups: defaultdict[str, list[Event]] = defaultdict(list)
    for event in timeouts:
        seq = event.fields.get("seq", "")
        near = (of_seq.get(str(int(seq or 0) + step)) for step in (0, -1, 1))
        fallback = next((group for group in near if group is not None), "")
        groups[of_rank.get((rank_of(event), seq), fallback)].append(event)
    for event in counters:
        groups[event.fields.get("group", "")].append(event)
    return groups


def _separated(events: list[Event]) -> list[list[Event]]:
    """Old versions print one label for sibling groups. Two ranks with one place in the group give that away."""
    places = {rank_of(event): number(event, "member") for event in events if "member" in event.fields}
    if len(set(places.values())) == len(places):
        return [events]
    stuck = {rank_of(e): (e.fields.get("seq"), _call(e)) for e in reversed(events) if "op" in e.fields}
    parts: defaultdict[object, list[Event]] = defaultdict(list)
    for event in events:
        parts[stuck.get(rank_of(event))].append(event)
    return list(parts.values())


def _lane(events: list[Event], order: int, timed_out: bool) -> Lane | None:
    """What one rank's lines say of one group. `timed_out` says that any of its ranks did."""
    timeouts = named(events, "watchdog", "blocking_wait")
    stuck = min((seq for event in events if (seq := number(event, "seq")) is not None), default=None)
    counted = next((event for event in events if "enqueued" in event.fields), None)
    enqueued = max(_count(counted, "enqueued") or 0, 0) if counted else 0
    # A rank that was idle when the others gave up had not come, whatever it called once they were gone.
    was_idle = counted is events[0] and "seq" not in events[0].fields and _count(events[0], "completed") == enqueued
    if counted and (stuck is None or (was_idle and timed_out and not timeouts)):
        finished = min(max(_count(counted, "completed") or 0, 0), enqueued)
        return Lane(last=enqueued, finished=finished)
    if stuck is None:
        return None
    call = next((_call(event) for event in timeouts if number(event, "seq") == stuck and _call(event)), None)
    issue = Issue(order, timeout_s=timeout_of(timeouts))
    return Lane(last=max(stuck, enqueued), finished=stuck - 1, first=stuck, calls=[call], issues={stuck: issue})


def _of_transfers(timeouts: list[Event]) -> Standoff:
    """Sends and receives are counted by each rank for itself and overwrite the group's counters: nothing compares."""
    waiting = [rank for event in timeouts if (rank := rank_of(event)) is not None]
    entered = dict.fromkeys(waiting) | dict.fromkeys(waiting[:1], _call(timeouts[0]))
    varied = len({call.op for call in map(_call, timeouts) if call}) > 1
    return Standoff(basis="log", seq=number(timeouts[0], "seq"), entered=entered, whole=False, varied=varied)


def _of_collective(by_rank: dict[int, list[Event]], timeouts: list[Event], orders: dict[int, int]) -> Standoff | None:
    found = {rank: _lane(lines, orders[id(lines[0])], bool(timeouts)) for rank, lines in by_rank.items()}
    lanes = {rank: lane for rank, lane in found.items() if lane}
    seq = first_unfinished(lanes)
    if seq is None and not timeouts:
        return None
    standoff = Standoff(basis="log") if seq is None else standoff_at(seq, lanes, (), "log")
    for event in timeouts:  # before torch 1.12 they carry no number, and a pasted line may have lost it
        if (rank := rank_of(event)) is not None and rank not in standoff.passed:
            standoff.behind.discard(rank)
            standoff.entered.setdefault(rank, _call(event) if seq is None else None)
    return standoff


def _add_silent(standoff: Standoff, by_rank: dict[int, list[Event]], world: int, seen: set[int]) -> None:
    """The members of a group can be told only if it starts at rank 0, where global and group ranks agree."""
    size = _group_size(standoff.call())
    if any(number(lines[0], "member") not in (rank, None) for rank, lines in by_rank.items()):
        standoff.whole = size == len(by_rank)
        return
    # A framework's copy of the world, such as DeepSpeed's, shows itself by reaching into the upper half.
    if not size and (not standoff.group or max(by_rank, default=0) >= world / 2):
        size = world
    highest = max(by_rank.keys() | (set() if standoff.group else seen), default=-1)
    standoff.silent = set(range(size or highest + 1)) - standoff.entered.keys() - standoff.behind - standoff.passed
    standoff.whole = bool(size)


def _standoff(events: list[Event], orders: dict[int, int], world: int, seen: set[int]) -> Standoff | None:
    by_rank: defaultdict[int, list[Event]] = defaultdict(list)
    for event in events:
        if (rank := rank_of(event)) is not None:
            by_rank[rank].append(event)
    timeouts = named(events, "watchdog", "blocking_wait", "unnumbered")
    transfers = any((call := _call(event)) and call.op in _TRANSFERS for event in timeouts)
    standoff = _of_transfers(timeouts) if transfers else _of_collective(by_rank, timeouts, orders)
    if standoff:
        label = next((event for event in events if "group" in event.fields), events[0]).fields
        standoff.group = group_text(label.get("group", ""), label.get("description", ""))
        standoff.timeout_s, standoff.evidence = timeout_of(timeouts), quotes(events)
        if not transfers:
            _add_silent(standoff, by_rank, world, seen)
    return standoff


def _of_known_ranks(events: Sequence[Event]) -> Sequence[Event]:
    """As a rank aborts, it repeats its report with no prefix. In a subgroup, the number in that is no global rank."""
    ranked = [event for event in events if event.rank is not None or "outer" in event.fields]
    has_subgroups = any(number(event, "member") not in (None, rank_of(event)) for event in ranked)
    return ranked if has_subgroups else events


def watchdog_standoffs(events: Sequence[Event], world: int, seen: set[int]) -> list[Standoff]:
    # An exception follows an unnumbered timeout in the older watchdog's words, and names no group.
    numbered = [] if named(events, "unnumbered") else ["watchdog", "blocking_wait"]
    events = _of_known_ranks(named(events, *numbered, "unnumbered", "counters", "dump_signal"))
    orders = {id(event): order for order, event in enumerate(events)}
    groups = _by_group(named(events, *numbered), named(events, "unnumbered", "counters", "dump_signal"))
    parts = [part for lines in groups.values() for part in _separated(lines)]
    return [standoff for part in parts if (standoff := _standoff(part, orders, world, seen))]


_SLOW_EXIT_S = 10
_PEER_GONE = re.compile(r"(?:closed|reset) by peer")


def _listed(events: Sequence[Event]) -> set[int]:
    return {rank for event in events for rank in rank_list(event.fields.get("ranks", ""))}


def _reported(lines: Sequence[Event], entered: set[int], behind: set[int], call: Call | None, world: int) -> Standoff:
    """A report that lists the absent, so that the other ranks entered."""
    entered = (entered | set(range(world))) - behind
    standoff = Standoff(basis="report", entered=dict.fromkeys(entered, call), behind=behind, whole=bool(world))
    standoff.timeout_s, standoff.evidence = timeout_of(lines), quotes(lines)
    return standoff


def monitored_barrier(events: Sequence[Event], world: int) -> Standoff | None:
    failed, reached = named(events, "monitored_absent"), named(events, "monitored_reached")
    present = {rank for event in reached if (rank := number(event, "member")) is not None}
    if failed:
        behind = _listed(failed) - present
        # Rank 0 asks the ranks in order, and stops at the first absent one unless it was told to wait for all.
        asked_all = any("all" in event.fields for event in failed)
        present |= set(range(min(behind, default=1)))
        standoff = _reported([*failed, *reached], present, behind, Call("barrier"), world if asked_all else 0)
        standoff.silent = set(range(world)) - standoff.entered.keys() - behind
        return standoff
    if reached and not named(events, "monitored_timeout"):
        entered: dict[int, Call | None] = dict.fromkeys(present, Call("barrier"))
        return Standoff(basis="report", entered=entered, silent={0}, whole=False, evidence=quotes(reached))
    return None


def first_call(events: Sequence[Event]) -> Standoff | None:
    """A group's first NCCL call waits for an id that its first rank sends on making the same call."""
    lines = named(events, "no_unique_id")
    if not lines:
        return None
    entered: dict[int, Call | None] = {rank: None for event in lines if (rank := rank_of(event)) is not None}
    from_zero = all(rank_of(event) == number(event, "member") for event in lines)  # else the group is a subgroup
    behind = {0} - entered.keys() if from_zero else set()
    standoff = Standoff(basis="report", entered=entered, behind=behind, whole=False, evidence=quotes(lines))
    standoff.timeout_s = timeout_of(lines)
    return standoff


def desync_report(events: Sequence[Event], world: int) -> Standoff | None:
    absent, joined = named(events, "desync_absent", "desync_never"), named(events, "desync_joined")
    started = named(events, "desync_started")
    if not (absent or joined):
        return None
    lines = [*absent, *joined, *named(events, "watchdog")]
    standoff = _reported(lines, set(), _listed(absent), None, world if absent else 0)
    # The snapshot lists ranks at every number, but only those at the lowest are reported as having joined.
    stuck = _listed(joined)
    for event in started:
        for rank in _listed([event]):
            if stuck and rank not in stuck:
                standoff.passed.add(rank)
            elif rank not in standoff.behind:
                standoff.entered[rank] = Call(op_name(event.fields["op"]))
    for rank in stuck or {member for event in lines if (member := number(event, "member")) is not None}:
        standoff.entered.setdefault(rank, None)
    if stuck and absent:  # they finished the call that the others are stuck in
        standoff.passed, standoff.behind = standoff.passed | standoff.behind, set()
        standoff.entered = {rank: call for rank, call in standoff.entered.items() if rank in stuck}
    standoff.seq = number((joined or absent)[0], "seq")
    standoff.whole = bool(started or world)
    return standoff


def horovod_stall(events: Sequence[Event], printed: Sequence[Event], world: int) -> Standoff | None:
    stalls, lists = named(events, "horovod_stall"), named(events, "horovod_ranks")
    if not (stalls or lists):
        return None
    ready = [event for event in lists if event.fields["state"] == "ready"]
    missing = [event for event in lists if event.fields["state"] == "missing"]
    if ready:
        world = max(world, max(_listed(ready), default=-1) + 1)
        behind = set(range(world)) - _listed(ready[:1])
    elif missing:
        behind = _listed(missing[:1])
    else:
        after = [
            line for line in printed if line.source == stalls[0].source and (line.line or 0) > (stalls[0].line or 0)
        ]
        rows = [(line, re.search(r"(?:^|[\s:])(\d{1,6})!?: \[[\w./]", line.text)) for line in after]
        lists = [line for line, match in rows if match]
        behind = {rank for _, match in rows if match for rank in rank_list(match[1])}
    if not behind:
        return None
    standoff = _reported([], _listed(ready[:1]), behind, None, world)
    standoff.evidence = {-1: [quote(line) for line in (*stalls[:1], *lists[:2])]}
    return standoff


def _fingerprint(text: str) -> Call:
    op, shape, dtype = (
        match[1] if (match := re.search(pattern, text)) else ""
        for pattern in (r"OpType=([A-Z_]+)", r"TensorShape=(\[[\d, ]+\])", r"TensorDtypes=(\w+)")
    )
    return Call(op_name(op or "collective"), dtype=dtype, shape=shape)


def _peers_call(event: Event) -> Call:
    """torch first compares the fingerprints' lengths. If those differ, it prints the peer's as if it were a call."""
    own, theirs = event.fields.get("own", ""), event.fields.get("theirs", "")
    if "TensorShape" in own:  # then a fingerprint of the same length has tensors too
        is_length = "TensorShape" not in theirs and ")" in theirs
    else:
        is_length = theirs.startswith(_FIRST_BARE_CALL) and not own.startswith(_FIRST_BARE_CALL)
    return Call("another collective") if is_length else _fingerprint(theirs)


def fingerprints(events: Sequence[Event]) -> Standoff | None:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    lines = named(events, "fingerprints")
    calls: dict[int, Call | None] = {}
    for event in lines:
        own, other = number(event, "member"), number(event, "other")
        if own is None:
            continue
        calls[own] = _fingerprint(event.fields.get("own", ""))
        if other is not None and rank_list(str(other)):
            calls.setdefault(other, _peers_call(event))
            # A rank names the first that differs from it, so all before that one agree with it.
            for rank in range(other):
                calls.setdefault(rank, calls[own])
    standoff = Standoff(basis="report", entered=calls, whole=False, evidence=quotes(lines))
    return standoff if len(standoff.sides()) > 1 else None


def gloo_timeouts(events: Sequence[Event], world: int, seen: set[int]) -> Standoff | None:
    lines = named(events, "gloo_timeout", "gloo_closure", "monitored_timeout", "wait_timed_out")
    if not lines:
        return None
    timed_out = {rank for event in lines if (rank := rank_of(event)) is not None}
    # A rank that times out closes its sockets, so one that entered after it sees that and no timeout of its own.
    cut_off = {event.rank: event for event in events if event.rank is not None and _PEER_GONE.search(event.text)}
    cut_off = {rank: event for rank, event in cut_off.items() if rank not in timed_out} if timed_out else {}
    standoff = Standoff(basis="log", entered=dict.fromkeys(timed_out | cut_off.keys()), whole=bool(world))
    for event in named(events, "gloo_backward", "gloo_call"):  # the innermost frame comes last
        if event.rank is not None and event.rank in standoff.entered:
            standoff.entered[event.rank] = Call(op_name(event.fields.get("op", "all_reduce")))
    if any(call and call.op in ("send", "recv") for call in standoff.entered.values()):
        standoff.entered = dict.fromkeys(standoff.entered)  # a send and a receive are no mismatch
    standoff.timeout_s, standoff.evidence = timeout_of(lines), quotes([*lines, *cut_off.values()])
    if timed_out:
        standoff.silent = set(range(world or max(seen | standoff.entered.keys()) + 1)) - standoff.entered.keys()
    if standoff.silent and len(standoff.sides()) > 1:
        standoff.entered = dict.fromkeys(standoff.entered)  # they may wait for the silent rank in different groups
    standoff.routine = timed_out <= {event.rank for event in named(events, "gloo_backward")}
    if not standoff.silent:
        standoff.stages = {
            event.rank: event.fields["raised_in"]
            for event in events
            if event.rank is not None and event.rank in standoff.entered and "raised_in" in event.fields
        }
        standoff.late = _came_after(lines, cut_off, standoff.timeout_s)
        if len(cut_off) == 1 and not any(standoff.late.values()):
            standoff.late = _ended_after(events, timed_out, min(cut_off), standoff.timeout_s)
    return standoff


def _came_after(timeouts: Sequence[Event], cut_off: dict[int, Event], timeout_s: float | None) -> dict[int, float]:
    gave_up = max((event.time for event in timeouts if event.time), default=None)
    delays = {rank: event.time - gave_up for rank, event in cut_off.items() if gave_up and event.time}
    if delays and timeout_s:
        return {rank: delay + timeout_s for rank, delay in delays.items() if delay > 2}  # stamps may be whole seconds
    return dict.fromkeys(cut_off, 0) if len(cut_off) == 1 else {}


def _ended_after(events: Sequence[Event], waited: set[int], late: int, timeout_s: float | None) -> dict[int, float]:
    """A traceback has no time, but its launcher's report has."""
    ended = {e.rank: e.time for e in events if e.kind == "launcher" and e.time and e.fields.get("exitcode") == "1"}
    gave_up = max((ended[rank] for rank in waited if rank in ended), default=None)
    delay = ended[late] - gave_up if gave_up and late in ended else 0
    return {late: delay + timeout_s if timeout_s and delay > _SLOW_EXIT_S else 0}
