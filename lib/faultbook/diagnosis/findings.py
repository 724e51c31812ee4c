"""Write up a suspect: how sure it is, whose fault, the lines that show it, and what else the reader should know."""

from collections import defaultdict

from faultbook.diagnosis import exits
from faultbook.diagnosis.blame import about_launcher, about_lost_peers, at_fault, failed_hosts, name_culprits
from faultbook.diagnosis.facts import typed
from faultbook.diagnosis.launch_signs import is_sustained
from faultbook.diagnosis.outcome.severity import is_noise
from faultbook.diagnosis.ranking import Suspect
from faultbook.diagnosis.scene import Scene
from faultbook.inputs.clues import Clue
from faultbook.inputs.matching import reads_like_error
from faultbook.inputs.meaning import EXCEPTION
from faultbook.inputs.steps import ENOUGH_STEPS
from faultbook.records.base import Fix
from faultbook.records.diagnosis import LIBRARY_FRAME, Confidence, Evidence, Finding

_MOST_QUOTED, _MOST_FRAMES, _REASON_LINES = 5, 12, 2
_LONG_MINUTES = 30
_BESIDE_A_FINISH = "came later, was in an earlier launch, or was caught at the script's top level"
_IGNORED = Fix("Nothing need be done, unless the part that printed it, such as a logger or a tracker, matters to you.")
_OF_ANY_EXIT = ("app.crash", "app.exception", "unknown", "job.killed")
_AT_EXIT = Fix(
    "Check that the results were saved: then the job need not be run again. For a clean exit, end the loaders' workers "
    "and the trackers, and then close the process group on every rank.",
    "dist.barrier()\ndist.destroy_process_group()",
)
_UNSEEN_EXIT = (
    "The program printed this itself, and nothing shows that it then exited. If the job is still running or its "
    "status was 0, it got over it. `PYTHONUNBUFFERED=1` keeps its steps in order with its errors."
)
_DEAD_THREAD = (
    "Only a side thread ended. A job that still runs may be waiting for it, and one with status 0 did without."
)


def _may_be_relaunched(lead: Clue, scene: Scene) -> bool:
    """The log ends with steps, no launcher or prefix says whose, and they are many or it holds earlier launches."""
    if scene.attempt.is_before_flush(lead) and is_sustained(scene.attempt.steps_after(lead)):
        return True
    if lead.cause == "rendezvous.port_in_use":  # no step comes before the ranks meet
        return len(scene.attempt.steps_after(lead)) >= ENOUGH_STEPS
    if scene.attempt.number == 0 or not lead.fatal or lead.rank is not None:
        return False
    reported = any(clue.kind in ("launcher", "exit") for clue in scene.clues)
    return not reported and len(scene.attempt.steps_after(lead)) >= ENOUGH_STEPS


def _may_have_lived_on(lead: Clue, scene: Scene) -> bool:
    """A handler or a side thread printed it, and nothing reports that a process ended."""
    raised = lead.raised
    if raised is None or raised.is_given_up:
        return False
    is_handled = lead.rank is None and not scene.has_status and bool(raised.logged_at or raised.in_thread)
    others = (
        clue
        for clue in scene.fates.standing
        if clue.origin != lead.origin and not (clue.raised and clue.raised.chained)
    )
    ends = (
        clue.fatal or clue.kind == "exit" or clue.cause == "job.killed" or "gives_up" in clue.fields for clue in others
    )
    return is_handled and not any(ends)


def described(suspect: Suspect, rivals: list[Suspect], scene: Scene) -> Finding:
    finding = suspect.finding or _finding(suspect, scene)
    contested = suspect is not rivals[0] or any(_contests(rival, suspect) for rival in rivals[1:])
    went_on = any(clue is suspect.lead for clue in scene.fates.doubtful)
    relaunched = _may_be_relaunched(suspect.lead, scene)
    if finding.confidence == "certain" and (contested or went_on or relaunched):
        finding.confidence = "likely"
    if relaunched:
        finding.notes.append("Steps follow this error. They were held in a buffer, unless the job was started again.")
    if suspect is rivals[0] and _may_have_lived_on(suspect.lead, scene):
        finding.notes.append(_DEAD_THREAD if suspect.lead.raised and suspect.lead.raised.in_thread else _UNSEEN_EXIT)
    elif went_on and suspect.lead.kind != "hang":
        finding.notes.append("Work went on for a while after this, so the job may have survived it.")
    if suspect is rivals[0]:
        finding.notes += [*_first_of_chain(finding, suspect.lead, scene), *about_launcher(finding, scene)]
        finding.notes += _about_finish(suspect.lead, scene)
    elif suspect.kind in ("waiting", "stopped"):
        finding.notes.append("This most likely follows from the first finding.")
    return finding


def _about_finish(lead: Clue, scene: Scene) -> list[str]:
    finish = scene.fates.finish or next((clue for clue in scene.clues if "reached" in clue.fields), None)
    if not (finish and (finish.surely_finishes or "reached" in finish.fields)):
        return _about_full_bar(lead, scene)
    if finish.source != lead.source:
        note = f"{finish.source}:{finish.line} says that the work is done. So this {_BESIDE_A_FINISH}."
        return [note] if lead.time is None and lead.rank is None else []
    # After a program's own error, its last words may have come out of a buffer, or from a `finally`.
    last = finish.last_line
    if lead.cause != "job.killed" and last > min(clue.number for clue in [lead, *scene.fates.standing]):
        return []
    return [f"Line {last:,} says that a run was done. See whether its results were saved before you repeat it."]


def _about_full_bar(lead: Clue, scene: Scene) -> list[str]:
    """A script often fails in the few lines after its loop, which ran for the first time."""
    if not (lead.raised and lead.raised.start and lead.cause == "app.exception"):
        return []
    course, start = scene.attempt.courses[lead.source], lead.raised.start
    steps = [*course.before_errors.steps(), *scene.attempt.steps(lead.source, 0, start)]
    last = next((step for step in reversed(steps) if start - _REASON_LINES <= step.line <= start), None)
    if not (last and last.is_last and last.minutes >= _LONG_MINUTES):
        return []
    return [
        f"A progress bar had just reached {last.fraction}, after {last.minutes:,} minutes. If that was the whole run, "
        "see whether its results were saved before you repeat it."
    ]


def _first_of_chain(finding: Finding, lead: Clue, scene: Scene) -> list[str]:
    """A handler that fails hides the exception that it was handling."""
    is_fetch = lead.cause == "data.download"
    if not (lead.raised and lead.raised.start and (is_fetch or lead.signature == EXCEPTION.id)):
        return []
    start, quoted = lead.raised.start, {line.line for line in finding.evidence}
    chain = (c for c in scene.clues if c.raised and c.raised.chained and (c.source, c.rank) == (lead.source, lead.rank))
    first = next((clue for clue in chain if start < clue.number < lead.number), None)
    if not (first and first.raised) or first.number in quoted or first.raised.message[:60] in lead.raised.message:
        return []
    if first.raised.passes_on:  # torch passes a worker's whole chain on as one message
        return []
    if is_fetch and first.raised.name != "FileNotFoundError":  # its client wraps one error in many
        return []
    if is_fetch:
        finding.details["first_tried"] = "folder"
    said = f"{first.raised.name}: {first.raised.message[:200]}".replace("`", "'")
    return [f"It came while another exception was being handled, on line {first.number:,}: {said}"]


def _contests(rival: Suspect, best: Suspect) -> bool:
    return rival.kind == "specific" or (rival.cause == "app.exception" and rival.lead.fatal and not best.lead.fatal)


def _finding(suspect: Suspect, scene: Scene) -> Finding:
    lead, cause = suspect.lead, scene.catalogue[suspect.cause]
    blamed = at_fault(suspect, scene)
    finding = cause.finding(_confidence(suspect), _summary(lead) or f"{cause.title}.")
    finding.evidence = _quoted(suspect, blamed)
    finding.details = {name: typed(value) for name, value in lead.fields.items()}
    name_culprits(finding, blamed, scene)
    finding.hosts = failed_hosts(suspect.clues) or finding.hosts
    if suspect.cause == "network.rdma":
        finding.notes += about_lost_peers(suspect.clues)
    if suspect.cause == "app.crash":
        finding.evidence[1:1] = [line for line in _errors_just_before(lead, scene) if line not in finding.evidence]
    if lead.role == "hint" or lead.tolerated:
        finding.notes.append("The job failed, and this is the only lead in the log. The line alone does not prove it.")
    elif lead.signature == exits.DECODED:
        finding.notes.append("The process left no message, so the signal is the only evidence.")
    return finding


def _errors_just_before(crash: Clue, scene: Scene) -> list[Evidence]:
    """Native code often gives its reason in words that no signature knows."""
    report = next((c.before for c in scene.clues if c.before and c.source == crash.source), None)
    excerpt = report or scene.attempt.courses[crash.source].tail
    known = {clue.number for clue in scene.attempt.clues if clue.source == crash.source and clue.role != "fact"}
    near = (pair for pair in excerpt.messages() if 0 < crash.number - pair[0] <= _REASON_LINES and pair[0] not in known)
    return [Evidence(crash.source, number, line.text.strip()[:400]) for number, line in near if reads_like_error(line)]


def _confidence(suspect: Suspect) -> Confidence:
    lead = suspect.lead
    if lead.role == "hint" or lead.tolerated:
        return "possible"
    if lead.signature == EXCEPTION.id:  # an error that the catalogue does not know looks just the same
        return "likely" if lead.fatal or (lead.raised and lead.raised.frames) else "possible"
    is_uncaught = lead.fatal or (lead.raised and lead.raised.in_worker)
    if is_uncaught and (lead.cause, lead.confidence) == ("app.exception", "possible"):
        return "likely"  # whatever its signature doubts, an exception ended the process
    return lead.confidence


def _summary(lead: Clue) -> str:
    if lead.signature != EXCEPTION.id:
        fields = defaultdict(lambda: "?", lead.fields)
        if lead.kind == "launcher" and (name := exits.signal_name(fields["sent"])).isalpha():
            fields["sent"] = f"SIG{name}"
        return lead.summary.format_map(fields)
    sequel = lead.raised.sequel if lead.raised else ""
    message = f"{lead.fields['message']} {sequel}".strip().replace("`", "'")
    return lead.fields["exception"] + (f": {message}" if message else " was raised, with no message.")


def frames_of(clue: Clue) -> list[Evidence]:
    """The traceback. Of a long one, the frames in the user's own code and the innermost."""
    frames = clue.raised.frames if clue.raised else []
    if len(frames) > _MOST_FRAMES:
        own = [frame for frame in frames[:-3] if not LIBRARY_FRAME.search(frame[1].body)]
        frames = own[3 - _MOST_FRAMES :] + frames[-3:]
    return [Evidence(clue.source, number, line.text.strip()[:400]) for number, line in frames]


def one_of_each(clues: list[Clue]) -> list[Evidence]:
    """One line of each kind."""
    kinds: dict[str, Clue] = {}
    for clue in clues:
        kinds.setdefault(clue.signature, clue)
    lines = {(clue.source, clue.line): clue.evidence() for clue in kinds.values()}
    return list(lines.values())[:_MOST_QUOTED]


def _quoted(suspect: Suspect, blamed: list[Clue]) -> list[Evidence]:
    """The deciding line comes first."""
    frames = frames_of(suspect.lead)
    return one_of_each([*suspect.clues, *blamed[:1]]) + (frames if suspect.cause == "app.exception" else frames[-2:])


def warning(clues: list[Clue], cause: str, why: str, scene: Scene) -> Finding:
    """Errors of one cause that did not end the job. `why` says how that is known."""
    lead = min(clues, key=lambda clue: (clue.role != "cause", not (clue.raised and clue.raised.frames)))
    count = sum(clue.count for clue in clues if clue.signature == lead.signature)
    summary = f"{why}{f' ({count:,} times)' if count > 1 else ''}: {_summary(lead) or lead.text[:300]}"
    finding = scene.catalogue[cause].finding("possible", summary, attempt=scene.attempt.number)
    if cause == "unknown":
        said = lead.fields.get("last_error", "").replace("`", "'")
        finding.title = "An error that did not end the job"
        finding.explanation = f"NCCL's reason is: {said}" if said else "Its reason is not in the log."
    elif cause == "app.exception":
        finding.explanation = "A Python exception was printed, by your code or a library, and did not end the job."
    if all(is_noise(clue) and clue.raised and clue.raised.in_library for clue in clues):
        finding.fixes, finding.futile, finding.confirm = [_IGNORED], [], ""
    elif cause in _OF_ANY_EXIT and any(lead is clue for clue in scene.fates.late):
        finding.fixes, finding.futile, finding.confirm = [_AT_EXIT], [], ""
    finding.evidence = one_of_each([lead, *clues]) + frames_of(lead)[-2:]
    finding.details = {name: typed(value) for name, value in lead.fields.items()}
    name_culprits(finding, clues, scene)
    return finding
