"""Running out of memory, on the GPU or on the host."""

from faultbook.classes import FailureClass, Limit, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.memory import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.memory import plots

    return plots


CLASS = FailureClass(
    name="memory",
    check_prefix="memory.",
    notebook="05_memory.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=2,
    limits=[Limit("memory.limit", "limit_bytes", "Memory limit"), Limit("memory.host", "total_bytes", "Host memory")],
)
