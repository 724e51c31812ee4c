"""Explain a hang from logs, from Flight Recorder dumps, or from both.

The `from_*` modules reduce each kind of evidence to standoffs, `verdicts` finds the one at the root and the ranks
at fault, and `report` writes the finding.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from faultbook.diagnosis.hangs import direct, from_dumps, from_reports, from_watchdog, report
from faultbook.diagnosis.hangs.activity import Activity, activity, went_on
from faultbook.diagnosis.hangs.lines import named, timeout_of
from faultbook.diagnosis.hangs.standoffs import Standoff
from faultbook.diagnosis.hangs.verdicts import Clues, judge, mismatch
from faultbook.records.diagnosis import Event, Finding, Unread
from faultbook.records.dumps import MOST_RANKS, Dump
from faultbook.records.hangs import WAITS
from faultbook.units import ranks_text

_NCCL_ERRORS = ("peer.nccl", "peer.nccl_gave_up", "peer.nccl_error")
_MOST_LOST = 8  # more are listed together


def unread_of(dumps: Sequence[Dump], unread: Sequence[Unread] = ()) -> list[Unread]:
    """The ranks that left no dump, but for those whose damaged dump is in `unread` already."""
    damaged = {int(match[1]) for item in unread if (match := re.match(r"rank (\d+):", item.reason))}
    lost = sorted(set(range(from_dumps.world_size(dumps))) - {dump.rank for dump in dumps} - damaged)
    parts = [[rank] for rank in lost] if len(lost) <= _MOST_LOST else [lost]
    return [Unread(ranks_text(ranks), "no dump was given") for ranks in parts]


def _is_timeout(event: Event) -> bool:
    stated = event.role == "cause" or "timed_out" in event.fields
    return stated and event.cause in WAITS and event.kind == "hang"


def _clues(events: Sequence[Event], printed: Sequence[Event], facts: Mapping[str, Any], world: int) -> Clues:
    timeouts = list(filter(_is_timeout, events))
    exits = [event for event in events if event.kind == "launcher" and "exitcode" in event.fields]
    ended = [event for event in exits if event.fields["exitcode"] in ("-15", "-9")]
    alive = {event.rank for event in (*ended, *named(events, "dump_signal")) if event.rank is not None}
    if exits and facts.get("local_ranks") == world:  # before 2.10, torchrun's table omits the workers that it ended
        alive |= set(range(world)) - {event.rank for event in exits}
    return Clues(
        activity=activity(printed, timeouts[0], timeout_of(timeouts)) if timeouts else Activity(),
        timed_out=bool(timeouts),
        alive=alive if exits else set(),
        whole_log=bool(exits),
        other_failure=any(e.role == "cause" and e.kind != "hang" for e in events),
        on_gloo=bool(named(events, "gloo_timeout", "gloo_closure")),
    )


def _log_standoffs(events: Sequence[Event], case: report.Case, world: int) -> list[Standoff]:
    """From the most telling kind of message that the log has."""
    seen = {rank for rank in case.facts.get("ranks_seen", ()) if rank < MOST_RANKS}
    reported = (
        from_reports.fingerprints(events)
        or from_reports.desync_report(events, world)
        or from_reports.monitored_barrier(events, world)
        or from_reports.horovod_stall(events, case.printed, world)
    )
    if reported:
        return [reported]
    other = from_reports.first_call(events) or from_reports.gloo_timeouts(events, world, seen)
    return from_watchdog.standoffs(events, world, seen) or ([other] if other else [])


def _hangs(events: Sequence[Event], case: report.Case, world: int) -> list[Finding]:
    clues = case.clues
    recorded, logged = from_dumps.standoffs(case.dumps, world), _log_standoffs(events, case, world)
    by_dumps, by_log = judge(recorded, clues), judge(logged, clues)
    if by_log and by_log.standoff.basis == "log" and not clues.timed_out:  # counters are printed after any NCCL error
        by_log.confidence = "possible"
        by_log = None if clues.other_failure else by_log
    findings = []
    # A log's counters can speak for a rank whose dump is lost.
    proved_by_log = by_log and by_log.ranks and not by_log.by_silence
    if by_dumps and not (proved_by_log and (by_dumps.by_silence or by_dumps.verdict == "unclear")):
        findings.append(report.finding(by_dumps, recorded, case))
        findings[0].evidence += report.evidence(by_log)[:2] if by_log else []
    elif by_log:
        findings.append(report.finding(by_log, logged, case))
    if over := next((standoff for standoff in recorded if standoff.over), None):
        earlier = report.finding(mismatch(over, exact=False), [], case)
        # A rank that skips a call differs from then on, and hangs the job only later.
        explains = not findings or findings[0].ranks in ([], earlier.ranks)
        findings = [earlier, *findings] if explains else [*findings, earlier]
    return findings[:1] + [finding for finding in findings[1:] if finding.cause != findings[0].cause]


def explain(
    events: Sequence[Event], dumps: Sequence[Dump], facts: Mapping[str, Any], printed: Sequence[Event] = ()
) -> list[Finding]:
    """The findings of one attempt's `collective.*` events and of the dumps, best first.

    `printed` holds the plain lines around each file's first timeout.
    """
    stalls = named(events, "horovod_stall", "horovod_ranks")
    if went_on(printed, stalls):  # Horovod only warns, and the rank may yet arrive
        passed = set(map(id, stalls))
        events = [event for event in events if id(event) not in passed]
    mine = [event for event in events if event.kind == "hang"]
    stated_world = facts.get("world_size", 0)
    world = max(stated_world if stated_world < MOST_RANKS else 0, from_dumps.world_size(dumps))
    case = report.Case(_clues(events, printed, facts, world), dumps, facts, printed)
    findings = _hangs(events, case, world)
    for cause in ("collective.mismatch", "collective.unused_parameters"):
        lines = [event for event in mine if event.cause == cause and event.role == "cause"]
        if lines and cause not in {finding.cause for finding in findings}:
            # After a timeout, collectives return garbage, which looks like a mismatch.
            first = next(event for event in mine if event is lines[0] or _is_timeout(event))
            if first is lines[0] or cause != "collective.mismatch":
                findings.insert(0, direct.stated(lines, world, facts))
    if barrier := direct.store_barrier(mine, case.clues.other_failure):
        findings.append(barrier)
    # torch takes the process down after any error of NCCL's, not only after a timeout.
    failed = case.clues.other_failure or any(event.signature in _NCCL_ERRORS for event in events)
    vague = list(filter(_is_timeout, mine)) or ([] if failed else named(mine, "dump_signal", "teardown"))
    if vague and not findings:
        findings.append(direct.stated(vague, world, facts))
    for finding in findings:
        at_fault = set(finding.ranks)
        finding.hosts = sorted({event.host for event in events if event.host and event.rank in at_fault})
    return findings
