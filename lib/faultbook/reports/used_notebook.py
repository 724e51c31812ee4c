"""Redact a notebook that someone has worked in."""

import json
import re
import time
import warnings
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from faultbook.errors import FaultbookError
from faultbook.files import PathLike, write_atomically
from faultbook.inputs.decoding import Stream, Unreadable, whole
from faultbook.reports.redaction import redacted
from faultbook.units import MIB, size_text

_WIDGET = "application/vnd.jupyter.widget"
_INLINE_IMAGE = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]+")
_HELD = re.compile("\ue000(\\d+)\ue000")
_MULTILINE = ("source", "text")
_QUIET_BYTES, _PROGRESS_EVERY_S = MIB, 1.0


class ImagesKept(UserWarning):
    """Text that was drawn into an image cannot be removed from it."""


def _is_image(key: str) -> bool:
    return key == "application/pdf" or (key.startswith("image/") and key != "image/svg+xml")


def _with_streams_joined(outputs: list[Any]) -> list[Any]:
    """As JupyterLab shows them. A kernel cuts what is printed wherever it flushes, even inside a token."""

    def stream_name(output: Any) -> object:
        parts = output.get("text") if isinstance(output, dict) and output.get("output_type") == "stream" else None
        is_text = isinstance(parts, str) or (isinstance(parts, list) and all(isinstance(part, str) for part in parts))
        return str(output.get("name")) if is_text else None

    joined: list[Any] = []
    for name, run in groupby(outputs, stream_name):
        alike = list(run)
        joined += [{**alike[0], "text": "".join("".join(output["text"]) for output in alike)}] if name else alike
    return joined


def _as_text(value: Any, images: list[str], key: str = "") -> Any:
    """Drop widget state, join the lines of each text, and hold images back from the patterns."""

    def hold(image: str) -> str:
        images.append(image)
        return f"\ue000{len(images) - 1}\ue000"

    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if not k.startswith(_WIDGET) and (key, k) != ("metadata", "widgets")}
        return {k: _as_text(v, images, k) for k, v in kept.items()}
    if isinstance(value, list):
        value = _with_streams_joined(value) if key == "outputs" else value
        is_lines = (key in _MULTILINE or "/" in key) and not key.endswith("json")
        if not (is_lines and all(isinstance(line, str) for line in value)):
            return [_as_text(item, images) for item in value]
        value = "".join(value)
    if not isinstance(value, str):
        return value
    # Our pages wrap these two characters, which would cut a password that holds one in two.
    value = re.sub(r"<span>([$\\])</span>", lambda match: "\ue001" + match[1], value)
    value = value if _is_image(key) else value.replace("\r", "\n\ue002")  # progress bars need their returns back
    return hold(value) if _is_image(key) else _INLINE_IMAGE.sub(lambda match: hold(match[0]), value)


def _read(notebook: PathLike) -> tuple[dict[str, Any], int]:
    """With its size."""
    try:
        with open(Path(notebook).expanduser(), "rb") as file:
            content = whole(Stream(file))
        data = json.loads(content)
    except (OSError, Unreadable) as error:
        raise FaultbookError(f"cannot read {notebook}: {getattr(error, 'strerror', None) or error}") from error
    except (ValueError, RecursionError) as error:
        raise FaultbookError(f"{notebook} is not a notebook: {error}") from error
    if not isinstance(data, dict) or not isinstance(data.get("cells"), list):
        raise FaultbookError(f"{notebook} is not a notebook: it has no cells")
    return data, len(content)


def redact(
    notebook: PathLike,
    out: PathLike,
    *,
    alias_hosts: bool = False,
    force: bool = False,
    progress: Callable[[str], None] | None = None,
) -> dict[str, int]:
    """Write a copy of a notebook without secrets, user names or widget state. Returns counts of what was removed.

    Images are copied as they are, with a warning. `progress` is told how a large notebook is going.
    """
    data, size = _read(notebook)
    searched, due = 0, 0.0

    def tick(length: int) -> None:
        nonlocal searched, due
        searched += length
        if progress and size > _QUIET_BYTES and time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_EVERY_S
            progress(f"Redacting {notebook}: {min(searched / size, 1):.0%} of {size_text(size)}")

    tick(0)
    images: list[str] = []
    clean, removed = redacted(_as_text(data, images), alias_hosts=alias_hosts, tick=tick)
    text = json.dumps(clean, indent=1, ensure_ascii=False)
    text = re.sub(r"\ue001(\$|\\\\)", r"<span>\1</span>", text)
    text = text.replace("\\n\ue002", "\\r").replace("\ue002", "")
    text = _HELD.sub(lambda match: json.dumps(images[int(match[1])])[1:-1], text)
    write_atomically(out, text + "\n", replace=force)
    if images:
        message = f"images are not scrubbed: look at the {len(images)} in {out} before you share it"
        warnings.warn(message, ImagesKept, stacklevel=2)
    return removed
