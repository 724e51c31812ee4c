"""The calls that notebook cells make, with their widgets, in a real IPython shell."""

import gzip
import json
import shlex
import subprocess
import sys
from datetime import datetime

import faultbook
import psutil
import pytest
from faultbook import FaultbookError, nb
from support import ROOT, cli, with_shm
from watching import python, until

LOGS = ROOT / "data/logs"
FOUR_NODES = ROOT / "data/results/preflight_four_nodes.json"


def triage_page():
    book = nb.Triage()
    for cell in (book.inbox, book.verdict, book.fixes, book.evidence, book.timeline, book.summary):
        cell()
    return book


def test_a_paste_replaces_the_example_in_every_output(screen):
    book = triage_page()
    assert "THIS IS AN EXAMPLE" in screen.text
    screen.control("Paste a log").value = (LOGS / "spawn_fds_to_keep.log").read_text()
    screen.press("Diagnose")
    assert "fd.duplicate" in screen.text
    assert "EXAMPLE" not in screen.text
    assert "absent_rank" not in screen.text
    assert 'href="./02_spawn_and_descriptors.ipynb"' in screen.html
    assert set(book.events()["cause"]) == {"fd.duplicate"}
    assert nb.Investigation("fds").diagnosis == book.diagnosis


def test_a_log_that_is_pasted_while_another_is_read_stays_in_the_box(screen):
    book = triage_page()
    box, second = screen.control("Paste a log"), (LOGS / "deepspeed_sigbus.log").read_text()

    @book.show
    def paste_as_soon_as_the_first_verdict_shows():
        if book.diagnosis.findings[0].cause == "fd.duplicate":
            box.value = second
        return []

    box.value = (LOGS / "spawn_fds_to_keep.log").read_text()
    screen.press("Diagnose")
    assert box.value == second
    screen.press("Diagnose")
    assert (book.diagnosis.findings[0].cause, box.value) == ("shm.exhausted", "")


def test_uploads_of_one_name_are_all_read(screen):
    book = triage_page()
    contents = [b"step 1 loss 0.5\n", gzip.compress((LOGS / "slurm_oom_kill.log").read_bytes())]
    screen.control("Upload").value = [
        {"name": "stderr.log", "content": content, "type": "", "size": 0, "last_modified": datetime.now()}
        for content in contents
    ]
    until(lambda: not screen.control("Diagnose").disabled)
    assert not screen.status
    assert (len(book.diagnosis.sources), book.diagnosis.findings[0].cause) == (2, "memory.host_oom")


@pytest.mark.parametrize(
    ("content", "words"), [(None, "No such file"), (b"", "it is empty"), (b"\x7fELF" + bytes(99), "it is binary")]
)
def test_a_bad_file_is_named_in_the_widget_and_nothing_is_lost(screen, tmp_path, content, words):
    before = nb.Triage(LOGS / "deepspeed_sigbus.log").diagnosis
    triage_page()
    if content is not None:
        (tmp_path / "job.log").write_bytes(content)
    screen.control("or name files").value = "job.log"
    screen.press("Diagnose")
    assert words in screen.status
    assert "Traceback" not in screen.status
    assert (screen.control("or name files").value, nb.Triage().diagnosis) == ("job.log", before)


def test_the_environment_wins_over_the_case_and_the_cell_over_both(screen, monkeypatch):
    def ranks(**given):
        book = nb.Investigation("shm", **given)
        book.measure()
        return book.checks.checks[0].measured["ranks"]

    nb.Triage(LOGS / "nccl_watchdog.log")
    assert ranks() == 8
    monkeypatch.setenv("FAULTBOOK_RANKS", "3")
    assert (ranks(), ranks(ranks=2)) == (3, 2)
    monkeypatch.setenv("FAULTBOOK_RANKS", "many")
    with pytest.raises(FaultbookError, match="FAULTBOOK_RANKS must be a whole number"):
        ranks()


def test_sliders_judge_saved_results_again(screen, tmp_path):
    (tmp_path / "there.json").write_text(cli("probe", "shm", "--ranks", 4, "--json", prefix=with_shm("64m")).stdout)
    book = nb.Investigation("shm", logs=LOGS / "torchrun_sigbus.log", results="there.json")
    book.measure()
    assert "is too small: 64 MiB" in screen.text
    assert "THE JOB RAN ELSEWHERE" in screen.text
    screen.control("ranks").value = 1
    assert "is large enough: 64 MiB" in screen.text
    assert "is too small" not in screen.text


def test_a_nonsense_value_in_a_box_is_named(screen):
    nb.Investigation("storage").measure()
    screen.control("deadline").value = "soon"
    screen.press("Measure again")
    assert "deadline must be a number of seconds" in screen.status


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize("name", ["fds", "collectives"])
def test_what_was_not_measured_fails_only_a_gate_that_requires_it(screen, without_torch, name):
    book = nb.Investigation(name, python=without_torch)
    for cell in (book.measure, book.reproduce, book.fixes, book.gate):
        cell()
    assert "NOT RUN" in screen.text
    with pytest.raises(FaultbookError, match=f"{name} is required, but .* was not measured"):
        book.gate(name)


@pytest.mark.parametrize(
    ("name", "options", "check"),
    [
        ("storage", {"checkpoint_bytes": "900P"}, "storage.space"),
        ("memory", {"model_bytes": "900T"}, "memory.model_load"),
        ("network", {"launcher": "env GLOO_SOCKET_IFNAME=none9"}, "network.gloo_interface"),
    ],
)
def test_a_failed_check_fails_the_gate(screen, monkeypatch, name, options, check):
    monkeypatch.setenv("FAULTBOOK_REQUIRE", name)
    book = nb.Investigation(name, **options)
    book.measure()
    with pytest.raises(FaultbookError, match=f"{check} failed"):
        book.gate()


def test_preflight_opens_saved_results_and_compares_them(screen):
    book = nb.Preflight(results=FOUR_NODES)
    book.measure()
    book.compare(FOUR_NODES)
    assert "Preflight failed on node2, out of 4 nodes" in screen.text
    assert "no status, version, limit or setting differs" in screen.text
    with pytest.raises(FaultbookError, match=r"collective\.links failed on node2"):
        book.gate()


def test_a_watched_run_becomes_the_incident_and_its_class_plots_it(screen):
    book = triage_page()
    book.watch(python("import os, time; print('step 1', flush=True); time.sleep(1); os.kill(os.getpid(), 11)"))
    assert (book.diagnosis.findings[0].cause, book.diagnosis.watched.status) == ("app.crash", 139)
    drawn = screen.html.count('alt="Descriptors peaked')
    nb.Investigation("fds").evidence()
    assert screen.html.count('alt="Descriptors peaked') == drawn + 1 > 1


def test_stop_ends_a_watched_job_whose_plot_is_live(screen, tmp_path):
    nb.Triage().watch()
    job = python("import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(300)")
    screen.control("torchrun").value = shlex.join(job)
    screen.control("Run and watch").click()
    until(lambda: 'alt="/dev/shm peaked' in screen.html)
    screen.clear()
    book = nb.Triage()  # Run All hands the job to the new page
    book.watch()
    assert screen.control("Run and watch").disabled
    screen.control("Stop").click()
    until(lambda: "Stopped." in screen.status)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert book.diagnosis.watched.status == 143
    stopped = next(finding for finding in book.diagnosis.findings if finding.cause == "job.killed")
    assert (stopped.summary, stopped.fixes[0].text[:24]) == (
        "You stopped the job from the notebook.",
        "There is nothing to mend",
    )
    assert f"It ran from the folder {tmp_path}" in screen.text.replace("`", "")


def test_notes_are_kept_and_an_export_replaces_only_on_request(screen, tmp_path):
    nb.Triage(LOGS / "deepspeed_sigbus.log")
    nb.Postmortem().export()
    screen.control("Your notes").value = "We lost a night."
    screen.control("postmortem.html").value = "out.json"
    screen.press("Export")
    assert nb.Postmortem().report.notes.text == "We lost a night."
    screen.control("Your notes").value = "Two nights."
    screen.press("Export")
    assert "out.json exists" in screen.status
    assert faultbook.load("out.json").notes.text == "We lost a night."
    screen.control("Replace the file").value = True
    screen.press("Export")
    assert json.loads((tmp_path / "out.json").read_text())["notes"]["text"] == "Two nights."


def test_an_exported_postmortem_opens_in_the_notebooks_with_its_own_figures(screen, tmp_path, monkeypatch):
    measured = cli("probe", "shm", "--nccl-version", "2.18.1", "--json", prefix=with_shm("64m"))
    (tmp_path / "there.json").write_text(measured.stdout)
    faultbook.postmortem(LOGS / "deepspeed_sigbus.log", "there.json", out="shared.json")
    monkeypatch.setenv("FAULTBOOK_LOGS", "shared.json")
    assert nb.Postmortem().report.limits["Shared memory"].startswith("64 MiB")
    book = nb.Investigation("shm", results="shared.json")
    book.measure()
    assert book.diagnosis.findings[0].cause == "shm.exhausted"
    assert "is too small: 64 MiB" in screen.text
