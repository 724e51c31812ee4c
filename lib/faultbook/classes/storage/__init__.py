"""Storage: full disks, failing mounts, and files that are damaged or raced for."""

from faultbook.classes import FailureClass, Limit, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.storage import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.storage import plots

    return plots


CLASS = FailureClass(
    name="storage",
    check_prefix="storage.",
    notebook="04_storage.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=3,
    limits=[Limit("storage.space", "free_bytes", "Free disk space")],
)
