"""The screen, the case, the gate and the export agree, whatever the user does next."""

import shlex
import shutil
import sys

import faultbook
import matplotlib
import psutil
import pytest
from faultbook import FaultbookError, nb
from faultbook.case import Case
from support import ROOT, cli, with_shm
from watching import python, until

LOGS = ROOT / "data/logs"
SIGBUS, SPAWN = LOGS / "deepspeed_sigbus.log", LOGS / "spawn_fds_to_keep.log"
FOUR_NODES = ROOT / "data/results/preflight_four_nodes.json"


@pytest.fixture(scope="module")
def small_shm(tmp_path_factory):
    """One rank on Docker's 64 MiB, which passes."""
    path = tmp_path_factory.mktemp("saved") / "shm.json"
    path.write_text(cli("probe", "shm", "--ranks", 1, "--json", prefix=with_shm("64m")).stdout)
    return path


def status(result, check_id):
    return next(check.status for check in result.checks if check.id == check_id)


def stored(check_id):
    return [status(result, check_id) for result in faultbook.postmortem("case").probes]


def test_a_slider_reaches_the_case_the_gate_and_the_postmortem_and_survives_run_all(screen):
    nb.Triage(SPAWN)
    book = nb.Investigation("memory")
    book.measure()
    screen.press("Measure again")
    book.gate("memory")
    assert "The gate passes" in screen.text
    screen.control("ranks").value = 32
    screen.control("model bytes").value = 810 << 30
    assert "The gate fails" in screen.text
    assert "The gate passes" not in screen.text
    assert [status(result, "memory.model_load") for result in Case().read().results.values()] == ["fail", "fail"]
    assert faultbook.postmortem("case").ruled_out == []
    again = nb.Investigation("memory")
    again.measure()
    with pytest.raises(FaultbookError, match=r"memory\.model_load failed"):
        again.gate("memory")


def test_a_slider_moved_during_a_measurement_is_kept(screen, tmp_path):
    book = nb.Investigation("memory")
    book.measure()
    screen.control("A launcher").value = """sh -c 'touch began; until [ -e go ]; do sleep 0.1; done; exec "$@"' sh"""
    screen.control("Measure again").click()
    until((tmp_path / "began").exists)
    screen.control("ranks").value = 16
    (tmp_path / "go").touch()
    until(lambda: not screen.control("Measure again").disabled)
    assert book.checks.options["ranks"] == 16
    assert [result.options["ranks"] for result in Case().read().results.values()] == [16, 16]


def test_a_slider_goes_back_to_not_given(screen, small_shm):
    book = nb.Investigation("shm", results=small_shm)
    book.measure()
    slider = screen.control("ranks")
    slider.index = [label for label, _ in slider.options].index("not given")
    assert (book.checks.options["ranks"], screen.status) == (None, "")


def test_a_missing_folder_takes_the_green_result_away_until_it_is_corrected(screen, tmp_path):
    book = nb.Investigation("storage")
    book.measure()
    screen.control("path").value = "nowhere"
    screen.press("Measure again")
    assert book.checks is None
    assert "Checks on" not in screen.text
    with pytest.raises(FaultbookError, match=r"nothing was measured.*nowhere"):
        book.gate("storage")
    screen.control("path").value = f' "{tmp_path}" '
    screen.press("Measure again")
    assert (book.checks.options["path"], screen.status) == (str(tmp_path), "")


def test_saved_results_use_a_given_value_or_refuse_it_by_name(screen, small_shm, monkeypatch):
    monkeypatch.setenv("FAULTBOOK_WORKERS", "8")
    book = nb.Investigation("shm", results=small_shm, ranks=8)
    book.measure()
    book.measure()
    assert (book.checks.options["ranks"], book.checks.options["workers"]) == (8, 8)
    assert stored("shm.capacity") == ["fail"]
    with pytest.raises(FaultbookError, match="path=/mnt needs a new measurement"):
        nb.Investigation("shm", results=small_shm, path="/mnt").measure()


def test_a_loaders_bus_error_fails_the_64_mib_that_killed_it_and_chooses_its_drill(screen, small_shm):
    book = nb.Investigation("shm", logs=LOGS / "dataloader_shm.log", results=small_shm)
    book.measure()
    assert status(book.checks, "shm.capacity") == "fail"
    assert "DataLoader(" in book.script()


def test_preflight_holds_saved_results_to_the_expected_nodes_and_a_named_baseline(screen):
    good = nb.Preflight(results=FOUR_NODES)
    good.measure()
    good.keep_baseline("last week")
    nb.Triage(SIGBUS)
    book = nb.Preflight(results=FOUR_NODES, expect="node[0-7]")
    book.measure()
    book.compare("last week")
    assert "Against last week" in screen.text.replace("`", "")
    with pytest.raises(FaultbookError, match="node7 is expected"):
        book.gate()


def test_an_open_notebook_follows_to_another_incident_and_back(screen, small_shm):
    triage = nb.Triage(SIGBUS)
    triage.rename("first")
    screen.clear()
    book = nb.Investigation("shm", results=small_shm, ranks=8)
    for cell in (book.verdict, book.measure, lambda: book.show(lambda: book.result.to_frame())):
        cell()
    first = book.checks
    nb.Triage(SPAWN)
    assert book.checks is None
    assert "fd.duplicate" in screen.text
    assert "shm.capacity" not in screen.text
    triage.reopen("first")
    assert book.checks == first
    assert "is too small" in screen.text


def test_a_notebook_that_was_given_logs_stays_on_them_and_says_so(screen, small_shm):
    book = nb.Investigation("shm", logs=SIGBUS, results=small_shm)
    book.verdict()
    nb.Triage(SPAWN)
    book.measure()
    assert book.diagnosis.findings[0].cause == "shm.exhausted"
    assert "The case has another incident open" in screen.text
    assert [len(held.results) for held in Case().incidents()] == [0, 1]


def test_export_writes_the_open_incident_and_notes_stay_with_their_own(screen):
    book = nb.Postmortem()
    book.export()
    screen.control("Your notes").value = "On the example."
    nb.Triage(SIGBUS)
    assert book.report.notes.text == ""
    screen.control("Your notes").value = "Never saved by a button."
    nb.Triage(SPAWN)
    screen.control("postmortem.html").value = "out.json"
    screen.press("Export")
    written = faultbook.load("out.json")
    assert (written.diagnosis.findings[0].cause, written.notes.text) == ("fd.duplicate", "")
    assert screen.control("Your notes").value == ""
    assert [held.notes.text for held in Case().incidents()] == ["", "Never saved by a button.", "On the example."]


def test_an_export_is_called_out_of_date_only_after_a_change(screen):
    nb.Triage(SPAWN)
    nb.Postmortem().export()
    screen.press("Export")
    assert "Wrote " in screen.text and "export it again" not in screen.text
    screen.press("Export")
    assert any("tick “Replace the file”" in str(getattr(widget, "value", "")) for widget in screen.widgets)
    screen.control("Your notes").value = "More."
    screen.press("Save notes")
    assert "export it again" in screen.text


def test_a_name_that_only_an_unquoted_line_of_a_paste_gives_is_removed(screen):
    nb.Triage().inbox()
    error = "OSError: [Errno 28] No space left on device: '/x/wanjiru/a'\n"
    screen.control("Paste a log").value = "USER=wanjiru\n" + "step 1 loss 0.5\n" * 50 + error
    screen.press("Diagnose")
    for report in (nb.Postmortem().report, faultbook.postmortem("case")):
        assert "No space left" in report.to_json() and "wanjiru" not in report.to_json()


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("storage", "OSError: [Errno 28] No space left on device: '/gpfs/run/a.json'", "may be on another filesystem"),
        ("storage", "OSError: [Errno 28] No space left on device: '{}/run/a.json'", None),
        ("environment", "ModuleNotFoundError: No module named 'triton_kernels'", "does not try the job's imports"),
        ("memory", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "no GPU's memory"),
    ],
)
def test_a_probe_that_did_not_look_at_what_failed_says_so(screen, tmp_path, name, error, words):
    (tmp_path / "job.log").write_text(error.format(tmp_path) + "\n")
    book = nb.Investigation(name, logs="job.log")
    book.measure()
    if any(check.id == "memory.gpu" and check.status != "not_measured" for check in book.result.checks):
        words = None
    gaps = " ".join(faultbook.postmortem("case", out="out.md").not_measured)
    row = next(line for line in (tmp_path / "out.md").read_text().splitlines() if f"The {name} probe." in line)
    assert not words or (words in row and "**pass**" not in row)
    assert ((words or "The job failed on") in gaps) == bool(words)
    is_green = all(check.status == "pass" or check.optional for check in book.result.checks)
    assert ("may say nothing of this failure" in screen.text) == (bool(words) and is_green)


def test_notes_on_named_paths_are_kept_without_opening_them(screen):
    nb.Triage(SIGBUS)
    nb.Postmortem(SPAWN).export()
    screen.control("Action items").value = "One\n"
    screen.control("Action items").value += "Two"
    assert nb.Postmortem(SPAWN).report.notes.actions == ["One", "Two"]
    assert nb.Postmortem().report.notes.actions == []


def test_a_check_of_ones_own_joins_the_verdict_the_gate_and_the_postmortem(screen, small_shm):
    book = nb.Investigation("shm", results=small_shm)
    book.verdict()
    book.measure()

    @book.check
    def few_ranks(result):
        return result.options["ranks"] < 2, "Our nodes take one rank."

    book.gate("shm")
    screen.control("ranks").value = 2
    assert "Your check shm.own.few_ranks" in screen.text.replace("`", "")
    assert stored("shm.own.few_ranks") == ["fail"]

    @book.check
    def broken():
        return 1 / 0

    with pytest.raises(FaultbookError, match=r"few_ranks failed.*broken failed.*ZeroDivisionError"):
        book.gate("shm")


@pytest.mark.parametrize("form", ["{0}\n", ' "{0}" ', "'{0}'\n'{1}'", "'{0}' '{1}'", "{0}:{1}"])
@pytest.mark.parametrize("box", ["Paste a log", "or name files"])
def test_paths_are_taken_as_people_paste_them(screen, tmp_path, form, box):
    files = [shutil.copy(SPAWN, tmp_path / "my job.log"), shutil.copy(LOGS / "healthy.log", tmp_path / "b.log")]
    book = nb.Triage()
    book.inbox()
    screen.control(box).value = form.format(*files)
    screen.press("Diagnose")
    assert sorted(source.name for source in book.diagnosis.sources) == sorted(map(str, files[: form.count("{")]))


def test_more_ranks_join_the_open_incident_and_a_stuck_job_gets_a_finding(screen):
    book = nb.Triage()
    book.inbox()
    screen.control("Paste a log").value = "step 1 loss 0.5\n"
    screen.press("Diagnose")
    assert nb.Postmortem().report.diagnosis.outcome == "no_end"
    assert "The logs do not show how it ended" in " ".join(repr(nb.Postmortem().report).split())
    screen.control("The job is stuck").value = True
    screen.press("Diagnose")
    assert book.diagnosis.findings[0].cause == "job.stalled"
    screen.control("Paste a log").value = SPAWN.read_text()
    screen.control("Add to the open").value = True
    screen.press("Diagnose")
    assert (len(book.diagnosis.sources), len(Case().incidents())) == (2, 1)


def test_running_the_cell_again_stops_a_buttons_probe(screen, tmp_path):
    nb.Investigation("memory").measure()
    screen.control("A launcher").value = "sh -c 'echo $$ > draft; mv draft pid; exec sleep 300'"
    screen.control("Measure again").click()
    until((tmp_path / "pid").exists)
    nb.Investigation("memory").measure()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("line", ["NCCL_DEBUG=INFO {}", "export NCCL_DEBUG=INFO && {}"])
def test_a_command_starts_as_it_would_in_the_users_shell(screen, tmp_path, monkeypatch, line):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    (tmp_path / "project").mkdir()
    job = python("import os, shutil; open('seen', 'w').write(os.environ['NCCL_DEBUG'] + shutil.which('torchrun'))")
    nb.Triage().watch(line.format(shlex.join(job)), folder="project")
    assert (tmp_path / "project/seen").read_text() == f"INFO{sys.prefix}/bin/torchrun"


def test_a_command_that_does_not_exist_leaves_the_incident_open(screen):
    book = nb.Triage(SIGBUS)
    book.watch()
    screen.control("torchrun").value = "torchrnu train.py"
    screen.press("Run and watch")
    assert "cannot run torchrnu" in screen.status
    assert len(Case().incidents()) == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nb.Preflight(launcher=8).measure(), "launcher must be"),
        (lambda: nb.Investigation("shm", launcher={"a": 1}).measure(), "launcher must be"),
        (lambda: nb.Investigation("shm", results=3), "results must be a path"),
        (lambda: nb.Investigation("shm").measure(ranks=[8]), "ranks must be a whole number"),
        (lambda: nb.Investigation("shm").gate(True), "require must be"),
        (lambda: nb.Triage(7), "logs must be a path"),
        (lambda: nb.Triage().watch(7), "command must be"),
        (lambda: nb.Postmortem().export(7), "out must be a path"),
        (lambda: nb.Postmortem(actions=7), "actions must be"),
    ],
)
def test_a_wrong_type_gets_one_line(screen, call, words):
    with pytest.raises(FaultbookError, match=words):
        call()


def test_a_cell_of_ones_own_keeps_the_users_style(screen):
    book = nb.Triage()
    with matplotlib.rc_context({"axes.facecolor": "#123456"}):
        drawn = []
        book.show(lambda: drawn.extend(book.diagnosis.figures()) or drawn[:1])
    assert matplotlib.colors.to_hex(drawn[0].axes[0].get_facecolor()) == "#123456"
    assert "<img" in screen.html
