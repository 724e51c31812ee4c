"""Constructed NCCL dumps, through triage."""

import faultbook
import pytest
from faultbook.diagnosis.hangs import explain
from faultbook.inputs.recorder_decoding import decode
from hypothesis import given, settings
from hypothesis import strategies as st
from nccl_dumps import Job, as_json, as_pickle

ABSENT, MISMATCH, TIMEOUT = "collective.absent_rank", "collective.mismatch", "collective.timeout"
HALVES = {"1": [0, 1, 2, 3], "2": [4, 5, 6, 7]}
PAIRS = {"1": [0, 1], "2": [2, 3], "3": [4, 5], "4": [6, 7]}


def triage(job, **how):
    return faultbook.triage(text=job.files(**how))


def findings(job, **how):
    """As `triage` gives them, but with no child to start."""
    dumps = []
    for name, content in job.files(**how).items():
        dumps.append(decode(content).whole({}))
        dumps[-1].source, dumps[-1].rank = name, int(name.rpartition("_")[2])
    return explain([], dumps, {})


def verdict(job, **how):
    found = findings(job, **how)
    return (found[0].cause, found[0].ranks) if found else None


def absent(rank=5, world=8):
    job = Job(world).call(at="load_batch")
    return job.hang(job.but(rank))


@pytest.mark.parametrize("form", [as_pickle, as_json])
def test_absent_rank(form):
    diagnosis = triage(absent(), form=form, prefix="run3.node12-fr")
    (finding,) = diagnosis.findings
    assert (finding.cause, finding.ranks, finding.missing) == (ABSENT, [5], [5])
    assert finding.entered == [0, 1, 2, 3, 4, 6, 7]
    assert (finding.longer_timeout_helps, diagnosis.unread) == ("unknown", [])
    assert (finding.evidence[0].source, finding.evidence[0].line) == ("run3.node12-fr5", None)
    assert (finding.hang.bytes_low, finding.hang.bytes_high, finding.hang.timeout_s) == (4096, 4096, 600)


def test_the_culprits_last_stack_is_shown():
    diagnosis = triage(absent())
    culprit, waiter = diagnosis.findings[0].hang.stacks
    assert (culprit.rank, culprit.frames[0]) == (5, "/job/train.py:40 in load_batch")
    assert (waiter.rank, waiter.frames[0]) == (0, "/job/train.py:40 in train_step")
    assert "in load_batch" in repr(diagnosis)


def test_a_finished_call_is_not_where_a_rank_is_now():
    (finding,) = triage(absent()).findings
    assert [(line.ranks, line.function) for line in finding.code] == [([0, 1, 2, 3, 4, 6, 7], "train_step")]
    assert "after its last call, which it made at `/job/train.py:40`" in finding.hang.doing


def test_each_group_of_ranks_gets_the_line_of_its_oldest_unfinished_call():
    job = Job(groups=HALVES).hang([4, 5, 7], group="2", at="forward").hang([6], group="2", size=8, at="skip")
    job.hang([0, 1, 2, 3], at="backward").call(range(8), state="scheduled", at="ran_ahead")
    places = [(line.ranks, line.function) for line in triage(job).findings[0].code]
    assert places[0] == ([6], "skip")
    assert sorted(places[1:]) == [([0, 1, 2, 3], "backward"), ([4, 5, 7], "forward")]


@pytest.mark.parametrize("damage", ["lost", "truncated"])
def test_an_innocent_ranks_dump_is_unread(damage):
    files = absent().files()
    content = files.pop("nccl_trace_rank_2")
    if damage == "truncated":
        files["nccl_trace_rank_2"] = content[: len(content) // 2]
    diagnosis = faultbook.triage(text=files)
    assert (diagnosis.findings[0].cause, diagnosis.findings[0].ranks) == (ABSENT, [5])
    (unread,) = diagnosis.unread
    assert "rank 2" in unread.source + unread.reason


def test_a_lost_dump_alone_is_only_a_suspicion():
    (finding,) = findings(absent(), lost=[5])
    assert (finding.cause, finding.ranks, finding.confidence) == (ABSENT, [5], "possible")


def test_one_rank_alone():
    (finding,) = findings(Job().hang([0], "_all_gather_base"))
    assert (finding.cause, finding.ranks, finding.entered) == (ABSENT, [0], [0])
    assert finding.missing == [1, 2, 3, 4, 5, 6, 7]
    assert finding.summary == "Only rank 0 called all_gather #6: ranks 1-7 never did."


def test_a_tie_names_no_rank():
    assert verdict(Job().hang([0, 1, 2, 3])) == (ABSENT, [])
    assert verdict(Job(2).hang([0]).hang([1], size=8)) == (MISMATCH, [])


@pytest.mark.parametrize("odd", [{"size": 512}, {"size": 2048}, {"dtype": "Half"}, {"op": "broadcast"}])
def test_mismatch(odd):
    job = Job()
    (finding,) = findings(job.hang(job.but(6)).hang([6], **odd))
    assert (finding.cause, finding.ranks, finding.longer_timeout_helps) == (MISMATCH, [6], "no")


def test_all_entered():
    (finding,) = findings(Job().hang())
    assert (finding.cause, finding.ranks, finding.missing, finding.longer_timeout_helps) == (TIMEOUT, [], [], "no")


def test_all_finished():
    assert triage(Job(groups=HALVES)).findings == []


def test_a_gloo_call_that_is_not_yet_marked_as_finished():
    job = Job().call(state="scheduled")
    for entry in (entry for entries in job.entries for entry in entries):
        entry["profiling_name"] = "gloo:all_reduce"
    assert verdict(job) is None


def test_sizes_may_differ_in_all_to_all():
    job = Job()
    for rank in range(8):
        job.call([rank], "all_to_all", size=10 + rank)
    assert verdict(job) is None


def test_a_cpu_that_ran_ahead_changes_nothing():
    job = absent()
    for _ in range(30):
        job.call([0, 1], state="scheduled")
    assert verdict(job) == (ABSENT, [5])
    assert verdict(job, keep=10) == (ABSENT, [5])


def test_a_rank_that_skipped_a_call_is_caught_where_it_first_differs():
    job = Job()
    job.call(job.but(3), size=2048).call().call(size=1).call([3], size=1024).hang(job.but(3))
    first = findings(job)[0]
    assert (first.cause, first.ranks, first.hang.seq) == (MISMATCH, [3], 6)


def test_an_old_mismatch_does_not_hide_the_hang():
    job = Job()
    job.call(job.but(1)).call([1], dtype="Int").call().hang(job.but(5))
    assert [(found.cause, found.ranks) for found in findings(job)] == [(ABSENT, [5]), (MISMATCH, [1])]


def test_one_rank_never_finished():
    job = Job()
    assert verdict(job.call(job.but(4)).hang([4]).hang(job.but(4))) == (TIMEOUT, [4])


def test_stuck_ranks_are_named_in_groups_of_two_and_across_sibling_groups():
    job = Job(groups=PAIRS).call(group="1").call(group="2")
    job.call([5], group="3").hang([4], group="3").call([7], group="4").hang([6], group="4").hang(job.but(4, 6))
    (finding,) = findings(job.call([4, 6], state="scheduled"))
    assert (finding.cause, finding.ranks, finding.fixes[0].code) == (TIMEOUT, [4, 6], "faultbook probe gpu")
    assert finding.summary.endswith("of group 3, although rank 5 did. The same goes for rank 6, in another group.")


def test_a_call_that_most_of_the_job_never_finished_blames_nobody():
    job = Job()
    assert verdict(job.call([0], "broadcast").hang(job.but(0), "broadcast")) == (TIMEOUT, [])


@pytest.mark.parametrize(("op", "ranks"), [("all_reduce", [4]), ("broadcast", [])])
def test_a_stuck_rank_beside_a_lost_dump(op, ranks):
    job = Job()
    assert verdict(job.call(job.but(4), op).hang([4], op), lost=[3]) == (TIMEOUT, ranks)


def test_an_absent_rank_does_not_hide_a_stuck_one_in_a_sibling_group():
    job = Job(groups=HALVES).hang([0, 1, 2], group="1").call([4, 5, 6], group="2").hang([7], group="2")
    assert [(found.cause, found.ranks) for found in findings(job)] == [(ABSENT, [3]), (TIMEOUT, [7])]


def test_absent_ranks_are_each_told_with_their_own_group():
    (finding,) = findings(Job(groups=HALVES).hang([0, 1, 2], group="1").hang([4, 6, 7], group="2"))
    assert finding.summary == (
        "Rank 3 never entered all_reduce #6 of group 1, where ranks 0-2 waited. "
        "The same goes for rank 5, in another group."
    )


def test_a_late_rank_gets_a_timeout_to_set():
    job = Job()
    (finding,) = findings(job.hang(job.but(2)).hang([2], after_s=640))
    assert (finding.cause, finding.ranks, finding.longer_timeout_helps) == (ABSENT, [2], "yes")
    assert finding.fixes[0].code == "dist.init_process_group(timeout=timedelta(seconds=1320))"


@pytest.mark.parametrize("ran_ahead", [False, True])
def test_waits_are_followed_across_groups(ran_ahead):
    job = Job(groups=HALVES).call(group="1").hang([4, 6, 7], group="2").hang([0, 1, 2, 3])
    if ran_ahead:
        job.call([4, 6, 7], state="scheduled")
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == (ABSENT, [5])


def test_sibling_groups_may_share_a_name():
    def one_name(document):
        entries = [e | {"process_group": ("tp", "")} if e["pg_id"] else e for e in document["entries"]]
        config = {"tp" if name != "0" else name: about for name, about in document["pg_config"].items()}
        return as_pickle(document | {"entries": entries, "pg_config": config})

    job = Job(groups=HALVES).call(group="1", size=8).call(group="1").call(group="2")
    assert verdict(job, form=one_name) is None
    assert verdict(job.hang([4, 6, 7], group="2"), form=one_name) == (ABSENT, [5])


def test_other_groups_break_a_tie():
    assert verdict(Job(groups=PAIRS).hang([4], group="3").hang([0, 1, 2, 3, 6, 7])) == (ABSENT, [5])


def test_the_root_may_be_a_mismatch_or_a_stall():
    mismatched = Job(groups=HALVES).hang([4, 5, 7], group="2").hang([6], group="2", size=8).hang([0, 1, 2, 3])
    assert verdict(mismatched) == (MISMATCH, [6])
    (stalled,) = findings(Job(groups=HALVES).hang(group="2").hang([0, 1, 2, 3]))
    assert (stalled.cause, stalled.ranks, stalled.entered) == (TIMEOUT, [], [4, 5, 6, 7])


def test_a_whole_node_is_absent_from_many_groups():
    strided = {str(1 + at): [at, 2 + at, 4 + at, 6 + at] for at in (0, 1)}
    assert verdict(Job(groups=strided).hang([0, 2, 4], group="1").hang([1, 3, 5], group="2")) == (ABSENT, [6, 7])


def test_deadlocks():
    skipped = Job(groups=HALVES).hang([4, 6, 7], group="2").hang([0, 1, 2, 3, 5])
    (finding,) = findings(skipped)
    assert (finding.cause, finding.ranks, finding.longer_timeout_helps) == (ABSENT, [5], "no")
    swapped = Job(groups=HALVES).hang([5]).hang(group="2").hang([0, 1, 2, 3, 4, 6, 7])
    assert verdict(swapped) == (MISMATCH, [5])


def pipeline(steps=3):
    job = Job(4)
    for _ in range(steps):
        for rank in range(3):
            job.transfer(rank, "send", rank + 1).transfer(rank + 1, "recv", rank)
    return job


def test_a_healthy_pipeline():
    assert verdict(pipeline().call()) is None


def test_receives_lead_to_the_stage_that_never_sent():
    job = pipeline().transfer(0, "send", 1).transfer(1, "recv", 0)
    job.transfer(2, "recv", 1, state="started").transfer(3, "recv", 2, state="started")
    assert verdict(job) == (ABSENT, [1])


def test_a_peer_is_numbered_within_its_group():
    job = Job(groups=HALVES).transfer(7, "recv", 5, group="2", state="started").hang([0, 1, 2, 3, 4, 6])
    assert verdict(job) == (ABSENT, [5])


def test_a_send_and_receive_of_different_sizes():
    job = pipeline().transfer(0, "send", 1, state="started").transfer(1, "recv", 0, size=32, state="started")
    assert verdict(job) == (MISMATCH, [])


@pytest.mark.parametrize(("state", "expected"), [("completed", None), ("started", (TIMEOUT, []))])
def test_the_members_of_a_batch_take_the_state_of_the_batch(state, expected):
    job = Job(2)
    for rank in (0, 1):
        job.transfer(rank, "send", 1 - rank, state="scheduled").transfer(rank, "recv", 1 - rank, state="scheduled")
        job.add(rank, "coalesced", "0", 0, "Float", state)
    assert verdict(job) == expected


def test_an_entry_older_than_the_buffer_is_unknown():
    job = Job(groups=PAIRS).hang()
    for _ in range(9):
        job.call(group="1")
    (finding,) = findings(job, keep=8)
    assert (finding.cause, finding.ranks, finding.hang.silent) == (TIMEOUT, [], [0, 1])


def test_the_counters_speak_for_an_evicted_group():
    job = Job(groups={"1": [5]})
    job.hang(job.but(5))
    for _ in range(9):
        job.call(group="1")
    assert verdict(job, keep=8) == (ABSENT, [5])


def without_counters(document):
    return as_pickle({"version": "2.1", "entries": document["entries"], "pg_config": document["pg_config"]})


def older(version):
    """Schema 1.4 has one counter and no group names, and torch 2.2 wrote the entries alone."""

    def form(document):
        gone = {"collective_seq_id", "p2p_seq_id", "is_p2p", "process_group", "timeout_ms", "input_dtypes"}
        entries = [
            {key: value for key, value in entry.items() if key not in gone} | {"seq_id": entry["collective_seq_id"]}
            for entry in document["entries"]
        ]
        return as_pickle({"version": version, "entries": entries} if version else entries)

    return form


@pytest.mark.parametrize("form", [older(None), older("1.4"), without_counters])
def test_older_schemas(form):
    finding = triage(absent(), form=form).findings[0]
    assert (finding.cause, finding.ranks) == (ABSENT, [5])


def test_a_log_and_dumps_together():
    log = (
        "[rank0]:[E512 10:00:00.0000 ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024, Timeout(ms)=600000) ran for 600001 ms\n"
    )
    (finding,) = faultbook.triage(text=absent().files() | {"job.log": log}).findings
    assert (finding.ranks, finding.confidence) == ([5], "certain")
    assert {"job.log", "nccl_trace_rank_5"} <= {line.source for line in finding.evidence}


@settings(max_examples=40)
@given(st.data())
def test_the_absent_rank_is_found_in_any_mesh(data):
    """Ranks run one program over rows and columns until they block, and one rank stops at some point."""
    rows, columns = data.draw(st.integers(2, 3)), data.draw(st.integers(2, 4))
    world = rows * columns
    groups = {f"1{r}": list(range(r * columns, (r + 1) * columns)) for r in range(rows)}
    groups |= {f"2{c}": list(range(c, world, columns)) for c in range(columns)}
    job, culprit = Job(world, groups, steps=1), data.draw(st.integers(0, world - 1))
    stopped = {culprit}
    for kind in [*data.draw(st.lists(st.sampled_from("012"), max_size=4)), "0"]:
        for name, members in job.groups.items():
            if name.startswith(kind):
                going = [rank for rank in members if rank not in stopped]
                job.call(going, group=name, state="completed" if going == members else "started")
                stopped |= set(members) if going != members else set()
    assert verdict(job) == (ABSENT, [culprit])


CALLS = st.tuples(
    st.sets(st.integers(0, 3), min_size=1),
    st.sampled_from("012"),
    st.sampled_from(["all_reduce", "all_reduce", "all_reduce_barrier", "send", "recv"]),
    st.sampled_from(["completed", "started"]),
)


@given(
    st.lists(CALLS, max_size=6), st.sets(st.integers(0, 3), max_size=2), st.sampled_from([None, 1, 3]), st.booleans()
)
def test_any_history_gives_a_consistent_answer(calls, lost, keep, gloo):
    job = Job(4, {"1": [0, 1], "2": [1, 2, 3]}, steps=1)
    for ranks, group, op, state in calls:
        members = sorted(ranks.intersection(job.groups[group]))
        if op not in ("send", "recv"):
            job.call(members, op, group=group, state=state)
        elif len(members) > 1:
            job.transfer(members[op == "recv"], op, members[op == "send"], group=group, state=state)
    for entry in (entry for entries in job.entries for entry in entries if gloo):
        entry["profiling_name"] = entry["profiling_name"].replace("nccl", "gloo")
    for finding in findings(job, lost=lost, keep=keep):
        assert not set(finding.entered) & set(finding.missing)
        assert set(finding.ranks) <= {*finding.entered, *finding.missing}
        assert finding.confidence == "possible" or finding.hang.verdict == "deadlock" or not set(finding.ranks) & lost
        assert "no rank" not in finding.summary
