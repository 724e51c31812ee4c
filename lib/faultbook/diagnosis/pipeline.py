"""`triage`: from logs, dumps and watch records to a diagnosis."""

import re
from collections.abc import Callable

from faultbook.causes.catalogue import Catalogue, load_catalogue
from faultbook.diagnosis import (
    advice,
    attempts,
    by_stacks,
    chronology,
    exits,
    facts,
    outcome,
    ranks,
    running,
    stalls,
    suspects,
)
from faultbook.diagnosis.last_words import last_words
from faultbook.diagnosis.scene import Scene
from faultbook.diagnosis.user_code import scripts
from faultbook.files import PathLike
from faultbook.inputs.clues import MOST_CLUES, Clue
from faultbook.inputs.intake import Intake, take_in
from faultbook.inputs.sources import LogText
from faultbook.many_jobs.grouping import several_jobs
from faultbook.records.diagnosis import Diagnosis, Event, Finding, JobFacts
from faultbook.units import listed

_MAY_HIDE_A_CAUSE = ("unknown", "job.killed", "job.stalled")
_MOST_EVENTS, _FULL_EVENTS, _BRIEF_TEXT = 10_000, 300, 80
_MOST_ATTEMPTS = 20  # that are explained
_WEIGHTS = re.compile(r"\.(?:pt|pth|ckpt|safetensors|bin)\b|checkpoint")
_CELL = re.compile(r"(?:Cell|Input) In ?\[|<ipython-input|\.ipynb Cell ")
_STAGES_APART_S = 120  # a script starts its next stage within this, and a person seldom mends a job so soon


def triage(
    *paths: PathLike,
    text: LogText | None = None,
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
    intake = take_in(paths, text, catalogue, progress, tap, empty_is_log=hung)
    if intake.saved:
        return intake.saved
    kept = intake.reader.clues.kept
    chronology.give_years([*kept, *intake.reader.printed], kept)
    exited_with_1 = any(record.returncode == 1 for record in intake.records)
    launches = attempts.attempts_in(kept, intake.reader.courses, exited_with_1=exited_with_1)
    scenes = _scenes(launches, catalogue)
    chronology.take_arrivals(kept)
    last = scenes[-1]
    last.has_status = any(record.returncode is not None for record in intake.records)
    if intake.dumps:
        from faultbook.diagnosis.leftover_dumps import set_aside

        set_aside(intake, scenes)
    diagnosis = Diagnosis(findings=[], sources=intake.sources, unread=intake.unread, facts=last.facts)
    diagnosis.findings, earlier = _across_attempts(scenes, intake, hung)
    # A rank's own log may hold the error that ended an earlier launch, and show no launches.
    survived = [one for one in suspects.warnings_of(last) if not any(_is_copy(one, other) for other in earlier)]
    survived = [one for one in survived if not any(_repeats(one, other) for other in diagnosis.findings[:1])]
    diagnosis.warnings = survived + earlier
    clues = [clue for launch in launches for clue in launch.clues]
    diagnosis.events = _events(clues, diagnosis.findings)
    if intake.dumps and (diagnosis.findings or not intake.records):
        from faultbook.diagnosis.hangs import unread_of

        diagnosis.unread += unread_of(intake.dumps, intake.unread)
    if intake.records:
        from faultbook.diagnosis.measured import weigh_all

        diagnosis.findings, diagnosis.watched = weigh_all(diagnosis.findings, intake.records, diagnosis.facts)
        for finding in diagnosis.findings:
            if not any(line.source in intake.reader.courses for line in finding.evidence):
                finding.attempt = last.attempt.number  # only the record shows it, and that tells how the job ended
    for source, (begins, _) in last.attempt.spans.items():
        intake.reader.numerics[source].forget_until(begins)
    numerics = {source: intake.reader.numerics[source] for source in last.attempt.courses}
    running.add_to(diagnosis, numerics, intake.records, intake.dumps)
    for finding in diagnosis.findings:
        if finding.cause == "memory.gpu_oom":
            from faultbook.classes.memory.gpu_oom import annotate

            annotate(finding, {c.pid for c in clues if c.kind == "launcher" and c.attempt == finding.attempt})
        if reports := [clue.text for clue in clues if clue.cause == finding.cause and "xid" in clue.fields]:
            from faultbook.classes.gpu import xids

            xids.annotate(finding, reports)
    if intake.reader.clues.overflowed and diagnosis.findings:
        note = f"After {MOST_CLUES:,} distinct error lines only new kinds were kept, so more ranks may be affected."
        diagnosis.findings[0].notes.append(note)
    advice.complete(diagnosis, clues, last)
    diagnosis.outcome, diagnosis.outcome_reason = outcome.decide(diagnosis.findings, last.fates, intake.records)
    _quote_ending(diagnosis, last, intake)
    diagnosis.last_time = chronology.last_time(last.clues, last.attempt.courses.values())
    diagnosis.notes = several_jobs(diagnosis) + _about_other_streams(diagnosis, intake.other_streams)
    intake.finish(diagnosis)
    return diagnosis


def _about_other_streams(diagnosis: Diagnosis, others: list[str]) -> list[str]:
    """A note, unless the log that was read explains the failure by itself."""
    if not others or any(finding.cause not in _MAY_HIDE_A_CAUSE for finding in diagnosis.findings[:1]):
        return []
    return [f"By its name, more of this job's output is in {listed(others, 3)}. It was not read: give triage that too."]


def _is_copy(warning: Finding, failure: Finding) -> bool:
    in_other_log = {line.source for line in warning.evidence[:1]} != {line.source for line in failure.evidence[:1]}
    return in_other_log and _is_same_error(warning, failure)


def _repeats(warning: Finding, failure: Finding) -> bool:
    """A worker or an exit handler prints the fatal error once more."""
    pairs = zip(warning.evidence[:1], failure.evidence[:1], strict=False)
    follows = any(one.source == other.source and (one.line or 0) > (other.line or 0) for one, other in pairs)
    return follows and _is_same_error(warning, failure)


def _is_same_error(warning: Finding, failure: Finding) -> bool:
    return warning.cause == failure.cause and warning.details.items() <= failure.details.items()


def _scenes(launches: list[attempts.Attempt], catalogue: Catalogue) -> list[Scene]:
    """One for each of the last launches, oldest first."""
    scenes = []
    explained = launches[-_MOST_ATTEMPTS:]
    for launch, stated in zip(explained, _facts_and_ranks(launches), strict=True):
        facts.drop_contradicted(stated, launch.clues)
        facts.add_torchrun_size(stated, launches[-1].clues if launches[-1].automatic else launch.clues)
        facts.add_greeted_size(stated, launch.clues)
        if len(launches) > 1:
            stated["attempts"] = len(launches)
        scenes.append(Scene(launch, outcome.fates(launch), exits.own_exits(launch.clues), stated, catalogue))
    return scenes


def _facts_and_ranks(launches: list[attempts.Attempt]) -> list[JobFacts]:
    """What is known of each of the last launches. A launcher restarts the same job. A person may change anything."""
    explained = launches[-_MOST_ATTEMPTS:]
    if launches[-1].automatic:
        clues = [clue for launch in reversed(launches) for clue in launch.clues]
        shared = facts.stated(clues)
        ranks.resolve(clues, shared)
        return [shared.copy() for _ in explained]
    stated = [facts.stated(launch.clues) for launch in explained]
    for launch, own in zip(explained, stated, strict=True):
        ranks.resolve(launch.clues, own)
    return stated


def _across_attempts(scenes: list[Scene], intake: Intake, hung: bool) -> tuple[list[Finding], list[Finding]]:
    """The findings, and as warnings the failures of earlier launches if the last one did not fail."""
    found: list[list[Finding]] = []
    for scene in reversed(scenes):
        is_last = scene is scenes[-1]
        timed_out = any(clue.kind == "hang" and clue.role == "cause" for clue in scene.clues)
        dumps = running.dumps_of_a_hang(intake.dumps, intake.records, timed_out) if is_last else []
        own = suspects.findings_of(scene, dumps, intake.reader.printed)
        own = stalls.explained(own, scene, intake.reader.matcher, hung) if is_last else own
        own = by_stacks.weighed(own, scene, hung and is_last)
        if not is_last and {(clue.kind, clue.marks) for clue in scene.fates.standing} == {("launcher", "clean_up")}:
            own = []  # an elastic launcher stops its workers when a node joins
        for finding in own:
            finding.attempt = scene.attempt.number
        found.append(own)
    if not found[0]:
        earlier = [own[0] for own in found if own]
        for finding in earlier:
            is_guess = finding.confidence == "possible" and finding.cause != "unknown"
            failed = "failed, and its cause is only a guess" if is_guess else "failed"
            finding.summary = f"An earlier launch (attempt {finding.attempt}) {failed}. {finding.summary}"
        return [], earlier
    at = 0
    while at + 1 < len(found) and found[at + 1] and _follows_from(found[at][0], found[at + 1][0], scenes):
        at += 1
    if all(own[0].cause == "unknown" for own in found[1 : at + 1]):
        at = 0
    if (started := scenes[-1].attempt.number + 1) > 1:
        how = "The job was started {} times." if scenes[-1].attempt.automatic else "The log holds at least {} runs."
        note = f"{how.format(started)} This is attempt {found[at][0].attempt}, counting from 0."
        found[at][0].notes.append(note + " The later ones died of what it left behind." * bool(at))
    done = [scene.fates.finish for scene, own in zip(scenes[::-1], found, strict=True) if not own]
    if finish := next((clue for clue in done[:1] if clue and clue.surely_finishes), None):
        found[at][0].notes.append(f"An earlier run or stage did finish, at {finish.source}:{finish.line}.")
    return found[at] + [own[0] for own in found if own and own is not found[at]], []


def _follows_from(later: Finding, earlier: Finding, scenes: list[Scene]) -> bool:
    """Whether a launch died of the crash before it, such as of the checkpoint that was never written in full."""
    if earlier.cause == "job.killed":  # its advice is to submit the job again, which would only fail as the later did
        return False
    by_number = {scene.attempt.number: scene for scene in scenes}
    scene = by_number[later.attempt]
    if scene.attempt.automatic and scene.catalogue[later.cause].after_crash:
        return True
    if later.details.get("exception") == "NameError" and _is_of_a_cell(earlier) and _is_of_a_cell(later):
        return not scene.attempt.has_trained()  # the cell that failed never set that name
    lacks_file = any("FileNotFoundError" in line.text for line in later.evidence[:1])
    if later.cause != "storage.corrupt_file" and not lacks_file:
        return False
    times = [[clue.time for clue in by_number[each.attempt].fates.standing if clue.time] for each in (earlier, later)]
    next_stage = all(times) and 0 < max(times[1]) - max(times[0]) <= _STAGES_APART_S
    same_script = scripts(by_number[earlier.attempt].fates.standing) & scripts(scene.fates.standing)
    missing = later.evidence[0]  # no person appends to Slurm's file, so there it is the script's next stage
    lacks_result = bool(advice.SLURM_OUTPUT.search(missing.source) and _WEIGHTS.search(missing.text))
    return earlier.cause == "storage.full" or (next_stage and not same_script) or lacks_result


def _is_of_a_cell(finding: Finding) -> bool:
    return any(_CELL.search(line.text) for line in finding.evidence)


def _quote_ending(diagnosis: Diagnosis, last: Scene, intake: Intake) -> None:
    """With no failure to show, show the line that says that the job finished, or where its log stops."""
    if diagnosis.outcome == "finished":
        diagnosis.last_lines = [last.fates.finish.evidence()] if last.fates.finish else []
    elif diagnosis.outcome == "no_end" and (logs := last_words(last.attempt, intake.reader.matcher)):
        beside = logs[1].quoted()[-1:] if len(logs) == 2 else []  # of stdout and stderr, either may have gone further
        diagnosis.last_lines = beside + logs[0].quoted()
        diagnosis.outcome_reason = f"{diagnosis.outcome_reason} {logs[0].place}".strip()
    if diagnosis.outcome == "no_end":
        diagnosis.outcome_reason = f"{diagnosis.outcome_reason} {by_stacks.at_the_end(last)}".strip()
    if not diagnosis.findings or diagnosis.findings[0].cause == "job.stalled":
        diagnosis.unknown_errors = suspects.unknown_errors(last.attempt)


def _events(clues: list[Clue], findings: list[Finding]) -> list[Event]:
    """The first lines in full. Of the rest, the first of each rank and its first of the verdict's cause, cut short."""
    quoted = {(line.source, line.line) for finding in findings for line in finding.evidence}
    events: list[Event] = []
    seen: dict[object, Event] = {}
    for clue in clues:
        if clue.role in ("fact", "harmless"):
            continue
        event = clue.event()
        if event.rank is None and clue.kind == "hang":
            event.rank = clue.label
        key = (event.attempt, event.rank, bool(findings) and event.cause == findings[0].cause)
        if len(events) >= _FULL_EVENTS and (event.source, event.line) not in quoted:
            if key in seen and seen[key].signature == event.signature:
                seen[key].count += event.count
            if key in seen or len(events) >= _MOST_EVENTS:
                continue
            event.text, event.fields = event.text[:_BRIEF_TEXT], {}
        seen[key] = event
        events.append(event)
    return events
