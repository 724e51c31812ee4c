"""Ranks that cannot find or reach each other."""

from faultbook.classes import FailureClass, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.network import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.network import plots

    return plots


CLASS = FailureClass(
    name="network",
    check_prefix="network.",
    notebook="06_rendezvous_and_network.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=4,
)
