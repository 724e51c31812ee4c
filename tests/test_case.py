import shutil
import subprocess
import sys

import faultbook
import pytest
from faultbook import FaultbookError, triage
from faultbook.case import Case, Logs
from faultbook.records.account import Notes
from faultbook.records.checks import Checks
from support import ROOT

FULL = b"OSError: [Errno 28] No space left on device: '/ckpt/a'\n"
PORT = b"RuntimeError: Address already in use\n"
RESULT = Checks(checks=[], probe="storage")


def diagnose(case, *paths, **text):
    logs = Logs([str(path) for path in paths], text)
    return case.file(triage(*logs.paths, text=text or None), logs)


def work_in(held):
    return len(held.results), held.notes.text


@pytest.fixture
def case(tmp_path):
    case = Case(tmp_path / "case")
    incident = diagnose(case, a=b"step 1\n" + FULL)
    case.save_result(incident, RESULT, "storage")
    case.save_notes(incident, text="mine")
    return case


@pytest.mark.parametrize(
    "text",
    [
        {"a": b"step 1\n" + FULL},
        {"renamed": b"step 1\n" + FULL},
        {"a": b"step 1\n" + FULL + b"more lines\n"},
        {"0": b"RuntimeError: CUDA error: uncorrectable ECC error encountered\n", "a": b"step 1\n" + FULL},
    ],
)
def test_more_of_one_job_keeps_its_work_even_if_the_verdict_changes(case, text):
    diagnose(case, **text)
    (held,) = case.incidents()
    assert ({source.name for source in held.diagnosis.sources}, work_in(held)) == (set(text), (1, "mine"))


@pytest.mark.parametrize("content", [PORT, b"step 2\n" + FULL, b"step 1\n"])
def test_another_job_is_another_incident_and_the_first_comes_back_whole(case, content):
    first = case.read()
    second = diagnose(case, a=content)
    assert [(held.is_open, work_in(held)) for held in case.incidents()] == [(True, (0, "")), (False, (1, "mine"))]
    assert faultbook.postmortem(case.folder / "earlier" / first.card.id).notes.text == "mine"
    case.reopen(first.card.id)
    assert case.read() == first
    assert diagnose(case, a=content) == second
    assert diagnose(case, a=b"step 1\n" + FULL) == first.card.id
    assert (len(case.incidents()), work_in(case.read())) == (2, (1, "mine"))


def test_two_files_with_the_same_bytes_are_two_jobs_unless_one_was_moved(case, tmp_path):
    for name in ("1.log", "2.log"):
        (tmp_path / name).write_bytes(PORT)
    first, second = diagnose(case, tmp_path / "1.log"), diagnose(case, tmp_path / "2.log")
    assert first != second
    assert diagnose(case, (tmp_path / "1.log").rename(tmp_path / "3.log")) == first


def test_what_is_saved_late_reaches_its_own_incident(case):
    first = case.read().card.id
    diagnose(case, a=PORT)
    case.save_result(first, RESULT, "storage")
    assert [work_in(held) for held in case.incidents()] == [(0, ""), (2, "mine")]


def test_names_are_unique_and_reopen(case):
    case.rename(case.read().card.id, "the night run")
    with pytest.raises(FaultbookError, match="another incident is called"):
        case.rename(diagnose(case, a=PORT), "the night run")
    with pytest.raises(FaultbookError, match=r"no incident 'day': .*the night run"):
        case.reopen("day")
    case.reopen("the night run")
    assert work_in(case.read()) == (1, "mine")


def test_writers_in_several_processes_lose_nothing(tmp_path):
    program = """
import sys
from faultbook.case import Case, Logs
from faultbook.records.checks import Checks
from faultbook.records.diagnosis import Diagnosis, Source
case, me = Case(sys.argv[1]), sys.argv[2]
sys.stdin.read()
for _ in range(15):
    incident = case.file(Diagnosis(findings=[], sources=[Source(me, 1)]), Logs(text={me: me.encode()}))
    case.save_result(incident, Checks(checks=[], probe=me), me)
    case.save_notes(incident, text=me)
"""
    command = [sys.executable, "-c", program, tmp_path / "case"]
    writers = [subprocess.Popen([*command, name], stdin=subprocess.PIPE) for name in "abc"]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    found = [
        (held.notes.text, held.diagnosis.sources[0].name, "".join(result.probe for result in held.results.values()))
        for held in Case(tmp_path / "case").incidents()
    ]
    assert sorted(found) == [(name, name, name * 15) for name in "abc"]


@pytest.mark.parametrize("name", ["diagnosis.json", "notes.json", "results/cut.json"])
def test_a_damaged_file_is_named_left_out_and_kept(case, name):
    (case.folder / name).write_text('{"schema": 1, "ki')
    assert name in "".join(faultbook.postmortem(case.folder).not_measured)
    assert len(case.read().results) == 1
    case.save_notes(case.read().card.id, title="new")
    diagnose(case, a=b"step 1\n" + FULL)
    assert '{"schema": 1, "ki' in [path.read_text() for path in case.folder.rglob("*.json")]


def test_a_case_of_the_first_release_is_set_aside_and_reopened_whole(tmp_path):
    case = Case(shutil.copytree(ROOT / "tests/formats/schema-1/saved-case", tmp_path / "case"))
    before = case.read()
    assert (len(before.results), before.notes.actions, before.damaged) == (1, ["Set --shm-size"], [])
    diagnose(case, a=PORT)
    assert case.read().notes == Notes()
    case.reopen(before.card.id)
    assert case.read() == before


def test_git_ignores_a_new_case_but_not_a_folder_that_was_there(case, tmp_path):
    diagnose(Case(tmp_path), a=PORT)
    assert (case.folder / ".gitignore").read_text() == "*\n"
    assert not (tmp_path / ".gitignore").exists()
