"""What every result has: a header, a JSON form and a display."""

import json
import sys
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct, field

from faultbook.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

SCHEMA = 1
Conditions = dict[str, str | list[str]]


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    return {"faultbook": __version__, "python": sys.version.split()[0]}


class Fix(Struct, omit_defaults=True):
    """Something to do, with `backticks` around inline code, and the lines to paste."""

    text: str
    code: str = ""
    source: str = ""  # the URL of the upstream page or report behind it
    id: str = ""  # set where code must find this fix, so that its wording is free to change
    # What the log must show for the fix to apply, and what it must not show. A list stands for any of its values.
    when: Conditions = {}
    unless: Conditions = {}
    elsewhere: bool = False  # in a finding: the conditions do not hold for this job, so it comes last, folded away


class Result(Struct, kw_only=True, tag_field="kind"):
    """A subclass names its `kind` with `tag=`, and is listed in `stored.py` and `views/results.py`."""

    schema: int = SCHEMA
    created: str = field(default_factory=_now)
    versions: dict[str, str] = field(default_factory=_versions)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        text = json.dumps(msgspec.to_builtins(self, str_keys=True))
        data: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN
        return {key: data[key] for key in ("schema", "kind", "created", "versions")} | data

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def to_frame(self, check_id: str | None = None) -> "DataFrame":
        """A row for each check, finding, job, run or sample. With a check's id, a row for each point of its series."""
        from faultbook.views import results

        return results.frame(self, check_id)

    def figures(self) -> "list[Figure]":
        """The result's plots, newly drawn in your matplotlib style, to change or save."""
        from faultbook.views import results

        return results.figures(self)

    def __repr__(self) -> str:
        from faultbook.views import results, text

        return text.render(results.blocks(self))

    def _repr_html_(self) -> str:
        from faultbook.views import html, results

        return html.render(results.blocks(self))
