"""Jobs that fail before their first step: packages, compilers, downloads, limits on threads, and launch settings."""

from faultbook.classes import FailureClass, Limit, Plots, Probe


def _probe() -> Probe:
    from faultbook.classes.environment import checks

    return checks


def _plots() -> Plots:
    from faultbook.classes.environment import plots

    return plots


CLASS = FailureClass(
    name="environment",
    check_prefix="environment.",
    notebook="10_environment.ipynb",
    probe=_probe,
    plots=_plots,
    preflight_order=3,
    preflight_values={"lenient": True},  # preflight cannot know which packages the job imports, or what it compiles
    limits=[Limit("environment.threads", "limit", "Threads and processes")],
)
