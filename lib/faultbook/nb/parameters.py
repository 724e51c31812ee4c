"""Where a notebook's parameters come from: the cell, then the environment, then the case."""

import contextlib
import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

from faultbook.classes import class_names
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.options import Option, Values, resolve

Paths = PathLike | Sequence[PathLike] | None


def setting(given: Any, name: str) -> Any:
    return os.environ.get(f"FAULTBOOK_{name}") or None if given is None else given


def _found(path: str) -> bool:
    return os.path.lexists(path) or bool(glob.glob(path))


def located(path: PathLike) -> str:
    """A notebook runs in its own folder, but a relative path may be meant from where Lab or pytest was started."""
    text = os.path.expanduser(path)
    from_shell = os.path.join(os.environ.get("PWD", ""), text)
    return from_shell if not _found(text) and _found(from_shell) else text


def paths(given: Paths, name: str = "") -> list[str]:
    """One path, a list, or several in one string with `:` between them."""
    value = setting(given, name) if name else given
    if isinstance(value, str):
        value = value.strip().strip("'\"")
        value = [value] if _found(located(value)) or "://" in value else value.split(os.pathsep)
    many = [value] if isinstance(value, os.PathLike) else value or []
    if not isinstance(many, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in many):
        raise FaultbookError(f"expected a path or a list of paths, not {given!r}")
    return [located(path) for path in many if str(path)]


def required(given: str | Sequence[str] | None) -> list[str]:
    return class_names(setting(given, "REQUIRE"))


def chosen(options: Sequence[Option], given: Mapping[str, Any], facts: Mapping[str, Any]) -> Values:
    """The options that have a value from anywhere but their default."""
    resolve(options, given)
    values: Values = {}
    for option in options:
        if given.get(option.name) is not None:
            values[option.name] = option.parse(given[option.name])
        elif os.environ.get(option.variable):
            values[option.name] = option.parse(os.environ[option.variable], option.variable)
        elif option.fact in facts and option.kind != "path":  # a log is not trusted to say where a probe writes
            with contextlib.suppress(FaultbookError):  # 4,096 ranks are a fact, but no size for a probe
                values[option.name] = option.parse(facts[option.fact])
    return values
