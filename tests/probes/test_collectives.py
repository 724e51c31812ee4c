import sys

import faultbook
import pytest
from faultbook.children import Reading
from faultbook.classes.collectives import checks as collectives
from faultbook.records.checks import Checks
from support import assert_refused, checks_of, cli, confined
from sweeps import constructed

OPS = {"all_reduce", "all_gather", "reduce_scatter", "broadcast"}


def test_three_ranks_sweep_on_gloo_with_no_network_but_loopback():
    alone = confined("ip link set lo up", flags="n")
    done = cli(
        *("probe", "collectives", "--ranks", 3, "--max-bytes", "16K", "--json"),
        *("--timeout", "0.000001", "--message-bytes", "8K"),
        prefix=alone,
        env={"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "absent0"},
    )
    checks = checks_of(done)
    check = checks["collective.bandwidth"]
    assert (done.returncode, check["status"], checks["collective.nccl"]["status"]) == (1, "pass", "not_measured")
    margin = checks["collective.timeout_margin"]
    assert (margin["status"], margin["measured"]["timeout_s"]) == ("fail", 1e-6)
    assert margin["measured"]["predicted_seconds"] > 1e-6
    assert (check["measured"]["backend"], check["measured"]["world_size"]) == ("gloo", 3)
    points = check["measured"]["points"]
    assert {(p["op"], p["bytes"]) for p in points} == {(op, size) for op in OPS for size in (1020, 4092, 16380)}
    factors = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "broadcast": 1}
    for point in points:
        assert (point["wrong"], point["batches"]) == (0, 5)
        assert point["seconds_min"] <= point["seconds"] <= point["seconds_max"]
        assert point["busbw_bytes_per_s"] == pytest.approx(point["bytes"] / point["seconds"] * factors[point["op"]])


def test_an_interpreter_without_torch_measures_nothing(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    done = cli("probe", "collectives", "--require", "collectives", "--json", env={"FAULTBOOK_PYTHON": bare})
    check = checks_of(done)["collective.bandwidth"]
    assert (done.returncode, check["status"]) == (1, "not_measured")
    assert "has no torch" in check["summary"]


@pytest.mark.parametrize(("flag", "value"), [("--ranks", "0"), ("--max-bytes", "lots"), ("--max-bytes", "3")])
def test_nonsense_is_refused(flag, value):
    assert_refused(cli("probe", "collectives", flag, value), value)


def judged(**changes):
    """Constructed readings, not measured ones."""
    point = {"op": "all_reduce", "bytes": 1 << 20, "seconds": 0.001, "wrong": 0}
    sweep = {"backend": "nccl", "world_size": 2, "points": [point], "unsupported": [], "limited_by": ""}
    readings = sweep | {"idle_gpus": 2, "why": ""} | changes
    return collectives.judge(Reading(host="a", readings=readings), {})


def test_one_gpu_measures_no_link():
    (alone,) = judged(world_size=1, idle_gpus=1)
    assert (alone.status, alone.measured["points"][0]["busbw_bytes_per_s"]) == ("not_measured", 0)
    assert "One GPU measures no link" in alone.summary
    assert "one GPU measures no link" in judged(backend="gloo", idle_gpus=1)[1].summary


def test_a_hang_fails_and_names_the_call():
    (check,) = judged(error="no answer within 150 s", at="broadcast of 4,096 bytes")
    assert check.status == "fail"
    assert "broadcast of 4,096 bytes" in check.summary
    assert "NCCL_P2P_DISABLE" in check.fixes[1].code


def test_wrong_values_fail():
    (check,) = judged(points=[{"op": "broadcast", "bytes": 4096, "seconds": 0.001, "wrong": 7}])
    assert (check.status, "7 wrong values" in check.summary) == ("fail", True)


def test_nccls_error_gets_the_fixes_of_its_cause():
    error = (
        "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3 Error while "
        "creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888), error: No space left on device (28)"
    )
    (check,) = judged(error=error)
    advice = " ".join(fix.code for fix in check.fixes)
    assert check.status == "fail"
    assert "shm" in advice and "NCCL_P2P_DISABLE" not in advice


def test_the_spread_of_the_batches_is_told():
    point = {"op": "all_reduce", "bytes": 10**9, "seconds": 1, "seconds_min": 0.8, "seconds_max": 2, "batches": 5}
    (check,) = judged(points=[point | {"wrong": 0}])
    assert check.measured["busbw_bytes_per_s"] == 1e9
    assert "median of 5 batches, which gave 500 MB/s to 1.25 GB/s, so something else" in check.summary


def test_gloo_does_not_satisfy_the_gate_where_a_job_would_use_nccl():
    def objections(**changes):
        return Checks(checks=judged(backend="gloo", **changes)).objections(["collectives"])

    assert objections(idle_gpus=0) == []
    assert "4 ranks need more than 2 idle GPUs" in objections(world_size=4)[0]


def margin(*sweeps, **values):
    return collectives.reconsider(list(sweeps), values)[-1]


@pytest.mark.parametrize(("timeout", "status"), [(600, "pass"), (15, "warn"), (10, "fail")])
def test_the_margin_fits_latency_and_bandwidth_apart(timeout, status):
    """At 4 MiB, half of the time is latency: size over time would predict 20 s."""
    check = margin(constructed(latency=0.004, largest=4 << 20), timeout=timeout, message_bytes=10**10)
    assert (check.id, check.status, check.measured["timeout_s"]) == ("collective.timeout_margin", status, timeout)
    assert check.measured["predicted_seconds"] == pytest.approx(10.004)
    assert check.measured["latency_s"] == pytest.approx(0.004)
    assert bool(check.fixes) == (status != "pass")


@pytest.mark.parametrize(
    ("backend", "largest", "latency"),
    [("gloo", 1 << 10, 4e-4), ("gloo", 1 << 16, 1e-5), ("gloo", 1 << 22, 0.05), ("nccl", 1 << 22, 1e-5)],
)
def test_sizes_that_show_no_bandwidth_predict_nothing(backend, largest, latency):
    sweep = constructed(backend, largest=largest, latency=latency)
    check = margin(sweep, timeout=60, message_bytes="1G")
    assert (check.status, check.measured["predicted_seconds"]) == ("not_measured", None)
    assert "--max-bytes" in Checks(checks=[sweep, check]).objections(["collectives"])[0]
    assert margin(sweep, timeout=latency / 2, message_bytes="1G").status == "fail"


def test_the_margin_uses_the_best_sweep_and_never_a_failed_one():
    gloo, nccl = constructed(), constructed("nccl", 8, 1e11)
    assert margin(gloo, nccl, message_bytes=10**11).measured["predicted_seconds"] == pytest.approx(1, rel=0.01)
    nccl.status = "fail"
    assert margin(gloo, nccl, message_bytes=10**11).measured["backend"] == "gloo"
    assert {margin(each, message_bytes=1024).status for each in (nccl, constructed("nccl", 1))} == {"not_measured"}


def test_the_log_gives_the_timeout_and_the_message():
    line = (
        "[rank0]:[E ProcessGroupNCCL.cpp:563] [Rank 0] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=9, OpType=_ALLGATHER_BASE, NumelIn=500, NumelOut=1000, Timeout(ms)=90000) "
        "ran for 90012 milliseconds before timing out."
    )
    values = collectives.values_from_log(faultbook.triage(text=line))
    assert values == {"timeout": 90, "message_bytes": 4000, "message_op": "all_gather"}
    assert collectives.values_from_log(faultbook.triage(text="step 1")) == {}
