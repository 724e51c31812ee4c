"""Which drills there are, and the text of each run. Imports no torch."""

import difflib
from functools import cache

import msgspec
from msgspec import Struct

from faultbook.classes import FOLDER, all_classes
from faultbook.errors import FaultbookError
from faultbook.records.drills import DrillSummary


class Change(Struct, forbid_unknown_fields=True):
    text: str
    edits: list[tuple[str, str]]  # old and new text of the job, where the old occurs once
    why: str = ""  # why it works, or why it does not

    def applied(self, job: str) -> str:
        for old, new in self.edits:
            assert job.count(old) == 1, f"the job must hold {old!r} once"
            job = job.replace(old, new)
        return job


class Plan(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str
    cause: str
    description: str
    ranks: list[int] = []  # at fault
    # Of the drills with one cause, a notebook runs this one if the log gives the probe's option of this name.
    when_log_gives: str = ""
    attempts: list[Change] = []
    fix: Change
    class_: str = ""  # set from the folder that holds it

    def job(self) -> str:
        return (FOLDER / self.class_ / "drills" / f"{self.name.replace('-', '_')}.py").read_text("utf-8")


@cache
def plans() -> dict[str, Plan]:
    found: dict[str, Plan] = {}
    with_drills = [path.parent.parent.name for path in sorted(FOLDER.glob("*/drills/drills.toml"))]
    for name in (name for name in dict.fromkeys([*all_classes(), *with_drills]) if name in with_drills):
        listed = msgspec.toml.decode((FOLDER / name / "drills/drills.toml").read_bytes(), type=dict[str, list[Plan]])
        found |= {plan.name: msgspec.structs.replace(plan, class_=name) for plan in listed["drill"]}
    return found


def plan_of(name: str) -> Plan:
    if not isinstance(name, str) or name not in plans():
        close = difflib.get_close_matches(str(name), plans(), n=1)
        hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(plans())}"
        raise FaultbookError(f"no drill is named {name!r}: {hint}")
    return plans()[name]


def summaries(class_: str | None = None) -> list[DrillSummary]:
    """Every drill, or those of one class, whose first is the one to try first."""
    chosen = [plan for plan in plans().values() if class_ in (None, plan.class_)]
    return [DrillSummary(name=p.name, class_=p.class_, cause=p.cause, description=p.description) for p in chosen]
