"""The notebooks of a running job and of many jobs."""

import subprocess
import sys

import pytest
from faultbook import FaultbookError, nb
from faultbook.case import Case
from faultbook.inputs.watch_record import JOURNAL, read_record
from faultbook.nb import activity
from support import ROOT
from watching import until

NAN_LOG, WEEK = ROOT / "data/logs/torchrun_nan.log", ROOT / "data/jobs/constructed"


def test_a_log_gives_the_loss_and_the_step_time_and_says_what_the_other_plots_need(screen):
    book = nb.RunningJob(NAN_LOG)
    book.verdict()
    book.plots()
    assert "The loss became NaN at step 25 on rank 1" in screen.text
    assert "Try first: Resume from a checkpoint before the first bad step" in screen.text
    assert "The loss is not finite on 9 of 60" in screen.html and "The median step takes" in screen.html
    assert "No plot of lateness: it needs a run under" in screen.text
    assert book.steps().query("loss != loss")["step"].min() == 25


def test_the_plots_follow_a_pasted_log_and_a_long_one_is_sampled(screen):
    book = nb.RunningJob(NAN_LOG)
    book.inbox()
    book.plots()
    screen.control("Paste a log").value = "".join(f"step {step} loss 0.5\n" for step in range(30_000))
    screen.press("Diagnose")
    assert "The loss is finite on all" in screen.html and "not finite" not in screen.html
    steps = book.steps()["step"]
    assert len(steps) <= 8000 and steps.min() == 0 and steps.max() > 29_990


def test_a_pid_gives_its_stacks_and_a_wrong_one_gives_one_line(screen):
    book = nb.RunningJob(NAN_LOG)
    book.stacks()
    script = "import time\ndef wait_for_data():\n    print(flush=True); time.sleep(600)\nwait_for_data()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            screen.control("or the pid").value = str(job.pid)
            screen.press("Take its stacks")
        finally:
            job.kill()
    assert "wait_for_data" in screen.text
    screen.control("or the pid").value = "soon"
    screen.press("Take its stacks")
    assert "wait_for_data" not in screen.text and "pid must be a whole number" in screen.status + screen.text


def test_the_drill_of_a_stuck_rank_names_it_and_leaves_the_incident_alone(screen):
    book = nb.RunningJob(NAN_LOG)
    book.reproduce("stuck")
    assert "rank 1 in the DataLoader" in screen.text
    assert book.diagnosis.findings[0].cause == "numerics.nonfinite"


def test_choosing_a_row_opens_that_job_and_keeps_the_one_before(screen):
    book = nb.ManyJobs()
    book.verdict()
    book.choose()
    assert "THIS IS A CONSTRUCTED EXAMPLE" in screen.text
    chooser = next(widget for widget in screen.widgets if type(widget).__name__ == "Select")
    for cause in ("memory.gpu_oom", "gpu.hardware"):
        chooser.value = next(job.name for job in book.result.jobs if job.cause == cause)
        until(lambda cause=cause: f"({cause})" in screen.text)
    assert "(memory.gpu_oom)" not in screen.text
    assert [held.diagnosis.findings[0].cause for held in Case().incidents()] == ["gpu.hardware", "memory.gpu_oom"]


def test_another_folder_replaces_every_output_and_a_missing_one_fails_the_gate(screen, tmp_path):
    book = nb.ManyJobs(WEEK)
    book.verdict()
    book.table()
    assert "slurm-481000.out" in screen.text
    screen.control("A folder").value = str(tmp_path / "absent")
    screen.press("Read the jobs")
    assert "slurm-481000.out" not in screen.text
    with pytest.raises(FaultbookError, match="absent: No such file"):
        book.gate()


def test_stop_on_a_job_that_hangs_names_the_rank_and_not_the_stop(screen, tmp_path):
    book = nb.Triage()
    book.watch()
    launcher = "torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    screen.control("torchrun").value = f"{launcher} {ROOT}/data/running/training_job.py 4 stuck=1"
    screen.control("Run and watch").click()

    def is_seen_stuck():
        journals = tmp_path.rglob(JOURNAL) if "step 2" in screen.text else []
        stalls = [stall for journal in journals for stall in read_record(journal.parent).stalls]
        return any(stall.stuck and stall.until_s is None for stall in stalls)

    try:
        until(is_seen_stuck, 300)
    finally:
        screen.control("Stop").click()
    until(lambda: "Stopped." in screen.status)
    assert (book.diagnosis.findings[0].cause, book.diagnosis.findings[0].ranks) == ("collective.absent_rank", [1])


def test_jobs_of_which_none_can_be_read_shut_the_gate(screen, tmp_path):
    (tmp_path / "week").mkdir()
    for job in (1001, 1002):
        (tmp_path / f"week/slurm-{job}.out").write_bytes(b"\x7fELF" + bytes(99))
    book = nb.ManyJobs(tmp_path / "week")
    book.verdict()
    book.faults()
    assert "No job could be read" in screen.text
    assert "No job failed" not in screen.text
    with pytest.raises(FaultbookError, match="no job could be read"):
        book.gate()


def test_a_row_that_is_chosen_as_the_last_one_finishes_opening_is_not_lost(screen, monkeypatch):
    book = nb.ManyJobs()
    book.verdict()
    book.choose()
    chooser = next(widget for widget in screen.widgets if type(widget).__name__ == "Select")
    causes = ("memory.gpu_oom", "gpu.hardware")
    first, second = (next(job.name for job in book.result.jobs if job.cause == cause) for cause in causes)
    attempt = activity.attempt

    def choosing_at_the_end(work):
        said = attempt(work)
        chooser.value = second
        return said

    monkeypatch.setattr(activity, "attempt", choosing_at_the_end)
    chooser.value = first
    until(lambda: "(gpu.hardware)" in screen.text, 30)
