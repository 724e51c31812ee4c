"""A postmortem as one page."""

from collections.abc import Sequence

from msgspec import structs

from faultbook.classes import all_classes
from faultbook.records.account import Postmortem
from faultbook.records.checks import WORST_FIRST, Check, Checks
from faultbook.records.diagnosis import Action, Diagnosis
from faultbook.units import listed, moment
from faultbook.views import checks as checks_view
from faultbook.views import cluster, drills, pages, stack_groups, timeline, watched
from faultbook.views import diagnosis as diagnosis_view
from faultbook.views.blocks import Badge, Block, Code, Details, Heading, Items, Table, Text

_ACTIONS: dict[Action, str] = {
    "requeue": "the job can be started again as it is",
    "exclude_hosts": "start the job again without the hosts at fault",
    "fix_first": "the job will fail again until this is fixed",
    "investigate": "find out more before the job is started again",
}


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
    return diagnosis_view.evidence(structs.replace(diagnosis, watched=None)) + pages.log_pictures(diagnosis)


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
    changes = [
        f"{name} from {before.options[name]} to {value}"
        for name, value in after.options.items()
        if before.options.get(name, value) != value
    ]
    table = Table(["Check", "Before", first, "After", last], rows) if rows else Text("No check changed.")
    if not changes:
        return [Heading(f"The {after.probe} checks, before and after"), table]
    caution = f"The question changed too: {', '.join(changes)}. So this does not show that the machine was fixed."
    return [Heading(f"The {after.probe} checks, for two different settings"), Text(caution), table]


def _fix(report: Postmortem, diagnosis: Diagnosis | None) -> list[Block]:
    page = diagnosis_view.advice(diagnosis.findings[0]) if diagnosis and diagnosis.findings else []
    runs: dict[str, list[Checks]] = {}
    for result in report.probes:
        runs.setdefault(result.probe, []).append(result)
    for results in runs.values():
        page += _before_and_after(results[0], results[-1]) if len(results) > 1 else []
    if page and all(len(results) < 2 for results in runs.values()):
        page.append(Text("No check was run both before and after a fix.", muted=True))
    return page


def _at_a_glance(report: Postmortem) -> list[Block]:
    """The outcome, the action, and how the last run of each probe stands."""
    rows: list[list[str | Badge]] = []
    if diagnosis := report.diagnosis:
        rows.append(["Outcome", pages.outcome_text(diagnosis)])
        for best in diagnosis.findings[:1]:
            hosts = f" ({listed(best.hosts)})" if best.action == "exclude_hosts" else ""
            rows.append(["Action", f"`{best.action}`: {_ACTIONS[best.action]}{hosts}."])
    for result in {result.probe: result for result in report.probes}.values():
        top = checks_view.banner(result.checks)
        kind = all_classes().get(result.probe)
        missed = kind.probe().missed(diagnosis, result.checks) if kind and diagnosis else ""
        badge = checks_view.badge("not_measured") if missed and top.label == "pass" else Badge(top.tone, top.label)
        rows.append([badge, f"The {result.probe} probe. {top.title}. {missed}".strip()])
    return [Table([], rows)] if rows else []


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


def _reproduced(report: Postmortem) -> list[Block]:
    folded: list[Block] = [
        Details(f"{'An edit of the' if run.edited else 'The'} drill `{run.name}` ({run.fidelity})", drills.blocks(run))
        for run in report.drills
    ]
    note = Text("A drill is a small job of its own. What cures it has not thereby cured this job.", muted=True)
    return [note, *folded] if folded else []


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
    diagnosis = report.diagnosis and pages.with_sizes(report.diagnosis, [c for r in report.probes for c in r.checks])
    run = watched.blocks(diagnosis.watched) if diagnosis and diagnosis.watched else []
    stacks = [block for result in report.stacks for block in stack_groups.blocks(result)]
    return [
        Heading(title(report), 1),
        Text(f"Written {moment(report.created)}. {removed_text(report.removed)}", muted=True),
        *(diagnosis_view.verdict(diagnosis) if diagnosis else [Text("No log was given.")]),
        *_at_a_glance(report),
        *_section("Notes", _notes(report.notes.text)),
        *_section("Action items", _bullets(report.notes.actions)),
        *_section("Evidence", _evidence(diagnosis) if diagnosis else []),
        *_section("Timeline", [*timeline.pictures(diagnosis), *pages.first_events(diagnosis)] if diagnosis else []),
        *_section("The watched run", run),
        *_section("Stacks", stacks),
        *_section("Fix", _fix(report, diagnosis)),
        *_section("Ruled out", _bullets(report.ruled_out) or [Text("Nothing was ruled out by measurement.")]),
        *_section("Not measured", _bullets(report.not_measured)),
        *_section("Measurements", _measured(report)),
        *_section("Reproduced", _reproduced(report)),
        *_section("Versions and limits", _setting(report)),
    ]
