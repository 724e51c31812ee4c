"""Find the view of a result."""

import importlib

from faultbook.records.base import Result
from faultbook.records.checks import Checks
from faultbook.views.blocks import Block

# Each kind's module, which defines `blocks(result)`.
_VIEWS = {
    "checks": "checks",
    "diagnosis": "diagnosis",
    "drill": "drills",
    "drills": "drills",
    "postmortem": "account",
    "stacks": "stack_groups",
    "watched": "watched",
}


def blocks(result: Result) -> list[Block]:
    is_preflight = isinstance(result, Checks) and result.probe == "preflight"
    name = "cluster" if is_preflight else _VIEWS[str(result.__struct_config__.tag)]
    view = importlib.import_module(f"faultbook.views.{name}")
    return list(view.blocks(result))
