"""The pictures of a hang, and the settings that govern one."""

from faultbook.diagnosis.hangs.settings import GLOO_DUMP, TIMEOUTS, recorders
from faultbook.records.checks import Check
from faultbook.records.diagnosis import Diagnosis, Finding
from faultbook.units import duration_text
from faultbook.views import hangs_grid, hangs_waits, sweep
from faultbook.views.blocks import Block, Code, Details, Heading, Table, Text

_EXAMPLE_TIMEOUT_S = 3600


def _hung(diagnosis: Diagnosis | None) -> Finding | None:
    return next((finding for finding in diagnosis.findings if finding.hang), None) if diagnosis else None


def from_log(diagnosis: Diagnosis) -> list[Block]:
    finding = _hung(diagnosis)
    if not (finding and finding.hang):
        return []
    return [*hangs_grid.pictures(finding, finding.hang), *hangs_waits.pictures(finding, finding.hang)]


def from_probe(checks: list[Check], diagnosis: Diagnosis | None, others: list[Check] | None = None) -> list[Block]:
    """`others` are sweeps to plot beside ours, such as those of nccl-tests."""
    finding = _hung(diagnosis)
    return sweep.pictures(checks, finding.hang if finding else None, others or ())


def settings(diagnosis: Diagnosis | None, torch_version: str | None) -> list[Block]:
    """The version that the log states wins over `torch_version`, which is usually this machine's."""
    facts, finding = diagnosis.facts if diagnosis else {}, _hung(diagnosis)
    hang = finding.hang if finding else None
    seconds = hang.suggested_timeout_s if hang and hang.suggested_timeout_s else _EXAMPLE_TIMEOUT_S
    blocks: list[Block] = [Heading("Where the timeout is set")]
    if hang and hang.timeout_s:
        in_force = duration_text(hang.timeout_s)
        blocks.append(Text(f"The timeout in force was {in_force}. If you set another, it never reached the group."))
    rows = [
        (
            f"{s.name} (this job)" if key == facts.get("framework") else s.name,
            s.default,
            f"`{s.code(seconds)}`. {s.trap}",
        )
        for key, s in sorted(TIMEOUTS.items(), key=lambda item: item[0] != facts.get("framework"))
    ]
    blocks += [Table(["Created by", "Default", "Setting"], rows), Heading("Record the next hang")]
    version = facts.get("torch_version") or torch_version
    ranges = recorders(version)
    if len(ranges) == 1:
        blocks.append(Text(f"{'The log shows' if facts.get('torch_version') else 'This is for'} torch {version}."))
    for name, code in ranges:
        blocks += [Text(f"For {name}, on every node:"), Code(code)]
    gloo: list[Block] = [Text("Gloo records calls too, but never writes them out by itself:"), Code(GLOO_DUMP)]
    return [*blocks, Details("On Gloo", gloo)]
