"""What real CUDA and NCCL jobs printed and dumped gets the answer that really happened."""

import re

import faultbook
import pytest
from msgspec import toml
from support import ROOT, cli

FOLDER = ROOT / "tests/data/gpu_consoles"
CONSOLES = toml.decode(FOLDER.with_suffix(".toml").read_bytes())
BAR = r"Evaluating:[^\[]*\[[^\]]*\]"


def first(name, **options):
    return faultbook.triage(FOLDER / name, **options).findings[0]


def dumps(name):
    return sorted((FOLDER / name).glob("rank_*"))


def offered(finding):
    return [fix.text for fix in finding.fixes if not fix.elsewhere]


def test_every_console_has_an_answer():
    assert {path.name for path in FOLDER.iterdir()} == set(CONSOLES)


@pytest.mark.parametrize("name", CONSOLES)
def test_a_captured_console(name):
    right, found = CONSOLES[name], faultbook.triage(FOLDER / name)
    causes = [(right["cause"], right.get("ranks", []), right.get("verdict"))] if "cause" in right else []
    assert name.startswith(found.outcome)
    assert found.facts.get("attempts", 1) == right.get("launches", 1)
    assert [(each.cause, each.ranks, each.details.get("verdict")) for each in found.findings[:1]] == causes
    assert [warning.cause for warning in found.warnings] == right.get("warnings", [])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("failed_as_one_of_four_ranks_slept", "in its own code"),
        ("failed_as_one_rank_had_a_batch_more", "same number of batches"),
        ("failed_as_a_rank_left_with_status_0.log", "same number of batches"),
        ("failed_as_both_stages_waited_to_receive", "Pair each send"),
        ("failed_as_a_rank_was_stopped", "what froze it"),
        ("failed_as_rank_0_alone_saved_a_sharded_model", "outside `if rank == 0`"),
        ("failed_as_rank_0_evaluated_for_too_long.log", "Raise the timeout to 240 s"),
        ("failed_as_one_rank_gathered_objects_out_of_turn.log", "same collectives in the same order"),
        ("failed_of_a_misspelt_algorithm.log", "Unset both"),
        ("failed_of_nan_probabilities.log", "bf16 or fp32"),
        ("failed_to_compile_without_a_compiler.log", "Name a compiler"),
        ("failed_as_flash_attention_got_float32.log", "needs fp16 or bf16"),
        ("failed_of_fragmentation.log", "reduce fragmentation"),
    ],
)
def test_the_first_fix_undoes_what_the_job_did_wrong(name, words):
    assert words in offered(first(name))[0]


def test_a_call_that_waits_for_nccl_to_connect_is_not_finished_as_its_dump_says():
    assert faultbook.triage(*dumps("failed_as_both_stages_waited_to_receive")).findings[0].hang.verdict == "deadlock"


def test_the_last_call_of_a_healthy_job_is_finished_before_the_watchdog_has_seen_it():
    assert faultbook.triage(*dumps("finished_with_a_sharded_save")).findings == []


def test_a_frozen_rank_is_named_and_not_the_neighbour_that_it_held_up():
    finding = first("failed_as_a_rank_was_stopped/job.log")
    assert (finding.ranks, finding.confidence) == ([1], "likely")
    assert finding.summary == "Rank 1 fell silent in all_reduce #10, which rank 0 finished and rank 2 did not."
    assert len(faultbook.triage(FOLDER / "failed_as_a_rank_was_stopped").findings) == 1
    by_dumps = faultbook.triage(*dumps("failed_as_a_rank_was_stopped")).findings[0]
    assert any("rank 1 too, which left no dump" in note for note in by_dumps.notes)


def test_nccls_last_error_shows_sizes_that_differ_without_its_log():
    assert first("failed_as_one_rank_reduced_a_larger_tensor/job.log").cause == "collective.mismatch"


def test_a_rank_that_waits_in_a_barrier_for_rank_0_is_not_at_fault():
    log = (FOLDER / "failed_as_rank_0_evaluated_for_too_long.log").read_text()
    without_the_bar = re.sub(BAR, "", log)
    finding = faultbook.triage(text=without_the_bar).findings[0]
    assert finding.ranks == [0]
    assert "while rank 0 worked alone" in offered(finding)[0]


def test_two_ranks_that_differ_by_one_call_are_both_suspects():
    assert "either rank 1 got held up, or rank 0 made" in first("failed_as_a_rank_slept_on_another_node.log").hang.who


def lines_of(name):
    return (FOLDER / name).read_text().splitlines(keepends=True)


EXITING = [line for line in lines_of("failed_as_a_rank_left_with_status_0.log") if "before program exit" in line]


def test_a_rank_that_had_exited_is_the_one_that_a_timeout_waited_for():
    """Within a node NCCL does not see a peer leave, so the others time out."""
    waited = [line for line in lines_of("failed_as_a_rank_slept_on_another_node.log") if "[rank1]" not in line]
    finding = faultbook.triage(text="".join(["world_size=2\n", *EXITING, *waited])).findings[0]
    assert (finding.cause, finding.ranks, finding.longer_timeout_helps) == ("collective.absent_rank", [1], "no")
    assert any("before program exit" in line.text for line in finding.evidence)
    assert "same number of batches" in offered(finding)[0]


def test_a_rank_that_speaks_again_had_only_ended_an_earlier_stage():
    log = "".join(EXITING + lines_of("failed_as_a_rank_slept_on_another_node.log"))
    assert "left_with" not in faultbook.triage(text=log).findings[0].details


def test_an_exit_that_no_launcher_saw_may_have_had_any_status():
    log = "".join(EXITING + lines_of("failed_as_an_unwatched_rank_was_killed.log"))
    assert faultbook.triage(text=log).findings[0].cause == "unknown"


def test_a_rank_that_torchrun_had_to_stop_had_not_left():
    log = "".join(lines_of("failed_as_a_rank_left_with_status_0.log"))
    stop = "W0102 12:04:39.000000 9 api.py:1012] Sending process 28 closing signal SIGTERM\n"
    assert "left_with" not in faultbook.triage(text=log.replace("E0102 ", f"{stop}E0102 ")).findings[0].details


def test_an_all_reduce_of_one_number_is_no_barrier_if_its_stack_says_so():
    log = "".join(lines_of("failed_as_rank_0_evaluated_for_too_long.log")).replace("#0 barrier", "#0 all_reduce")
    assert faultbook.triage(text=re.sub(BAR, "", log)).findings[0].ranks == []


def test_a_hang_in_nccls_start_may_be_a_wait_for_a_late_rank():
    finding = first("no_end_as_rank_1_slept_before_the_first_collective.log", hung=True)
    assert any("every rank has come this far" in text for text in offered(finding)[:2])


def test_a_bare_launch_failure_may_be_the_nan_check():
    assert any("TORCH_NCCL_NAN_CHECK" in text for text in offered(first("failed_under_nccls_nan_check.log")))


def test_what_a_job_prints_as_it_is_ended_is_not_its_return_to_work():
    shown = cli("triage", FOLDER / "failed_under_watch_as_a_rank_slept").stdout
    assert "with no output since" in shown
    assert "Output came again" not in shown


def test_what_a_rank_saved_after_nccl_was_aborted_is_not_to_be_trusted():
    notes = first("failed_in_its_last_step_and_said_that_it_had_finished.log").notes
    assert any("Do not trust what it saved" in note for note in notes)


def test_what_one_rank_finished_alone_is_not_the_job():
    diagnosis = faultbook.triage(FOLDER / "failed_as_rank_0_alone_stopped_the_trainer.log")
    assert "let all stop early together" in offered(diagnosis.findings[0])[0]


def test_a_collective_that_fails_as_every_rank_exits_is_a_warning():
    log = "".join(lines_of("failed_as_rank_0_alone_stopped_the_trainer.log"))
    finished_too = re.sub(r"\{'train_runtime.*\n", lambda line: line[0] * 2, log)
    assert faultbook.triage(text=finished_too).outcome == "finished"


def without(words, name):
    return "".join(line for line in lines_of(name) if words not in line)


def test_a_gap_in_torchruns_table_proves_nothing_in_a_paste_without_its_signals():
    log = without("closing signal", "failed_as_the_middle_rank_stopped_early.log")
    assert "left_with" not in faultbook.triage(text=log).findings[0].details


def test_a_rank_between_two_calls_is_not_absent_if_nobody_timed_out():
    log = without("caught collective operation timeout", "failed_as_a_rank_got_its_lock_once_the_other_had_died.log")
    assert all(finding.cause != "collective.absent_rank" for finding in faultbook.triage(text=log).findings)


def test_several_ranks_that_wait_in_no_group_may_only_have_been_ended_early():
    log = without("[rank1]", "failed_as_one_rank_of_a_grid_waited_for_a_file.log")
    assert faultbook.triage(text=log).findings[0].ranks == []
