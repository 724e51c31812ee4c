"""Storage: full disks, failing mounts, and files that are damaged or raced for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from faultbook.classes import FailureClass, Limit, Plots, Probe

if TYPE_CHECKING:
    from faultbook.records.checks import Check
    from faultbook.records.diagnosis import Diagnosis


def _probe() -> Probe:
    from faultbook.classes.storage import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.storage import plots

    return plots


def _missed(diagnosis: Diagnosis, found: Sequence[Check]) -> str:
    from faultbook.classes.storage import checks

    return checks.missed(diagnosis, found)


CLASS = FailureClass(
    name="storage",
    check_prefix="storage.",
    notebook="04_storage.ipynb",
    probe=_probe,
    plots=_plots,
    missed=_missed,
    preflight_order=3,
    limits=[Limit("storage.space", "free_bytes", "Free disk space")],
)
