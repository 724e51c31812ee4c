"""Where a notebook's parameters come from, and paths as people paste them."""

import contextlib
import glob
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from faultbook.classes import class_names
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.options import Option, Values, resolve

Paths = PathLike | Sequence[PathLike] | None
_QUOTES = "'\"`‘’“”"  # noqa: RUF001 (a chat program curls them)
_MOST_PASTED_PATHS, _LONGEST_PATH = 2000, 4096


def setting(given: Any, name: str) -> Any:
    """What the cell gave, or else the variable FAULTBOOK_`name`."""
    return os.environ.get(f"FAULTBOOK_{name}") or None if given is None else given


def flag(given: object, name: str) -> bool:
    value = setting(given, name)
    return value is not None and bool(Option(name.lower(), "flag", False, "").parse(value))


def _found(path: str) -> bool:
    return "\0" not in path and (os.path.lexists(path) or next(glob.iglob(path), None) is not None)


def unquoted(text: str) -> str:
    return text if os.path.lexists(text) else text.strip().strip(_QUOTES).strip()


def start_folder() -> str:
    """Where Lab or pytest was started. A notebook runs in its own folder."""
    return os.environ.get("PWD", "")


def located(path: PathLike) -> str:
    """A relative path is meant from the notebook's folder or, if it is not there, from where Lab was started."""
    text = os.path.expanduser(unquoted(os.fspath(path)))
    from_shell = os.path.join(start_folder(), text)
    return from_shell if text and not _found(text) and _found(from_shell) else text


def path(given: object, name: str) -> str | None:
    """One path: what the cell gave, or else the variable FAULTBOOK_`name`."""
    value = setting(given, name)
    if value is not None and (not isinstance(value, str | os.PathLike) or "\0" in str(value)):
        raise FaultbookError(f"{name.lower()} must be a path, not {value!r}")
    return located(value) or None if value else None


def _split(line: str) -> list[str]:
    """One path if there is such a file. Otherwise several, as a shell would take them or with `:` between them."""
    if _found(located(line)) or "://" in line:
        return [line]
    with contextlib.suppress(ValueError):
        if (words := shlex.split(line)) and all(_found(located(word)) for word in words):
            return words
    return line.split(os.pathsep)


def paths(given: Paths, name: str = "") -> list[str]:
    """One path, a list, or several in one string."""
    value = setting(given, name) if name else given
    if isinstance(value, str):
        value = [each for line in value.splitlines() for each in _split(line)]
    many = [value] if isinstance(value, os.PathLike) else [] if value is None else value
    if not isinstance(many, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in many):
        raise FaultbookError(f"{name.lower() or 'paths'} must be a path or a list of paths, not {given!r}")
    return [found for path in many if (found := located(path))]


def is_list_of_paths(pasted: str) -> bool:
    """Whether text in the box for a log names files instead. A lone mistyped path counts, so that it is refused."""
    lines = [line for line in pasted.strip().split("\n", _MOST_PASTED_PATHS) if line.strip()]
    if not lines or any(len(line) > _LONGEST_PATH for line in lines):
        return False

    def names_files(line: str) -> bool:
        looks_like_one = re.fullmatch(r"(?:~|\.{0,2})/[^\s:]+|[\w./*-]+\.(?:log|out|err|txt|gz)", unquoted(line))
        named = paths(line)
        return bool(looks_like_one) or (bool(named) and all(_found(each) for each in named))

    return all(map(names_files, lines))


def required(given: str | Sequence[str] | None) -> list[str]:
    value = setting(given, "REQUIRE")
    if value is not None and not all(
        isinstance(w, str) for w in (value if isinstance(value, list | tuple | set) else [value])
    ):
        raise FaultbookError(f"require must be the name of a class, or a list of names, not {value!r}")
    return class_names(value)


def parsed(option: Option, value: object, label: str = "") -> Any:
    if option.kind in ("path", "text") and isinstance(value, str):
        value = unquoted(value)
    if option.kind == "text" and isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        value = ",".join(value)
    return option.parse(value, label)


def given(options: Sequence[Option], in_cell: Mapping[str, Any], variables: bool = True) -> Values:
    """The options that the cell or a variable sets."""
    resolve(options, dict.fromkeys(in_cell))  # refuses an unknown name
    values: Values = {}
    for option in options:
        if in_cell.get(option.name) is not None:
            values[option.name] = parsed(option, in_cell[option.name])
        elif variables and os.environ.get(option.variable):
            values[option.name] = parsed(option, os.environ[option.variable], option.variable)
    return values
