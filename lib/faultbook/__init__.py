"""faultbook: find out why a distributed PyTorch job failed, measure it, and fix it."""

import importlib
from typing import TYPE_CHECKING, Any

from faultbook.errors import FaultbookError
from faultbook.version import __version__

if TYPE_CHECKING:
    from faultbook.classes.fds.spawn_arguments import check_spawn
    from faultbook.cluster.session import preflight
    from faultbook.diagnosis.pipeline import triage
    from faultbook.drills.runner import drill
    from faultbook.many_jobs.survey import jobs
    from faultbook.probes import probe
    from faultbook.records.stored import load
    from faultbook.reports.account import postmortem
    from faultbook.reports.used_notebook import redact

__all__ = [
    "FaultbookError",
    "__version__",
    "check_spawn",
    "drill",
    "jobs",
    "load",
    "postmortem",
    "preflight",
    "probe",
    "redact",
    "triage",
]

# Imported on first use, so that each command pays only for itself.
_HOMES = {
    "check_spawn": "classes.fds.spawn_arguments",
    "drill": "drills.runner",
    "jobs": "many_jobs.survey",
    "load": "records.stored",
    "postmortem": "reports.account",
    "preflight": "cluster.session",
    "probe": "probes",
    "redact": "reports.used_notebook",
    "triage": "diagnosis.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'faultbook' has no attribute {name!r}")
    return getattr(importlib.import_module(f"faultbook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
