"""From torch 2.15 a timeout names no call, and only a rank whose call fails prints or dumps anything."""

import faultbook
import pytest
from faultbook.classes.collectives import plots
from faultbook.views import text
from support import ROOT

FOLDER = ROOT / "tests/data/consoles"
SLEPT = FOLDER / "failed_on_torch_2_16_as_a_rank_slept"
BESIDE = FOLDER / "failed_on_torch_2_16_beside_an_earlier_jobs_dump"
LEFTOVER = "this dump is of an earlier job or launch"


def first(*paths):
    return faultbook.triage(*paths).findings[0]


def offered(finding):
    return " ".join(fix.code for fix in finding.fixes if not fix.elsewhere)


def leftovers(diagnosis):
    return [unread.source.rpartition("/")[2] for unread in diagnosis.unread if LEFTOVER in unread.reason]


def test_a_log_names_the_silent_rank_and_where_the_others_dumps_are():
    finding = first(SLEPT / "job.log")
    assert (finding.ranks, finding.confidence, finding.hang.timeout_s) == ([1], "likely", 10)
    assert "~/.cache/torch/comm_lib_trace_rank_*" in offered(finding)


def test_the_dumps_add_the_call_and_the_line():
    finding = first(SLEPT)
    assert (finding.hang.op, finding.hang.seq, finding.code[0].function) == ("all_reduce", 6, "reduce")
    assert "comm_lib_trace" not in offered(finding)


def test_only_watch_proves_that_the_rank_never_made_the_call():
    diagnosis = faultbook.triage(FOLDER / "failed_on_torch_2_16_under_watch")
    assert (diagnosis.findings[0].confidence, diagnosis.unread) == ("certain", [])


def test_a_moving_bar_asks_for_a_longer_timeout():
    assert first(FOLDER / "failed_on_torch_2_16_as_rank_0_evaluated.log").longer_timeout_helps == "yes"


@pytest.mark.parametrize("name", ["as_the_second_rank_left.log", "as_rank_0_alone_made_a_last_call.log"])
def test_a_log_in_which_rank_0_alone_waits_does_not_show_how_many_left(name):
    finding = first(FOLDER / f"failed_on_torch_2_16_{name}")
    assert finding.hang.who == "Undecided: either rank 1 left too soon, or rank 0 made a call too many."


def test_a_rank_that_runs_on_to_the_end_after_its_abort_has_failed():
    notes = first(FOLDER / "failed_on_torch_2_16_in_its_last_call_and_exited_with_0.log").notes
    assert any("Do not trust what it saved" in note for note in notes)


@pytest.mark.parametrize("pattern", ["*", "rank_*"])
def test_an_earlier_jobs_dump_does_not_speak_for_a_silent_rank(pattern):
    diagnosis = faultbook.triage(*BESIDE.glob(pattern))
    assert (leftovers(diagnosis), diagnosis.findings[0].ranks) == (["rank_1"], [1])


def test_the_dumps_of_an_earlier_launch_do_not_fail_one_that_finished():
    diagnosis = faultbook.triage(FOLDER / "finished_on_torch_2_16_beside_the_dumps_of_a_launch_that_timed_out")
    assert leftovers(diagnosis) == ["rank_0", "rank_2"]


def test_a_dump_is_kept_though_its_nodes_log_is_missing(tmp_path):
    lines = (SLEPT / "job.log").read_text().splitlines(keepends=True)
    (tmp_path / "node1.log").write_text("".join(line for line in lines if line.startswith("[rank0]")))
    diagnosis = faultbook.triage(tmp_path, *SLEPT.glob("rank_*"))
    assert (leftovers(diagnosis), diagnosis.findings[0].entered) == ([], [0, 2])


def test_the_notebook_gives_this_backends_settings_whatever_torch_it_has():
    page = text.render(plots.settings(faultbook.triage(SLEPT), "2.13.0"))
    assert "torch 2.15 and newer" in page
    assert "TORCH_NCCL_DUMP_ON_TIMEOUT" not in page
