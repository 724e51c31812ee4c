"""What real CUDA and NCCL jobs printed and dumped gets the answer that really happened."""

import re

import faultbook
import pytest
from msgspec import toml
from support import ROOT

FOLDER = ROOT / "tests/data/gpu_consoles"
CONSOLES = toml.decode(FOLDER.with_suffix(".toml").read_bytes())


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
        ("failed_as_one_of_four_ranks_slept", "held up in its own code"),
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
    assert len(faultbook.triage(FOLDER / "failed_as_a_rank_was_stopped").findings) == 1
    by_dumps = faultbook.triage(*dumps("failed_as_a_rank_was_stopped")).findings[0]
    assert any("rank 1 too, which left no dump" in note for note in by_dumps.notes)


def test_nccls_last_error_shows_sizes_that_differ_without_its_log():
    assert first("failed_as_one_rank_reduced_a_larger_tensor/job.log").cause == "collective.mismatch"


def test_a_rank_that_waits_in_a_barrier_for_rank_0_is_not_at_fault():
    log = (FOLDER / "failed_as_rank_0_evaluated_for_too_long.log").read_text()
    without_the_bar = re.sub(r"Evaluating:[^\[]*\[[^\]]*\]", "", log)
    finding = faultbook.triage(text=without_the_bar).findings[0]
    assert finding.ranks == [0]
    assert "while rank 0 worked alone" in offered(finding)[0]


def test_two_ranks_that_differ_by_one_call_are_both_suspects():
    assert "either rank 1 got held up, or rank 0 made" in first("failed_as_a_rank_slept_on_another_node.log").hang.who


def test_a_rank_that_had_exited_is_the_one_that_a_timeout_waited_for():
    """Within a node NCCL does not see a peer leave, so the others time out."""
    left = (FOLDER / "failed_as_a_rank_left_with_status_0.log").read_text().splitlines(keepends=True)
    waited = (FOLDER / "failed_as_a_rank_slept_on_another_node.log").read_text().splitlines(keepends=True)
    log = ["world_size=2\n", *(line for line in left if "before program exit" in line)]
    finding = faultbook.triage(text="".join(log + [line for line in waited if "[rank1]" not in line])).findings[0]
    assert (finding.cause, finding.ranks) == ("collective.absent_rank", [1])
    assert "left the program" in finding.hang.doing
    assert "same number of batches" in offered(finding)[0]


def test_a_hang_in_nccls_start_may_be_a_wait_for_a_late_rank():
    finding = first("no_end_as_rank_1_slept_before_the_first_collective.log", hung=True)
    assert any("every rank has come this far" in text for text in offered(finding)[:2])


def test_a_bare_launch_failure_may_be_the_nan_check():
    assert any("TORCH_NCCL_NAN_CHECK" in text for text in offered(first("failed_under_nccls_nan_check.log")))
