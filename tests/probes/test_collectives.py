import sys

import pytest
from faultbook.children import Reading
from faultbook.classes.collectives import checks as collectives
from support import assert_refused, checks_of, cli, confined

OPS = {"all_reduce", "all_gather", "reduce_scatter", "broadcast"}


def test_three_ranks_sweep_on_gloo_with_no_network_but_loopback():
    alone = confined("ip link set lo up", flags="n")
    done = cli(
        *("probe", "collectives", "--ranks", 3, "--max-bytes", "16K", "--json"),
        prefix=alone,
        env={"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "absent0"},
    )
    checks = checks_of(done)
    check = checks["collective.bandwidth"]
    assert (done.returncode, check["status"], checks["collective.nccl"]["status"]) == (0, "pass", "not_measured")
    assert (check["measured"]["backend"], check["measured"]["world_size"]) == ("gloo", 3)
    points = check["measured"]["points"]
    assert {(p["op"], p["bytes"]) for p in points} == {(op, size) for op in OPS for size in (1020, 4092, 16380)}
    factors = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "broadcast": 1}
    for point in points:
        assert point["wrong"] == 0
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
