"""`triage`: from logs, dumps and watch records to a diagnosis."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from faultbook.causes.catalogue import Catalogue, load_catalogue
from faultbook.diagnosis import advice, attempts, facts, ranks
from faultbook.diagnosis.suspects import findings_of
from faultbook.files import PathLike
from faultbook.inputs.clues import MOST_CLUES, Clue
from faultbook.inputs.intake import Intake, take_in
from faultbook.inputs.sources import Text
from faultbook.records.diagnosis import Diagnosis, Event, Finding

_MOST_EVENTS, _FULL_EVENTS, _BRIEF_TEXT = 10_000, 300, 80


def triage(
    *paths: PathLike,
    text: Text | None = None,
    progress: Callable[[str], None] | None = None,
    hung: bool = False,
    tap: Callable[[bytes], None] | None = None,
) -> Diagnosis:
    """Name the first cause of a job's failure, and its rank.

    `paths` are logs, folders, globs, Flight Recorder dumps, a record of `faultbook watch`, or `-` for stdin.
    `text` is a log's content, or files' contents by name. `progress` is told how a long read is going.
    `hung` says that the job is stuck, so that a log with no error gets a finding, chosen by where it stops.
    `tap` is given all the text of the logs, chunk by chunk.
    """
    catalogue = load_catalogue()
    intake = take_in(paths, text, catalogue, progress, tap)
    if intake.saved:
        return intake.saved
    clues = intake.reader.clues.kept
    attempts.give_years([*clues, *intake.reader.printed], clues)
    attempts.number_attempts(clues)
    clues = attempts.in_order(clues)
    stated = facts.stated(clues)
    ranks.resolve(clues, stated)
    facts.drop_contradicted(stated, clues)
    facts.add_torchrun_size(stated, clues)
    findings = _across_attempts(clues, stated, intake, catalogue)
    diagnosis = Diagnosis(findings=findings, sources=intake.sources, events=_events(clues, findings), facts=stated)
    diagnosis.unread = intake.unread
    if intake.dumps:
        from faultbook.diagnosis.hangs import unread_of

        diagnosis.unread += unread_of(intake.dumps, intake.unread)
    if intake.records:
        from faultbook.diagnosis.measured import weigh_all

        diagnosis.findings, diagnosis.watched = weigh_all(findings, intake.records, stated)
    if hung and not diagnosis.findings:
        diagnosis.findings = [
            catalogue["job.stalled"].finding("possible", "The job is stuck, and its log shows no error.")
        ]
    for finding in diagnosis.findings:
        if finding.cause == "memory.gpu_oom":
            from faultbook.classes.memory.gpu_oom import annotate

            annotate(finding)
        if reports := [clue.text for clue in clues if clue.cause == finding.cause and "xid" in clue.fields]:
            from faultbook.classes.gpu import xids

            xids.annotate(finding, reports)
    if intake.reader.clues.overflowed and diagnosis.findings:
        note = f"After {MOST_CLUES:,} distinct error lines only new kinds were kept, so more ranks may be affected."
        diagnosis.findings[0].notes.append(note)
    advice.complete(diagnosis, clues, catalogue)
    if diagnosis.findings:
        diagnosis.outcome = "failed"
    intake.finish(diagnosis)
    return diagnosis


def _across_attempts(clues: list[Clue], stated: dict[str, Any], intake: Intake, catalogue: Catalogue) -> list[Finding]:
    """The last attempt comes first, unless it died of what an earlier one left behind."""
    by_attempt: dict[int, list[Clue]] = defaultdict(list)
    for clue in clues:
        by_attempt[clue.attempt].append(clue)
    last = max(by_attempt, default=0)
    found = {}
    for number in sorted({*by_attempt, last}, reverse=True):
        dumps = intake.dumps if number == last else []
        found[number] = findings_of(by_attempt[number], dumps, stated, intake.reader, catalogue)
        for finding in found[number]:
            finding.attempt = number
    if not last:
        return found[0]
    stated["attempts"] = last + 1
    if not found[last] and any(clue.signature == "fact.success" for clue in by_attempt[last]):
        return []
    failed = [own for own in found.values() if own]
    if not failed:
        return []
    fresh = [own for own in failed if not catalogue[own[0].cause].after_crash]
    explained = [own for own in failed if own[0].cause != "unknown"]
    first = fresh[0] if fresh else (explained or failed)[-1]
    failed = [first, *(own for own in failed if own is not first)]
    best = failed[0][0]
    after = "" if found[last] else " The last one shows no failure."
    best.notes.append(f"The job was started {last + 1} times. This is attempt {best.attempt}, counting from 0.{after}")
    return failed[0] + [own[0] for own in failed[1:20]]


def _events(clues: list[Clue], findings: list[Finding]) -> list[Event]:
    """The first lines in full. Of the rest, the first of each rank and its first of the verdict's cause, cut short."""
    quoted = {(line.source, line.line) for finding in findings for line in finding.evidence}
    events: list[Event] = []
    seen = set()
    for clue in clues:
        if clue.role in ("fact", "harmless"):
            continue
        event = clue.event()
        if event.rank is None and clue.kind == "hang":
            event.rank = clue.label
        key = (event.attempt, event.rank, bool(findings) and event.cause == findings[0].cause)
        if len(events) >= _FULL_EVENTS and (event.source, event.line) not in quoted:
            if key in seen or len(events) >= _MOST_EVENTS:
                continue
            event.text, event.fields = event.text[:_BRIEF_TEXT], {}
        seen.add(key)
        events.append(event)
    return events
