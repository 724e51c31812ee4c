"""Join a diagnosis, measurements and notes into one account."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from faultbook.children import Progress
from faultbook.errors import FaultbookError
from faultbook.files import PathLike, write_atomically
from faultbook.records.account import Notes, Postmortem
from faultbook.records.checks import Checks
from faultbook.records.drills import Drill
from faultbook.records.live import Stacks
from faultbook.reports import coverage
from faultbook.reports.exports import exporter
from faultbook.reports.gathering import Material, gather
from faultbook.reports.redaction import redacted


def _telling(runs: Sequence[Checks]) -> list[Checks]:
    """Of one probe's runs on one subject: the first that failed, or else the first, and the last if it differs."""

    def statuses(result: Checks) -> list[tuple[str, str]]:
        return [(check.id, check.status) for check in result.checks]

    first = next((run for run in runs if run.objections()), runs[0])
    is_news = first is not runs[-1] and (statuses(first) != statuses(runs[-1]) or first.objections())
    return [first, runs[-1]] if is_news else [runs[-1]]


def _probes(material: Material) -> list[Checks]:
    results = sorted((r for r in material.results if isinstance(r, Checks)), key=lambda result: result.created)
    subjects: dict[object, list[Checks]] = {}
    for result in results:
        subjects.setdefault((result.probe, str(result.options.get("path")), *result.probed_hosts), []).append(result)
    kept = {id(result) for runs in subjects.values() for result in _telling(runs)}
    return [result for result in results if id(result) in kept]


def assemble(
    material: Material, notes: Notes, *, redact: bool, alias_hosts: bool, progress: Progress | None = None
) -> Postmortem:
    if alias_hosts and not redact:
        raise FaultbookError("aliasing hosts is a part of redaction, which was turned off")
    diagnosis, probes = material.diagnosis, _probes(material)
    causes = [finding.cause for finding in diagnosis.findings] if diagnosis else []
    drills = {
        (d.name, d.edited and d.fixed.diff): d
        for d in material.results
        if isinstance(d, Drill) and (not diagnosis or d.cause in causes)
    }
    report = Postmortem(
        notes=notes.over(material.notes),
        diagnosis=diagnosis,
        probes=probes,
        drills=list(drills.values()),
        stacks=[result for result in material.results if isinstance(result, Stacks)],
        ruled_out=coverage.ruled_out(diagnosis, probes),
        not_measured=[
            *(f"A file of the case was left out: {sentence}." for sentence in material.damaged),
            *coverage.not_measured(diagnosis, probes),
        ],
        limits=coverage.limits(probes),
    )
    if redact:
        gone = material.logs.search(diagnosis, alias_hosts, progress)
        if gone and not material.removed:
            others = f" and {len(gone) - 1:,} more" if len(gone) > 1 else ""
            report.not_measured.append(f"Only the quoted lines of {gone[0]}{others} were at hand for redaction.")
        report, removed = redacted(report, alias_hosts=alias_hosts, known=material.logs.learnt)
        report.removed = dict(Counter(material.removed) + Counter(removed))
    return report


def export(report: Postmortem, out: PathLike, force: bool) -> Path:
    return write_atomically(out, exporter(Path(out))(report), replace=force)


def as_notes(title: str, notes: str, actions: str | Sequence[str]) -> Notes:
    if not isinstance(actions, Iterable | None):
        raise FaultbookError(f"actions must be text or a list of lines, not {actions!r}")
    lines = actions.splitlines() if isinstance(actions, str) else actions or ()
    return Notes(
        title=str(title or ""),
        text=str(notes or ""),
        actions=[str(line).strip() for line in lines if str(line).strip()],
    )


def postmortem(
    *paths: PathLike,
    out: PathLike | None = None,
    title: str = "",
    notes: str = "",
    actions: Sequence[str] = (),
    redact: bool = True,
    alias_hosts: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Postmortem:
    """One account of an incident, from a case, logs, dumps, a watched run and saved results.

    `out` also writes it, as .html, .ipynb, .md or .json. A file that exists is replaced only with `force`.
    """
    if out is not None:
        exporter(Path(out))  # refuse a bad name before a long read
    material = gather(paths, progress)
    report = assemble(
        material, as_notes(title, notes, actions), redact=redact, alias_hosts=alias_hosts, progress=progress
    )
    if out is not None:
        export(report, out, force)
    return report
