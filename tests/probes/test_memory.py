"""The real machine, a real mount of constructed cgroup files, and constructed readings."""

import shlex

import faultbook
import psutil
import pytest
from constructed_gpus import card, installed
from faultbook.children import Reading
from faultbook.classes.memory import checks as memory
from faultbook.workers import cgroups
from faultbook.workers import memory as worker
from hypothesis import given
from hypothesis import strategies as st
from support import confined, unavailable

GIB = 1 << 30


def judged(available=100 * GIB, cgroup=None, host_kills=0, gpus=(), ranks=1, model_bytes=0):
    host = {"total_bytes": 128 * GIB, "available_bytes": available, "shared_bytes": 0, "swap_bytes": 0}
    found = {"host": host, "host_oom_kills": host_kills, "cgroup": cgroup, "gpus": gpus, "no_gpu": "no GPU"}
    checks = memory.judge(Reading(host="constructed", readings=found), {"ranks": ranks, "model_bytes": model_bytes})
    return {check.id.removeprefix("memory."): check for check in checks}


def limited(limit, held, kills=0, high=None):
    level = {"path": "/job", "limit_bytes": limit, "high_bytes": high, "held_bytes": held, "oom_kills": kills}
    return {**level, "version": 2, "room_bytes": limit - held, "levels": [level]}


def test_this_machine_passes_a_gate():
    result = faultbook.probe("memory")
    assert result.checks[0].measured["total_bytes"] == psutil.virtual_memory().total
    assert result.objections(["memory"]) == []


def test_a_limit_reaches_the_verdict():
    groups = cgroups.locate()
    if not groups:
        unavailable("no memory cgroup is mounted")
    limit, usage = (("memory.limit_in_bytes", "memory.usage_in_bytes"), ("memory.max", "memory.current"))[
        groups[0].version - 1
    ]
    folder = shlex.quote(str(groups[0].folder))  # covered in a private namespace, so the real group is not changed
    setup = f"mount -t tmpfs none {folder}; echo {64 << 20} > {folder}/{limit}; echo {60 << 20} > {folder}/{usage}"
    found = {c.id: c for c in faultbook.probe("memory", launcher=shlex.join(confined(setup)), model_bytes="8M").checks}
    assert (found["memory.limit"].status, found["memory.limit"].measured["room_bytes"]) == ("warn", 4 << 20)
    assert found["memory.model_load"].status == "fail"


@pytest.mark.parametrize(("ranks", "status"), [(2, "pass"), (3, "warn"), (4, "warn"), (5, "fail")])
def test_every_rank_loading_the_model(ranks, status):
    check = judged(cgroup=limited(60 * GIB, 4 * GIB), ranks=ranks, model_bytes=14 * GIB)["model_load"]
    assert (check.status, check.measured["needed_bytes"]) == (status, ranks * 14 * GIB)


def test_the_fixes_are_computed_and_ask_for_no_more_than_the_host_has():
    def advice(ranks):
        return repr(judged(cgroup=limited(60 * GIB, 4 * GIB), ranks=ranks, model_bytes=14 * GIB)["model_load"].fixes)

    assert "2 ranks at a time" in advice(4)
    assert "--mem=116G" in advice(4)
    assert "--mem" not in advice(8)


@given(st.integers(1, 64), st.integers(0, 1 << 40))
def test_the_sliders_give_what_a_new_measurement_would(ranks, model_bytes):
    values = {"ranks": ranks, "model_bytes": model_bytes}
    assert memory.reconsider(list(judged().values()), values) == list(judged(**values).values())


def test_only_kills_in_this_cgroup_warn():
    assert judged(cgroup=limited(8 * GIB, GIB, kills=2), host_kills=5)["oom_kills"].status == "warn"
    others = judged(cgroup=limited(8 * GIB, GIB), host_kills=5)["oom_kills"]
    assert (others.status, "5 OOM kills" in others.summary) == ("pass", True)
    assert judged(host_kills=None)["oom_kills"].status == "not_measured"


def test_a_full_host_and_a_throttled_cgroup_warn():
    assert judged(available=GIB)["host"].status == "warn"
    assert "memory.high" in judged(cgroup=limited(64 * GIB, 8 * GIB, high=8 * GIB))["limit"].summary


def test_gpu_memory_by_process(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with installed([card(), card(used=9 * GIB, processes=[(41, 8 * GIB), (42, GIB)]), card(used=GIB)]):
        check = judged(gpus=worker.read()["gpus"])["gpu"]
    assert check.status == "warn"
    assert check.summary.startswith("GPU 1 has 9 GiB in use")
    assert "GPU 2 has 1 GiB in use (by no process" in check.summary
    assert check.fixes[0].code.endswith("-p 41,42")


def test_a_worker_that_did_not_finish_stays_unmeasured_under_the_sliders():
    checks = memory.judge(Reading(host="h", problem="no answer"), {})
    assert {check.status for check in memory.reconsider(checks, {"ranks": 2, "model_bytes": 1})} == {"not_measured"}


def test_a_bad_size_is_refused():
    with pytest.raises(faultbook.FaultbookError, match="large"):
        faultbook.probe("memory", model_bytes="large")
