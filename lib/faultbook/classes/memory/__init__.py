"""Running out of memory, on the GPU or on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from faultbook.classes import FailureClass, Limit, Plots, Probe

if TYPE_CHECKING:
    from faultbook.records.checks import Check
    from faultbook.records.diagnosis import Diagnosis


def _probe() -> Probe:
    from faultbook.classes.memory import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.memory import plots

    return plots


def _missed(diagnosis: Diagnosis, found: Sequence[Check]) -> str:
    from faultbook.classes.memory import checks

    return checks.missed(diagnosis, found)


CLASS = FailureClass(
    name="memory",
    check_prefix="memory.",
    notebook="05_memory.ipynb",
    probe=_probe,
    plots=_plots,
    missed=_missed,
    preflight_order=2,
    limits=[Limit("memory.limit", "limit_bytes", "Memory limit"), Limit("memory.host", "total_bytes", "Host memory")],
)
