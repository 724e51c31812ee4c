"""Starting processes, and the file descriptors that they need."""

from faultbook.classes import FailureClass, Limit, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.fds import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.fds import plots

    return plots


CLASS = FailureClass(
    name="fds",
    check_prefix="fd.",
    notebook="02_spawn_and_descriptors.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=6,
    preflight_values={"children": 1},
    limits=[Limit("fd.spawn", "limit", "Open files")],
)
