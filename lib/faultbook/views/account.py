"""A postmortem as one page."""

from collections.abc import Sequence

from msgspec import structs

from faultbook.records.account import Postmortem
from faultbook.records.checks import WORST_FIRST, Check, Checks
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import listed, moment
from faultbook.views import checks as checks_view
from faultbook.views import class_pages, cluster, drills, pages, stack_groups, timeline, watched
from faultbook.views import diagnosis as diagnosis_view
from faultbook.views.blocks import Badge, Block, Code, Details, Heading, Items, Table, Text


def title(report: Postmortem) -> str:
    findings = report.diagnosis.findings if report.diagnosis else []
    return report.notes.title or (f"Postmortem: {findings[0].title}" if findings else "Postmortem")


def removed_text(removed: dict[str, int] | None) -> str:
    if removed is None:
        return "Redaction was off: this may hold secrets."
    counts = ", ".join(f"{kind} ({count:,})" for kind, count in removed.items())
    return f"Removed: {counts}." if counts else "Redaction found nothing to remove."


def _section(heading: str, blocks: Sequence[Block]) -> list[Block]:
    return [Heading(heading, 2), *blocks] if blocks else []


def _bullets(lines: Sequence[str]) -> list[Block]:
    return [Items([(line, "") for line in lines])] if lines else []


def _notes(text: str) -> list[Block]:
    """A line is a paragraph, and what stands between lines of ``` is shown as it is."""
    page: list[Block] = []
    for at, piece in enumerate(text.split("```")):
        lines = [line for line in piece.splitlines() if line.strip()]
        page += [Code(piece)] if at % 2 and lines else map(Text, lines)
    return page


def _evidence(diagnosis: Diagnosis) -> list[Block]:
    return diagnosis_view.evidence(structs.replace(diagnosis, watched=None)) + class_pages.log_pictures(diagnosis)


def _cell(check: Check | None) -> list[str | Badge]:
    return [checks_view.badge(check.status), check.summary] if check else ["", "not run"]


def _before_and_after(before: Checks, after: Checks) -> list[Block]:
    """For each check, its worst result in either run."""

    def worst(result: Checks) -> dict[str, Check]:
        ordered = sorted(result.checks, key=lambda check: WORST_FIRST.index(check.status), reverse=True)
        return {check.id: check for check in ordered}

    old, new = worst(before), worst(after)
    changed = [id for id in {**old, **new} if id not in old or id not in new or old[id].status != new[id].status]
    failing = [id for id in new if id not in changed and new[id].status in ("fail", "warn")]
    rows = [[f"`{id}`", *_cell(old.get(id)), *_cell(new.get(id))] for id in changed + failing]
    first, last = (f"{listed(result.hosts)}, {moment(result.created)}" for result in (before, after))
    page: list[Block] = [Heading(f"The {after.probe} checks, before and after")]
    page.append(Table(["Check", "Before", first, "After", last], rows) if rows else Text("No check changed."))
    options = [
        f"{k} from {before.options.get(k)} to {v}" for k, v in after.options.items() if before.options.get(k) != v
    ]
    return page + ([Text(f"The question changed too: {', '.join(options)}.")] if options else [])


def _fix(report: Postmortem) -> list[Block]:
    findings = report.diagnosis.findings if report.diagnosis else []
    page = diagnosis_view.advice(findings[0]) if findings else []
    runs: dict[str, list[Checks]] = {}
    for result in report.probes:
        runs.setdefault(result.probe, []).append(result)
    for results in runs.values():
        page += _before_and_after(results[0], results[-1]) if len(results) > 1 else []
    if page and all(len(results) < 2 for results in runs.values()):
        page.append(Text("No check was run both before and after a fix.", muted=True))
    return page


def _measured(report: Postmortem) -> list[Block]:
    page: list[Block] = []
    for result in report.probes:
        page.append(Heading(f"{result.probe} on {listed(result.hosts)}, {moment(result.created)}"))
        if result.probe == "preflight":
            page += cluster.blocks(result)
        else:
            page += checks_view.blocks(result, report.diagnosis, fold_fixes=report.diagnosis is not None)
    note = Text("Each probe describes a machine at the time shown, not the job when it failed.", muted=True)
    return [note, *page] if page else []


def _setting(report: Postmortem) -> list[Block]:
    rows = []
    if report.diagnosis:
        rows += [
            ("Logs", pages.inputs(report.diagnosis)),
            ("The job, as its log states", pages.job_facts(report.diagnosis)),
        ]
    for result in report.probes:
        rows.append((f"{result.probe} on {listed(result.hosts)}", pages.versions_text(result.versions)))
    rows += [*report.limits.items(), ("This account", pages.versions_text(report.versions))]
    return [Table([], list(dict.fromkeys(row for row in rows if row[1])))]


def blocks(report: Postmortem) -> list[Block]:
    diagnosis = report.diagnosis
    run = watched.blocks(diagnosis.watched) if diagnosis and diagnosis.watched else []
    stacks = [block for result in report.stacks for block in stack_groups.blocks(result)]
    return [
        Heading(title(report), 1),
        Text(f"Written {moment(report.created)}. {removed_text(report.removed)}", muted=True),
        *(diagnosis_view.verdict(diagnosis) if diagnosis else [Text("No log was given.")]),
        *_section("Notes", _notes(report.notes.text)),
        *_section("Action items", _bullets(report.notes.actions)),
        *_section("Evidence", _evidence(diagnosis) if diagnosis else []),
        *_section("Timeline", [*timeline.pictures(diagnosis), *pages.first_events(diagnosis)] if diagnosis else []),
        *_section("The watched run", run),
        *_section("Stacks", stacks),
        *_section("Fix", _fix(report)),
        *_section("Ruled out", _bullets(report.ruled_out) or [Text("Nothing was ruled out by measurement.")]),
        *_section("Not measured", _bullets(report.not_measured)),
        *_section("Measurements", _measured(report)),
        *_section(
            "Reproduced", [Details(f"The drill `{d.name}` ({d.fidelity})", drills.blocks(d)) for d in report.drills]
        ),
        *_section("Versions and limits", _setting(report)),
    ]
