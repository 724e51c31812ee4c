"""Collectives that time out, or on which the ranks disagree."""

from __future__ import annotations

from typing import TYPE_CHECKING

from faultbook.classes import FailureClass, Plots, Probe

if TYPE_CHECKING:
    from faultbook.records.diagnosis import Diagnosis
    from faultbook.views.blocks import Block


def _probe() -> Probe:
    from faultbook.classes.collectives import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.collectives import plots

    return plots


def _settings(diagnosis: Diagnosis, torch_version: str | None) -> list[Block]:
    from faultbook.classes.collectives import plots

    return plots.settings(diagnosis, torch_version)


CLASS = FailureClass(
    name="collectives",
    check_prefix="collective.",
    notebook="03_collective_timeouts.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=7,
    after_fixes=_settings,
    preflight_values={"ranks": None},  # every idle GPU, whatever the size of the job
    preflight_names={"timeout": "collective_timeout"},
)
