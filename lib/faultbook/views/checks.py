"""A probe's checks: the verdict, the table, the pictures and the fixes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from faultbook.classes import all_classes, class_named
from faultbook.records.base import Fix
from faultbook.records.checks import WORST_FIRST, Check, Checks, Status
from faultbook.records.diagnosis import Diagnosis
from faultbook.views.blocks import Badge, Banner, Block, Details, Heading, Items, Table, Text, Tone

TONES: dict[Status, Tone] = {"fail": "bad", "warn": "warn", "not_measured": "neutral", "pass": "good"}


def badge(status: Status) -> Badge:
    return Badge(TONES[status], status.replace("_", " "))


def fix_list(fixes: Iterable[Fix], ordered: bool = True) -> Items:
    return Items(list(dict.fromkeys((fix.text, fix.code) for fix in fixes)), ordered)


def banner(checks: Sequence[Check]) -> Banner:
    deciding = [check for check in checks if not (check.optional and check.status == "not_measured")] or checks
    if not deciding:
        return Banner("neutral", "not measured", "No check ran")
    worst = min(deciding, key=lambda check: WORST_FIRST.index(check.status))
    counts = Counter(check.status for check in checks)
    words = {"fail": "failed", "warn": "with a warning", "not_measured": "not measured", "pass": "passed"}
    tally = ", ".join(f"{counts[status]:,} {words[status]}" for status in WORST_FIRST if counts[status])
    hosts = {check.host for check in checks}
    where = worst.host if len(hosts) == 1 else f"{len(hosts):,} hosts"
    return Banner(TONES[worst.status], badge(worst.status).text, f"Checks on {where}: {tally}", worst.summary)


def table(checks: Sequence[Check], said: str = "") -> Table:
    """`said` is a summary that stands right above the table."""
    return Table([], [(badge(c.status), f"`{c.id}`", "As above." if c.summary == said else c.summary) for c in checks])


def pictures(result: Checks, diagnosis: Diagnosis | None = None) -> list[Block]:
    if result.probe not in all_classes():
        return []
    return class_named(result.probe).plots().from_probe(result.checks, diagnosis)


def fixes(checks: Sequence[Check], folded: bool) -> list[Block]:
    needed = [
        fix for status in WORST_FIRST if status != "pass" for c in checks if c.status == status for fix in c.fixes
    ]
    if not needed:
        return []
    return [Details("Fixes for these checks", [fix_list(needed)])] if folded else [Heading("Fix"), fix_list(needed)]


def blocks(result: Checks, diagnosis: Diagnosis | None = None, fold_fixes: bool = False) -> list[Block]:
    top = banner(result.checks)
    rows: list[Block] = [table(result.checks, top.text)]
    if all(check.summary == top.text for check in result.checks):
        rows = [Text(", ".join(f"`{check.id}`" for check in result.checks), muted=True)] if result.checks[1:] else []
    return [top, *rows, *pictures(result, diagnosis), *fixes(result.checks, fold_fixes)]
