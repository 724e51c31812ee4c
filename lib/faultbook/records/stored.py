"""Open a saved result again."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from faultbook.errors import FaultbookError
from faultbook.files import PathLike, wide_encoding
from faultbook.records.account import Postmortem
from faultbook.records.base import SCHEMA, Result
from faultbook.records.checks import Checks
from faultbook.records.diagnosis import Diagnosis
from faultbook.records.drills import Drill, DrillList
from faultbook.records.jobs import Jobs
from faultbook.records.live import Stacks, Watched

KINDS = {
    kind.__struct_config__.tag: kind
    for kind in (Diagnosis, Checks, Drill, DrillList, Stacks, Watched, Postmortem, Jobs)
}
_HEADER = re.compile(rb'\W{0,12}\{\s*"(?:schema": ?\d+,\s*"kind": ?"\w+"|kind": ?"\w+",\s*"schema": ?\d)')
_MOST_PARSED_BYTES = 64 << 20


def begins_as_result(head: bytes) -> bool:
    """`head` is the beginning of a file, in UTF-8."""
    return bool(_HEADER.match(head))


def is_result(path: Path) -> bool:
    """A .json file is parsed if its beginning does not tell, since a tool such as jq may have reordered the keys."""
    try:
        if not path.is_file():  # reading a pipe here would take its first bytes from triage
            return False
        with open(path, "rb") as file:
            head = file.read(400)
            if begins_as_result(head.decode(wide_encoding(head) or "utf-8", "replace").encode()):
                return True
            if path.suffix != ".json" or path.stat().st_size > _MOST_PARSED_BYTES:
                return False
            data = json.loads(head + file.read())
        return "schema" in data and data["kind"] in KINDS
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def from_dict(data: object, name: str) -> Result:
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int) or not isinstance(data.get("kind"), str):
        raise FaultbookError(f"{name} is not a faultbook result: it has no `schema` and `kind`")
    if data["schema"] != SCHEMA or data["kind"] not in KINDS:
        raise FaultbookError(
            f"{name} holds {data['kind']!r} in schema {data['schema']}, which this faultbook does not know: upgrade it"
        )
    try:
        return msgspec.convert(data, KINDS[data["kind"]])
    except msgspec.ValidationError as error:
        raise FaultbookError(f"{name} is damaged: {error}") from error


def from_json(content: bytes, name: str) -> Result:
    """Bytes, so that a BOM or the UTF-16 of a PowerShell redirection is understood."""
    if not content.strip():
        raise FaultbookError(f"{name} is empty")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FaultbookError(f"{name} is not JSON: {error}") from error
    return from_dict(data, name)


def load(path: PathLike | dict[str, Any]) -> Result:
    """Open what `--json` printed or faultbook saved, or the dictionary that `to_dict` gave."""
    if isinstance(path, dict):
        return from_dict(path, "the dictionary")
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise FaultbookError(f"cannot read {path}: {error.strerror}") from error
    return from_json(content, str(path))
