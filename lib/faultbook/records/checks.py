"""What a probe found on a machine, at the time that it ran."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from faultbook.classes import class_named
from faultbook.records.base import Fix, Result

Status = Literal["pass", "warn", "fail", "not_measured"]
WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "not_measured", "pass")
ALL_NODES = "all nodes"  # the host of a check that is about no node in particular


class Check(Struct, kw_only=True):
    id: str
    host: str
    status: Status
    summary: str
    measured: dict[str, Any] = {}
    fixes: list[Fix] = []
    # Its class counts as measured without it: the GPU copy of the shm probe, on a machine with no GPU.
    optional: bool = False


class Checks(Result, kw_only=True, tag="checks"):
    checks: list[Check]
    probe: str = ""  # the name of a class, "preflight" or "spawn"
    options: dict[str, Any] = {}

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(check.host for check in self.checks))

    def of_class(self, name: str) -> list[Check]:
        return [check for check in self.checks if check.id.startswith(class_named(name).check_prefix)]

    def objections(self, require: Iterable[str] = ()) -> list[str]:
        """Why a gate stays shut: the failed checks, and the required classes that were not measured."""
        reasons = [f"{c.id} failed on {c.host}: {c.summary}" for c in self.checks if c.status == "fail"]
        for name in require:
            checks = self.of_class(name)
            gaps = [c for c in checks if c.status == "not_measured"]
            if len(gaps) < len(checks):
                gaps = [c for c in gaps if not c.optional]
            if gaps:
                reasons.append(f"{name} is required, but {gaps[0].id} was not measured: {gaps[0].summary}")
            elif not checks:
                reasons.append(f"{name} is required, but none of its checks ran")
        return reasons
