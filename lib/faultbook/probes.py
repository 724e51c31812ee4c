"""`probe`, and what the probes of all classes share in turning readings into checks."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from faultbook.children import Place, Progress
from faultbook.classes import class_named
from faultbook.files import PathLike
from faultbook.options import resolve
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Checks, Status


def probe(
    name: str,
    *,
    python: PathLike | None = None,
    launcher: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Checks:
    """Measure one class of failure, such as "shm". `faultbook probe --help` lists them.

    `options` are those of `faultbook probe NAME --help`. `python` and `launcher` move the probe to the job's
    interpreter and machine; they default to FAULTBOOK_PYTHON and FAULTBOOK_LAUNCHER.
    """
    module = class_named(name).probe()
    values = resolve(module.OPTIONS, options)
    reading = module.read(values, Place.chosen(python, launcher), progress)
    result = Checks(checks=module.judge(reading, values), probe=name, options=values)
    result.versions |= reading.versions
    return result


class Verdict(Struct):
    """A check without its id and host."""

    status: Status
    summary: str
    measured: dict[str, Any] = {}
    fixes: list[Fix] = []
    optional: bool = False


def not_applicable(reason: str, measured: dict[str, Any] | None = None) -> Verdict:
    return Verdict("not_measured", reason, measured or {}, optional=True)


def as_checks(host: str, verdicts: Mapping[str, Verdict]) -> list[Check]:
    return [
        Check(
            id=name,
            host=host,
            status=verdict.status,
            summary=verdict.summary,
            measured=verdict.measured,
            fixes=verdict.fixes,
            optional=verdict.optional,
        )
        for name, verdict in verdicts.items()
    ]


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."


def unmeasured(ids: Iterable[str], reason: str) -> dict[str, Verdict]:
    return {name: Verdict("not_measured", sentence(reason)) for name in ids}


def release(version: str | None) -> tuple[int, ...] | None:
    """`2.27.5+cuda12.9` as (2, 27)."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})", version or "")
    return (int(match[1]), int(match[2])) if match else None
