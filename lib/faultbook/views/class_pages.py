"""The outputs of a class's notebook."""

from collections.abc import Sequence

from msgspec import structs

from faultbook.classes import all_classes, class_named
from faultbook.records.checks import WORST_FIRST, Check, Checks
from faultbook.records.diagnosis import Diagnosis, Finding
from faultbook.units import listed, moment
from faultbook.views import checks as checks_view
from faultbook.views import diagnosis as diagnosis_view
from faultbook.views import pages, watched
from faultbook.views.blocks import Block, Details, Heading, Text


def _own(name: str, diagnosis: Diagnosis) -> list[Finding]:
    return [finding for finding in diagnosis.findings if finding.notebook == class_named(name).notebook]


def log_pictures(diagnosis: Diagnosis) -> list[Block]:
    """Those of every class that has a finding."""
    blamed = [each for name, each in all_classes().items() if _own(name, diagnosis)]
    return [block for each in blamed for block in each.plots().from_log(diagnosis)]


def verdict(name: str, diagnosis: Diagnosis) -> list[Block]:
    page = pages.verdict(diagnosis, class_named(name).notebook)
    if diagnosis.findings and diagnosis.findings[0].notebook != class_named(name).notebook:
        page.insert(0, Text("This job's first cause does not belong to this notebook. The probe below still runs."))
    return page


def evidence(name: str, diagnosis: Diagnosis) -> list[Block]:
    run = watched.pictures(diagnosis.watched, name) if diagnosis.watched else []
    if not _own(name, diagnosis):
        return [Text("The log shows nothing of this class.", muted=True), *run]
    pictures = class_named(name).plots().from_log(diagnosis)
    return [*pictures, *run, *diagnosis_view.evidence(structs.replace(diagnosis, watched=None))]


def _whose(result: Checks, job_hosts: Sequence[str] | None, saved: object) -> Text:
    """A log describes the job then and a probe a machine now, so say how the two relate."""
    when = f"{listed(result.hosts)} at {moment(result.created)}"
    text = f"Saved in {saved}: measured on {when}." if saved else f"Measured on {when}."
    if job_hosts and not set(job_hosts) & set(result.hosts):
        text += f" THE JOB RAN ELSEWHERE, on {listed(job_hosts)}: set `launcher` or `results` to measure there."
        return Text(text)
    if job_hosts is not None and not job_hosts:
        text += " The log names no host: this speaks for the job only if it ran here, in the same container."
    return Text(text, muted=True)


def measured(result: Checks, diagnosis: Diagnosis, is_example: bool, saved: object) -> list[Block]:
    page: list[Block] = [_whose(result, None if is_example else diagnosis.hosts, saved)]
    if len(result.hosts) > 1:
        page.append(checks_view.banner(result.checks))
        worst = min(result.checks, key=lambda check: WORST_FIRST.index(check.status)).host
        page.append(Text(f"The worst of the {len(result.hosts):,} hosts:"))
        result = structs.replace(result, checks=[check for check in result.checks if check.host == worst])
    return page + checks_view.blocks(result, diagnosis)


def beside_nccl_tests(result: Checks | None, diagnosis: Diagnosis, others: list[Check]) -> list[Block]:
    from faultbook.classes.collectives import plots as collectives

    if not others:
        return [Text("No nccl-tests output was named.", muted=True)]
    return collectives.from_probe(result.checks if result else [], diagnosis, others)


def fixes(name: str, diagnosis: Diagnosis, result: Checks | None, kinds: Sequence[Finding]) -> list[Block]:
    """`kinds` carries the catalogue's advice for each cause of the class."""
    own = _own(name, diagnosis)[:1]
    page: list[Block] = []
    for finding in own:
        page += [Text(f"For `{finding.cause}`: {finding.title}."), *diagnosis_view.advice(finding)]
    rest = [kind for kind in kinds if kind.cause not in [finding.cause for finding in own]]
    page += [Heading("The other causes of this class" if own else "The causes of this class")] if rest else []
    page += [Details(f"{k.title} (`{k.cause}`)", [Text(k.explanation), *diagnosis_view.advice(k)]) for k in rest]
    if name == "collectives":
        from faultbook.classes.collectives import plots as collectives

        page += collectives.settings(diagnosis, result.versions.get("torch") if result else None)
    return page
