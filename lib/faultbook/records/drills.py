"""A small job that failed, and the same job with its fix."""

from typing import Literal

from msgspec import Struct, field

from faultbook.records.base import Result
from faultbook.records.diagnosis import Finding


class Run(Struct, kw_only=True):
    returncode: int
    log: str
    folder: str | None = None
    change: str = ""  # what was done to the broken job, in words
    why: str = ""  # why that works, or does not
    diff: str = ""  # and in lines
    seconds: float | None = None
    findings: list[Finding] = []  # triage's reading of the log and any recorder dumps


class Drill(Result, kw_only=True, tag="drill"):
    name: str
    cause: str
    fidelity: Literal["real", "simulated"]
    description: str = ""
    notes: list[str] = []  # what confined the job; in a simulation, what stood in for what, and why
    diff: str  # the whole job, with the fix marked
    broken: Run
    attempts: list[Run] = []
    fixed: Run
    surprises: list[str] = []  # where it did not behave as described
    edited: bool = False  # `fixed` ran the user's own version of the job, which may well fail

    @property
    def runs(self) -> dict[str, Run]:
        attempts = {f"attempt {number}": run for number, run in enumerate(self.attempts, 1)}
        return {"broken": self.broken, **attempts, "yours" if self.edited else "fixed": self.fixed}


class DrillSummary(Struct, kw_only=True):
    name: str
    class_: str = field(name="class")
    cause: str
    description: str


class DrillList(Result, kw_only=True, tag="drills"):
    drills: list[str]
    summaries: list[DrillSummary] = []
