"""Collectives that time out, or on which the ranks disagree."""

from faultbook.classes import FailureClass, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.collectives import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.collectives import plots

    return plots


CLASS = FailureClass(
    name="collectives",
    check_prefix="collective.",
    notebook="03_collective_timeouts.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=7,
    preflight_values={"ranks": None},  # every idle GPU, whatever the size of the job
    preflight_names={"timeout": "collective_timeout"},
)
