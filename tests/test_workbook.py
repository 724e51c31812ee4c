import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from faultbook import workbook
from support import ROOT, assert_refused, cli

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TRIAGE = NOTEBOOKS[0].name


def edit(path, change):
    data = json.loads(path.read_text())
    change(data["cells"])
    path.write_text(json.dumps(data))


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """A user's copy of one release, and a function that brings the next."""
    release, mine = shutil.copytree(ROOT / "notebooks", tmp_path / "release"), tmp_path / "mine"
    monkeypatch.setattr(workbook, "bundled", lambda _: release)
    assert workbook.copy_workbook(mine) == []
    edit(release / TRIAGE, lambda cells: cells[0].update(source="# New"))
    return mine / TRIAGE, lambda: workbook.copy_workbook(mine)


def test_an_unedited_copy_is_upgraded(upgrade):
    path, copy = upgrade
    assert copy() == [f"Upgraded {TRIAGE}."]
    assert "# New" in path.read_text()
    assert copy() == []


def test_outputs_are_kept_through_an_upgrade(upgrade):
    path, copy = upgrade
    edit(path, lambda cells: cells[1].update(outputs=[{"text": "my result"}]))
    copy()
    assert "# New" in path.read_text()
    assert "my result" in next((path.parent / "earlier").iterdir()).read_text()


@pytest.mark.parametrize("damage", [False, True])
def test_an_edit_is_never_replaced(upgrade, damage):
    path, copy = upgrade
    path.write_text("{half") if damage else edit(path, lambda cells: cells[1].update(source="mine"))
    before = path.read_text()
    for _ in range(2):
        assert "Kept your edited" in copy()[0]
    assert path.read_text() == before


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").write_text("x")
    assert_refused(cli("lab", tmp_path / "file", "--copy-only"), "cannot write")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_committed_without_outputs(path):
    data = json.loads(path.read_text())
    assert "widgets" not in data["metadata"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in data["cells"])


def test_the_wheel_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": site}}
    assert cli("lab", "mine", "--copy-only", **outside).returncode == 0
    assert sorted(path.name for path in (tmp_path / "mine").glob("*.ipynb")) == [path.name for path in NOTEBOOKS]
    assert not list(site.rglob("case"))
    script = "from faultbook import nb; nb.Triage().gate(); print(nb.__file__)"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(str(site)), done.stderr
