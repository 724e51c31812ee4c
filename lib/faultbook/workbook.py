"""Copy the notebooks to a user's folder, and open JupyterLab on it."""

import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from faultbook.errors import FaultbookError
from faultbook.files import bundled, write_atomically
from faultbook.units import GIB

_MANIFEST = ".faultbook-copies.json"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def _fingerprint(path: Path) -> str | None:
    """Of the cells' text, since JupyterLab rewrites a notebook that was only opened. None if it is damaged."""
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in _read_json(path)["cells"]]
    except (KeyError, TypeError):
        return None
    return hashlib.sha256(json.dumps([cell for cell in cells if cell[1].strip()]).encode()).hexdigest()


def copy_workbook(folder: Path) -> list[str]:
    """Add missing notebooks and upgrade unedited ones. Returns what the user should be told."""
    copied, news = _read_json(folder / _MANIFEST), []
    for source in sorted(bundled("notebooks").glob("*.ipynb")):
        target, current = folder / source.name, _fingerprint(source)
        if not os.path.lexists(target):
            write_atomically(target, source.read_bytes())
        elif (found := _fingerprint(target)) != current:
            if found is None or found != copied.get(source.name):
                if copied.get(source.name) != current:
                    news.append(f"Kept your edited {source.name}. Rename it to get the new version too.")
                continue
            if any(cell.get("outputs") for cell in _read_json(target)["cells"]):
                kept = write_atomically(folder / "earlier" / f"{target.stem}-{found[:8]}.ipynb", target.read_bytes())
                news.append(f"The outputs of the earlier {source.name} are in {kept}.")
            write_atomically(target, source.read_bytes())
            news.append(f"Upgraded {source.name}.")
        copied[source.name] = current
    write_atomically(folder / _MANIFEST, json.dumps(copied, indent=1))
    return news


def with_own_programs(path: str) -> str:
    """A PATH on which `torchrun` is found although no environment was activated, as under `make lab`.

    The job's interpreter (FAULTBOOK_PYTHON) comes first, then what the user has activated, then this environment.
    """
    of_job = "" if os.environ.get("FAULTBOOK_LAUNCHER") else os.path.dirname(os.environ.get("FAULTBOOK_PYTHON", ""))
    folders = [os.path.expanduser(of_job), *path.split(os.pathsep), os.path.dirname(sys.executable)]
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))


def open_lab(folder: Path, arguments: Sequence[str]) -> NoReturn:
    """Become JupyterLab, showing the triage notebook."""
    if not importlib.util.find_spec("jupyterlab"):
        raise FaultbookError('JupyterLab is not installed: add the `lab` extra, as in `pip install ".[lab]"`')
    options = [f"--ServerApp.root_dir={folder.resolve()}", "--LabApp.default_url=/lab/tree/00_triage.ipynb"]
    # An upload is one message, and Tornado silently drops one above 10 MB.
    options.append(f"--ServerApp.tornado_settings={json.dumps({'websocket_max_message_size': GIB})}")
    if os.geteuid() == 0:  # the usual user in a training container
        options.append("--allow-root")
    # Otherwise a `python3` kernel in the user's home, which may lack faultbook, wins over this environment's.
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", **os.environ}
    environment |= {"PATH": with_own_programs(os.environ.get("PATH", os.defpath)), "PWD": os.getcwd()}
    os.execve(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *arguments], environment)
