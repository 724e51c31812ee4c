"""GPUs that are broken, wrongly assigned, or without a driver that fits."""

from collections.abc import Mapping

from faultbook.classes import FailureClass, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.gpu import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.gpu import plots

    return plots


def _patterns() -> Mapping[str, str]:
    from faultbook.classes.gpu import xids

    return xids.patterns()


CLASS = FailureClass(
    name="gpu",
    check_prefix="gpu.",
    notebook="07_gpu_health.ipynb",
    probe=_probe,
    plots=_plots,
    patterns=_patterns,
    preflight_order=5,
)
