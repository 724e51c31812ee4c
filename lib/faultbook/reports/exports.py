"""A postmortem as a file, in the format that the file's name asks for."""

import importlib.util
import json
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from faultbook.errors import FaultbookError
from faultbook.records.account import Postmortem
from faultbook.views import account, html, markdown, results
from faultbook.views.blocks import Details, Text, printable

ISSUE_CHARACTERS = 65_000  # GitHub refuses a body above 65,536

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="color-scheme" content="light dark">
<title>{title}</title></head>
<body style="font-family: system-ui, sans-serif; max-width: 960px; margin: 24px auto; padding: 0 16px">
{body}
</body></html>
"""
_DATA_CELL = '''# The incident's data. Running this again needs faultbook, but no log, cluster or GPU.
import json

import faultbook

incident = faultbook.load(json.loads(r"""{data}"""))'''


def _html(report: Postmortem) -> str:
    return _PAGE.format(title=escape(printable(account.title(report))), body=html.render(account.blocks(report)))


def _markdown(report: Postmortem) -> str:
    """Fit an issue by dropping its largest parts, the folded ones first."""
    blocks, cut = account.blocks(report), Text("Shortened to fit an issue. The HTML export has the rest.")
    sizes = [len(markdown.render([block])) + 1 for block in blocks]
    order = sorted(range(len(blocks)), key=lambda at: (isinstance(blocks[at], Details), sizes[at]))
    dropped: set[int] = set()
    while sum(size for at, size in enumerate(sizes) if at not in dropped) > ISSUE_CHARACTERS:
        dropped.add(order.pop())
    return markdown.render([*(b for at, b in enumerate(blocks) if at not in dropped), *([cut] if dropped else [])])


def _notebook(report: Postmortem) -> str:
    """The outputs are those of running the cells: both go through `results.as_outputs`."""

    def cell(number: int, source: str, outputs: list[dict[str, str]], **metadata: Any) -> dict[str, Any]:
        shown = [{"output_type": "display_data", "data": data, "metadata": {}} for data in outputs]
        head = {"cell_type": "code", "id": f"cell-{number}", "execution_count": number}
        return head | {"metadata": metadata, "source": source, "outputs": shown}

    # JSON escapes each quote inside a string, so log text cannot end the literal. No viewer sees a tag either.
    data = json.dumps(report.to_dict(), separators=(",", ":")).replace("<", "\\u003c")
    cells = [
        cell(1, _DATA_CELL.format(data=data), [], jupyter={"source_hidden": True}),
        cell(2, "incident", results.as_outputs(account.blocks(report))),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}, indent=1) + "\n"


FORMATS: dict[str, Callable[[Postmortem], str]] = {
    ".html": _html,
    ".ipynb": _notebook,
    ".md": _markdown,
    ".json": lambda report: report.to_json() + "\n",
}


def exporter(path: Path) -> Callable[[Postmortem], str]:
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise FaultbookError(f"cannot tell the format of {path}: end its name in {', '.join(FORMATS)}")
    if suffix in (".html", ".ipynb") and not importlib.util.find_spec("matplotlib"):
        raise FaultbookError(f"{suffix} holds plots: install matplotlib (or the `lab` extra), or export .md or .json")
    return FORMATS[suffix]
