"""Where a group stopped, and on which side of that call each rank stands. Logs and dumps both reduce to this."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from msgspec import Struct

from faultbook.records.diagnosis import Evidence
from faultbook.records.dumps import Call, Issue, Lane
from faultbook.units import ranks_text

Basis = Literal["dumps", "log", "report"]  # a report is a message that itself compares the ranks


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
