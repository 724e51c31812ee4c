"""The classes of failure. Each is a folder here, and its `__init__.py` defines `CLASS`, through which all is found.

checks.py    the probe
plots.py     the pictures
causes/      its part of the catalogue, in any number of TOML files
drills/      drills.toml, and a job for each drill
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import Struct

from faultbook.errors import FaultbookError

if TYPE_CHECKING:
    from faultbook.children import Place, Progress
    from faultbook.options import Option, Values
    from faultbook.records.checks import Check
    from faultbook.records.diagnosis import Diagnosis
    from faultbook.views.blocks import Block

FOLDER = Path(__file__).parent


class Probe(Protocol):
    """A class's `checks` module. Its docstring is the help of `faultbook probe NAME`."""

    @property
    def OPTIONS(self) -> Sequence[Option]: ...

    def values_from_log(self, diagnosis: Diagnosis) -> Values:
        """Options that the log proves, beyond those that an option's `fact` names."""

    def missed(self, diagnosis: Diagnosis, checks: Sequence[Check]) -> str:
        """A sentence if these checks did not look at what failed in this job, so that a pass says nothing of it."""

    def read(self, values: Values, place: Place, progress: Progress | None) -> Any:
        """Run a worker, and return its `Reading`. Each class has its own type of readings."""

    def judge(self, reading: Any, values: Values) -> list[Check]:
        """A pure function from what `read` returned to checks."""

    def reconsider(self, checks: list[Check], values: Values) -> list[Check]:
        """One host's measurements, judged for other values of the options that have a slider."""


class Plots(Protocol):
    """A class's `plots` module. Each function returns no blocks where there is nothing to draw."""

    def from_probe(self, checks: list[Check], diagnosis: Diagnosis | None) -> list[Block]:
        """The pictures of one host's checks."""

    def from_log(self, diagnosis: Diagnosis) -> list[Block]:
        """The pictures of the figures that the log states."""


class Limit(NamedTuple):
    """A limit of the machine that a postmortem lists: the check that measures it, and its key in `measured`."""

    check: str
    key: str
    label: str


class FailureClass(Struct, kw_only=True, frozen=True):
    name: str  # of its folder, and in `faultbook probe NAME`
    check_prefix: str  # how the ids of its checks begin
    notebook: str
    # Functions that import a module, so that triage does not pay for probes and plots.
    probe: Callable[[], Probe]
    plots: Callable[[], Plots]
    preflight_order: int  # quick probes run first, so that a node which dies leaves the most results behind
    preflight_values: Mapping[str, object] = {}  # options that preflight sets itself, and so does not offer
    preflight_names: Mapping[str, str] = {}  # preflight's name for an option, where it has one of that name itself
    limits: Sequence[Limit] = ()
    patterns: Callable[[], Mapping[str, str]] = dict  # what `<<name>>` stands for in its signatures' patterns
    # What its notebook shows below the fixes, given the diagnosis and the version of torch that the probe found.
    after_fixes: Callable[[Diagnosis, str | None], list[Block]] | None = None

    @property
    def folder(self) -> Path:
        return FOLDER / self.name


@cache
def all_classes() -> dict[str, FailureClass]:
    """By name, in the order of their notebooks."""
    modules = [importlib.import_module(f"{__name__}.{path.parent.name}") for path in FOLDER.glob("*/__init__.py")]
    found: list[FailureClass] = sorted((module.CLASS for module in modules), key=lambda each: each.notebook)
    return {each.name: each for each in found}


def class_named(name: str) -> FailureClass:
    if name not in all_classes():
        raise FaultbookError(f"there is no class {name!r}: choose from {', '.join(all_classes())}")
    return all_classes()[name]


def class_names(names: str | Iterable[str] | None) -> list[str]:
    """Validate `shm,gpu` or a list, as given to `--require`."""
    words = names.replace(",", " ").split() if isinstance(names, str) else list(names or ())
    return [class_named(word).name for word in words]
