"""What the measurements rule out, what they leave open, and the limits that they found."""

from collections.abc import Sequence

from faultbook.classes import all_classes, class_named
from faultbook.records.checks import Check, Checks
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import rate_text, size_text

_MOST_HOSTS = 4


def _on(checks: Sequence[Check]) -> str:
    hosts = list(dict.fromkeys(check.host for check in checks))
    return ", ".join(hosts) if len(hosts) <= _MOST_HOSTS else f"{len(hosts):,} hosts"


def _by_class(probes: Sequence[Checks]) -> dict[str, list[Check]]:
    return {name: [check for result in probes for check in result.of_class(name)] for name in all_classes()}


def ruled_out(diagnosis: Diagnosis | None, probes: Sequence[Checks]) -> list[str]:
    """A class that never failed a check and that the log does not blame. A pass after a fix rules nothing out."""
    findings = [*diagnosis.findings, *diagnosis.warnings] if diagnosis else []
    lines = []
    for hang in (finding.hang for finding in findings[:1]):
        if hang and hang.explaining_bytes_per_s:
            lines.append(f"Bandwidth, unless a link ran below {rate_text(hang.explaining_bytes_per_s)}.")
    for name, checks in _by_class(probes).items():
        deciding = [check for check in checks if not (check.optional and check.status == "not_measured")]
        blamed = any(finding.notebook == class_named(name).notebook for finding in findings)
        ran_there = diagnosis.ran_on({check.host for check in checks if not check.added_from}) if diagnosis else None
        if deciding and all(check.status == "pass" for check in deciding) and not blamed and ran_there is not False:
            proviso = "" if ran_there else ", if the job ran there"
            lines.append(f"Class `{name}`: its checks passed on {_on(checks)} when they ran{proviso}.")
            if gaps := dict.fromkeys(f"`{check.id}`" for check in checks if check.status == "not_measured"):
                lines[-1] += f" That does not cover {', '.join(gaps)}."
    return lines


def not_measured(diagnosis: Diagnosis | None, probes: Sequence[Checks]) -> list[str]:
    classes, lines = _by_class(probes), []
    if unprobed := [f"`{name}`" for name, checks in classes.items() if not checks]:
        lines.append(f"No probe was run for {', '.join(unprobed)}.")
    probed_hosts = {check.host for checks in classes.values() for check in checks}
    if diagnosis and diagnosis.ran_on(probed_hosts) is False:
        lines.append(f"No probe ran where the job did ({', '.join(diagnosis.named_hosts[:_MOST_HOSTS])}).")
    for name, checks in classes.items():
        if diagnosis and checks and (missed := class_named(name).probe().missed(diagnosis, checks)):
            lines.append(missed)
    latest = {(check.id, check.host): check for checks in classes.values() for check in checks}
    gaps: dict[str, list[Check]] = {}
    for check in latest.values():
        if check.status == "not_measured":
            gaps.setdefault(check.summary, []).append(check)
    for reason, checks in list(gaps.items())[:20]:
        ids = ", ".join(dict.fromkeys(f"`{check.id}`" for check in checks))
        lines.append(f"{ids} on {_on(checks)}: {reason}")
    if diagnosis and not diagnosis.watched:
        lines.append("The job itself was not watched while it ran.")
    return lines


def limits(probes: Sequence[Checks]) -> dict[str, str]:
    """The tightest of each limit that was ever measured."""
    found: dict[str, str] = {}
    for check_id, key, label in (limit for each in all_classes().values() for limit in each.limits):
        checks = [c for r in probes for c in r.checks if c.id == check_id and isinstance(c.measured.get(key), int)]
        if checks:
            value, host = min((check.measured[key], check.host) for check in checks)
            found[label] = f"{size_text(value) if key.endswith('bytes') else f'{value:,}'} on {host}"
    return found
