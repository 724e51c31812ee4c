"""What users stored must open whole in every later release. Add samples here, and never change one.

Except for jobs.json, the samples were written by faultbook 0.1.0 on a host with a 64 MiB /dev/shm.
Paths and addresses were replaced, and the notebook's outputs cleared.
"""

import json
from pathlib import Path

import faultbook
import nbformat
import pytest
from faultbook.records.stored import KINDS
from nbclient import NotebookClient
from support import ROOT

SAMPLES = Path(__file__).parent / "schema-1"
RESULTS = sorted(SAMPLES.glob("*.json"))


def holds(opened, stored):
    """Keys may have been added, but every stored value is there."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_a_result_opens_whole_and_displays(path):
    result = faultbook.load(path)
    assert holds(result.to_dict(), json.loads(path.read_text()))
    assert repr(result)
    assert result._repr_html_()


def test_every_kind_has_a_sample():
    assert {path.stem for path in RESULTS} | {"watched"} == set(KINDS)  # a watched run is stored as its folder


@pytest.mark.parametrize("name", ["watch", "saved-case", "postmortem.json"])
def test_triage_opens_a_watched_run_wherever_it_was_stored(name):
    diagnosis = faultbook.triage(SAMPLES / name)
    assert (diagnosis.findings[0].cause, diagnosis.findings[0].confidence) == ("shm.exhausted", "certain")
    assert (diagnosis.watched.status, len(diagnosis.watched.stalls)) == (135, 1)


def test_a_result_whose_keys_were_reordered_is_still_no_log(tmp_path):
    (tmp_path / "sorted.json").write_text(
        json.dumps(json.loads((SAMPLES / "postmortem.json").read_text()), sort_keys=True)
    )
    assert faultbook.triage(tmp_path / "sorted.json") == faultbook.load(SAMPLES / "postmortem.json").diagnosis
    assert faultbook.postmortem(tmp_path / "sorted.json").notes.title == "The night run"


def test_a_case_keeps_its_results_and_notes():
    report = faultbook.postmortem(SAMPLES / "saved-case")
    assert (report.notes.actions, report.limits) == (["Set --shm-size"], {"Shared memory": "64 MiB on node1"})


def test_a_folder_of_preflight_merges():
    result = faultbook.preflight(merge=True, out=SAMPLES / "preflight", expect="node1")
    assert [check.id for check in result.checks if check.status == "fail"] == ["shm.capacity"]


def test_an_exported_notebook_runs_again_with_the_figures_of_its_incident(tmp_path):
    notebook = nbformat.read(SAMPLES / "postmortem.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "64 MiB of 64 MiB free" in "".join(output.data["text/plain"] for output in notebook.cells[-1].outputs)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_released_notebook_runs_and_prints_no_stray_value(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, 4)
    monkeypatch.setenv("FAULTBOOK_CASE", str(tmp_path / "case"))
    if path.stem.startswith("08"):
        monkeypatch.setenv("FAULTBOOK_RESULTS", str(ROOT / "data/results/preflight_four_nodes.json"))
        del notebook.cells[-1]  # its gate, which rightly fails on that example
    elif path.stem[:2] not in ("00", "01", "03", "09"):  # after their parameters, these make the same calls as 01
        del notebook.cells[2:]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and "events()" not in cell.source]
    assert {output.output_type for cell in code for output in cell.outputs} == {"display_data"}
