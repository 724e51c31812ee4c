"""What a platform puts before every line does not change the answer."""

import json
import random
import re
import subprocess

import faultbook
import pytest
from logs import FULL_DISK, OOM, best, raised, steps, traceback
from support import ROOT

CONSOLES = sorted((ROOT / "tests/data").glob("*consoles/*.log"))
CARRIERS = {
    "kubectl --timestamps": "2026-03-01T10:00:00.123456789Z ",
    "CRI": "2026-03-01T10:00:00.123456789+01:00 stderr F ",
    "GitHub Actions": "2026-03-01T10:00:00.1234567Z ",
    "gh run view": "train (gpu)\tRun the job\t2026-03-01T10:00:00.1234567Z ",
    "GitLab": "2026-03-01T10:00:00.123456Z 01O ",
    "Jenkins": "[2026-03-01T10:00:00.123Z] ",
    "Buildkite": "\x1b_bk;t=1772359200000\x07",
    "Determined": "[2026-03-01T10:00:00.123456Z] 5a3e1f2c || ",
    "Airflow": "[2026-03-01, 10:00:00 UTC] {ssh.py:93} INFO - ",
    "FastChat": "2026-03-01 10:00:00 | ERROR | stderr | ",
    "Kaggle": "25.7s 81 ",
    "ts": "Mar 01 10:00:00 ",
    "ts %T": "10:00:00 ",
    "Markdown's indentation": "    ",
}
WITH_A_HOST = {
    "journalctl": "Mar 01 10:00:00 gpu01 python[812]: ",
    "journalctl -o short-iso": "2026-03-01T10:00:00+0000 gpu01 train.sh[812]: ",
    "kubectl --prefix --timestamps": "[pod/trainer-0/pytorch] 2026-03-01T10:00:00.123456789Z ",
    "Compose": "trainer-1  | ",
    "stern": "bert-worker-0 pytorch ",
}


def carried(log, prefix):
    return "".join(f"{prefix}{line}\n" for line in log.removesuffix("\n").split("\n"))


def answer(log):
    diagnosis = faultbook.triage(text=log)
    return diagnosis.outcome, [(first.cause, first.ranks, first.code) for first in diagnosis.findings[:1]]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_carried_console_gets_its_own_answer(carrier):
    """Each console meets one carrier, which its name chooses."""
    for path in (path for path in CONSOLES if random.Random(path.name).choice(list(CARRIERS)) == carrier):
        log = path.read_bytes().decode()
        own_day = re.search(r"20\d\d-\d\d-\d\d", log)  # a line with no year may take the carrier's
        prefix = CARRIERS[carrier].replace("2026-03-01", own_day[0]) if own_day else CARRIERS[carrier]
        assert answer(carried(log, prefix)) == answer(log), path.name


@pytest.mark.parametrize("carrier", WITH_A_HOST)
@pytest.mark.parametrize(
    "name",
    [
        "failed_as_a_timer_dumped_the_stacks_and_ended_the_ranks.log",
        "failed_as_first_rank_evaluated_for_too_long.log",
        "failed_saving_then_restarted_in_silence.log",
        "failed_under_torch_1_8_whose_banner_came_last.log",
        "no_end_getting_further_after_the_same_long_opening.log",
        "no_end_torchrun_just_started_again.log",
    ],
)
def test_one_name_on_every_line_is_no_second_node(name, carrier):
    log = (ROOT / "tests/data/consoles" / name).read_text()
    assert answer(carried(log, WITH_A_HOST[carrier])) == answer(log)


def test_steps_that_arrive_after_an_error_may_have_waited_in_a_buffer():
    error = f"2026-03-01 10:00:00 ERROR The step failed\n{traceback(FULL_DISK)}"
    later = (carried(steps(1, step), f"2026-03-01T10:00:{10 + step}.123456789Z ") for step in range(9))
    assert best(text=carried(error, CARRIERS["CRI"]) + "".join(later)).cause == "storage.full"


@pytest.mark.parametrize(("first", "second"), [("a.log", "b.log"), ("b.log", "a.log")])
def test_arrivals_order_the_errors_of_two_pods(first, second):
    logs = {
        first: carried(traceback(OOM), "2026-03-01T10:00:00.123456789Z "),
        second: carried(traceback(FULL_DISK), "2026-03-01T10:00:30.123456789Z "),
    }
    diagnosis = faultbook.triage(text=dict(sorted(logs.items())))
    assert [finding.cause for finding in diagnosis.findings] == ["memory.gpu_oom", "storage.full"]
    assert diagnosis.events[-1].time - diagnosis.events[0].time == 30


def test_determined_names_the_rank():
    lines = {rank: f"[2026-03-01T10:00:00.123456Z] 5a3e1f2c [rank={rank}] || " for rank in (0, 3)}
    log = carried(steps(5), lines[0]) + carried(traceback(OOM), lines[3])
    assert best(text=log).ranks == [3]


def test_ranks_stay_apart_in_a_flood_of_carried_errors():
    log = "".join(raised(rank % 3000, OOM) for rank in range(6000))
    assert best(text=carried(log, CARRIERS["CRI"])).code == best(text=log).code


def test_the_log_of_kaggles_api():
    records = [{"stream_name": "stderr", "time": 6.5, "data": line} for line in traceback(OOM).splitlines(True)]
    finding = best(text="[" + "\n,".join(map(json.dumps, records)) + "\n]")
    assert (finding.cause, finding.code[0].line, finding.evidence[0].line) == ("memory.gpu_oom", 41, 6)


@pytest.mark.parametrize("form", ["2026-03-01T10:00:{:02}.071Z", "Mar 01 10:00:{:02}"])
def test_a_loggers_own_time_in_a_platforms_form_shows_that_the_job_went_on(form):
    error = f"{form.format(0)} ERROR train: Evaluation failed\n{traceback(FULL_DISK)}"
    later = "".join(f"{form.format(10 + step)} INFO train: {steps(1, step)}" for step in range(7))
    diagnosis = faultbook.triage(text=error + later)
    assert (diagnosis.outcome, diagnosis.hosts) == ("no_end", [])


def test_an_arrival_with_no_year_takes_that_of_another_log():
    logs = {
        "a.log": carried(traceback(FULL_DISK), "Mar 01 10:00:30 gpu01 python[812]: "),
        "b.log": carried(traceback(OOM), CARRIERS["GitHub Actions"]),
    }
    diagnosis = faultbook.triage(text=logs)
    assert (diagnosis.findings[0].cause, diagnosis.notes) == ("memory.gpu_oom", [])
    assert diagnosis.last_time - diagnosis.events[0].time == pytest.approx(30, abs=1)


@pytest.mark.parametrize("carrier", ["kubectl --timestamps", "ts", "Airflow"])
def test_arrivals_show_that_one_job_followed_another(carrier):
    resumed = f"Resuming from checkpoint out/9\n{steps(9, 9)}Training complete\n"
    logs = {
        "slurm-810.out": carried(steps(9) + traceback(OOM), CARRIERS[carrier]),
        "slurm-811.out": carried(resumed, CARRIERS[carrier].replace("10:00:00", "11:00:00")),
    }
    assert faultbook.triage(text=logs).outcome == "finished"


@pytest.mark.parametrize("command", ["cat -n", "nl", "grep -an ''", "grep -an -C 9999 Error"])
def test_a_numbered_console_gets_its_own_answer(command):
    failed = [path for path in CONSOLES if b"Error" in path.read_bytes() and path.read_bytes().count(b"\n") > 8]
    for path in random.Random(command).sample(failed, 25):
        numbered = subprocess.check_output(f"{command} {path}", shell=True)
        assert answer(numbered) == answer(path.read_bytes()), path.name


def test_tasks_that_each_print_one_line_in_order_are_not_numbered_lines():
    log = "".join(f"{task}: Loading the model\n" for task in range(1, 9)) + f"9: {OOM}\n"
    assert best(text=log).ranks == [9]
