"""Shared memory: a /dev/shm that is too small or full."""

from faultbook.classes import FailureClass, Limit, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.shm import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.shm import plots

    return plots


CLASS = FailureClass(
    name="shm",
    check_prefix="shm.",
    notebook="01_shared_memory.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=1,
    preflight_names={"path": "shm_path"},
    limits=[Limit("shm.capacity", "total_bytes", "Shared memory")],
)
