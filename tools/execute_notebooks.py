"""Write docs/executed/: notebooks 01 to 03 with their outputs, for someone who only browses the repository."""

import json
import re
import tempfile
from pathlib import Path

import nbformat
from capture_logs import ROOT, neutral
from nbclient import NotebookClient

FOLDER = ROOT / "docs/executed"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_PICTURE = re.compile(r'<img[^>]*src="data:image/png;base64,([^"]+)"[^>]*>')


def readable(output: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """Repository viewers show no widgets and no pictures inside HTML, so each picture becomes an output of its own."""
    data = output.get("data", {})
    if _WIDGET in data or not data.get("text/plain"):
        return []
    html = data.get("text/html", "")
    pictures = [{"image/png": picture, "text/plain": "A plot"} for picture in _PICTURE.findall(html)]
    words = {**data, "text/html": _PICTURE.sub("", html)} if html else data
    return [nbformat.v4.new_output("display_data", each) for each in (words, *pictures)]


def execute(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as scratch:
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": scratch}}).execute()
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [each for output in cell.outputs for each in readable(output)]
        else:
            cell.source = re.sub(r"\]\((\d\d_\w+\.ipynb)\)", r"](../../notebooks/\1)", cell.source)
    text = neutral(json.dumps(notebook, indent=1), Path(scratch)).replace(str(ROOT), "/opt/faultbook")
    (FOLDER / path.name).write_text(text + "\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for source in sorted((ROOT / "notebooks").glob("0[123]_*.ipynb")):
        execute(source)
