"""Judgements on CONSTRUCTED readings (see constructed_gpus.py), and the real command where no GPU is visible."""

import gzip
from unittest import mock

import faultbook
import pytest
from constructed_gpus import (
    BUILD,
    GIB,
    LOST,
    NO_PERMISSION,
    card,
    checks,
    consumer_card,
    eight_with_faults,
    exercise,
    installed,
)
from faultbook.children import Reading
from faultbook.classes.gpu import checks as gpu
from faultbook.records.checks import Checks
from faultbook.workers import gpu as worker
from faultbook.workers import xids
from support import assert_refused, checks_of, cli

# Written in the driver's format.
LOG = """\
[  10.1] eth0: link up
[ 500.2] NVRM: Xid (PCI:0000:3B:00): 31, pid=77, name=python, Ch 00000008, intr 00000000. MMU Fault
[ 900.0] NVRM: Xid (PCI:0000:5e:00 GPU-I:05): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.
[ 901.0] NVRM: Xid (PCI:0000:3b:00): 31, pid=78, name=python, Ch 00000008, intr 00000000. MMU Fault
[ 902.0] NVRM: Xid (PCI:0000:5e:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)
"""


@pytest.fixture(autouse=True)
def every_gpu_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def faults(found):
    return {name: check.status for name, check in found.items() if check.status in ("warn", "fail")}


def objections(found):
    return Checks(checks=list(found.values())).objections(["gpu"])


def test_without_a_gpu_nothing_is_measured_and_a_gate_stays_shut():
    done = cli("probe", "gpu", "--json", "--require", "gpu", env={"CUDA_VISIBLE_DEVICES": ""})
    assert {check["status"] for check in checks_of(done).values()} == {"not_measured"}
    assert done.returncode == 1
    assert '"torch"' not in done.stdout


def test_a_worker_that_did_not_finish_gives_its_reason():
    found = gpu.judge(Reading(host="h", problem="no answer within 60 s"), {})
    assert {(check.status, check.summary) for check in found} == {("not_measured", "No answer within 60 s.")}


def test_a_deadline_in_the_test_loses_only_the_gpus_not_yet_done(monkeypatch):
    with installed([card(), card(used=GIB), card()]):
        survey = Reading(host="constructed", readings=worker.read(None))
    messages = [{"build": BUILD}, {"index": 0, "exercise": exercise()}]
    run = mock.Mock(side_effect=[survey, Reading(host="constructed", messages=messages, problem="no answer")])
    monkeypatch.setattr(gpu, "run_worker", run)
    found = {check.id: check for check in faultbook.probe("gpu").checks}
    assert run.call_args.args[1]["gpus"] == [(0, "GPU-00000000"), (2, "GPU-20000000")]
    assert [row["status"] for row in found["gpu.matmul"].measured["gpus"]] == ["pass", "not_measured", "not_measured"]
    assert "GPU 2 was not tested: no answer" in found["gpu.matmul"].summary


def test_the_driver_is_compared_with_torch_on_a_mig_instance(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    with installed([card(MigMode=(1, 1))]):
        survey = Reading(host="constructed", readings=worker.read(None))
    run = mock.Mock(side_effect=[survey, Reading(host="constructed", messages=[{"build": BUILD}])])
    monkeypatch.setattr(gpu, "run_worker", run)
    assert faultbook.probe("gpu").checks[0].status == "pass"
    assert run.call_args.args[1]["gpus"] == []


def test_eight_healthy_cards_pass_everything():
    assert {check.status for check in checks([card()] * 8, options={"ranks": 8}).values()} == {"pass"}


def test_one_card_passes_a_gate_with_no_claim_about_its_links():
    found = checks([card()])
    assert {name for name, check in found.items() if check.status != "pass"} == {"gpu.nvlink", "gpu.p2p"}
    assert objections(found) == []


def test_a_card_that_the_job_may_not_open_is_no_fault(monkeypatch):
    refused = card(error=NO_PERMISSION)
    xid = {"bus": "0000:10:00", "xid": 79, "count": 1, "text": "", "age_s": 60}
    assert {check.status for check in checks([refused]).values()} == {"not_measured"}
    assert faults(checks([refused, card()], xids=[xid])) == {"gpu.xid": "warn"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert faults(checks([refused, card(MigMode=(1, 1))])) == {}


def test_an_xid_on_the_card_of_a_mig_instance_is_the_jobs_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    xid = {"bus": "0000:10:00", "xid": 95, "count": 1, "text": "", "age_s": 60}
    assert faults(checks([card(MigMode=(1, 1)), card(TotalEccErrors=5)], xids=[xid])) == {"gpu.xid": "fail"}


def test_what_a_consumer_card_lacks_is_not_measured_and_does_not_shut_the_gate():
    found = checks([consumer_card()] * 2)
    lacking = {name for name, check in found.items() if check.status != "pass"}
    assert lacking == {"gpu.ecc", "gpu.remapped_rows", "gpu.nvlink"}
    assert "no peer-to-peer" in found["gpu.p2p"].summary
    assert objections(found) == []


@pytest.mark.parametrize(
    ("changes", "name", "status"),
    [
        ({"TotalEccErrors": lambda uncorrected, lifetime: uncorrected}, "gpu.ecc", "fail"),
        ({"RemappedRows": (0, 1, 1, 0)}, "gpu.remapped_rows", "fail"),
        ({"RemappedRows": (0, 8, 0, 1)}, "gpu.remapped_rows", "fail"),
        ({"RemappedRows": None, "RetiredPagesPendingStatus": 1}, "gpu.remapped_rows", "fail"),
        ({"CurrentClocksEventReasons": 0x48}, "gpu.throttling", "fail"),
        ({"CurrentClocksEventReasons": 0x20}, "gpu.throttling", "warn"),
        ({"CurrentClocksEventReasons": None, "CurrentClocksThrottleReasons": 0x88}, "gpu.throttling", "fail"),
        ({"CurrPcieLinkWidth": 8}, "gpu.pcie", "warn"),
        ({"CurrPcieLinkGeneration": 1}, "gpu.pcie", "warn"),
        ({"NvLinkState": lambda link: int(link < 12)}, "gpu.nvlink", "fail"),
        ({"NvLinkState": 0}, "gpu.nvlink", "fail"),
        ({"NvLinkErrorCounter": lambda link, counter: int(counter == 1)}, "gpu.nvlink", "warn"),
        ({"P2PStatus": 4}, "gpu.p2p", "warn"),
        ({"error": LOST}, "gpu.devices", "fail"),
    ],
)
def test_one_fault_trips_one_check_and_names_its_card(changes, name, status):
    found = checks([card()] * 5 + [card(**changes)] + [card()] * 2)
    assert faults(found) == {name: status}
    assert found[name].summary.startswith("GPU 5 ")
    assert found[name].fixes


@pytest.mark.parametrize(
    "changes",
    [
        {"TotalEccErrors": lambda uncorrected, lifetime: 40 * (lifetime or not uncorrected)},
        {"RemappedRows": (1, 2, 0, 0)},
        {"CurrPcieLinkGeneration": 1, "CurrPcieLinkWidth": 8, "used": GIB},  # not under our load
        {"CurrPcieLinkWidth": 1, "C2cModeInfoV": 1},
    ],
)
def test_ordinary_wear_and_power_saving_are_no_fault(changes):
    assert faults(checks([card(), card(**changes)])) == {}


@pytest.mark.parametrize(
    ("result", "expected", "fix"),
    [
        (exercise(wrong=1), {"gpu.matmul": "fail"}, "dcgmi"),
        (exercise(flops=300e12), {"gpu.matmul": "warn"}, "dcgmi"),
        (exercise(rate=20e9), {"gpu.copy": "warn"}, "dcgmi"),
        (exercise() | {"loaded": {"clock_reasons": 0x80}}, {"gpu.throttling": "fail"}, "power"),
        ({"error": "no answer within 40 s"}, {"gpu.matmul": "fail", "gpu.copy": "fail"}, "dcgmi"),
        ({"error": "Error 802: system not yet initialized"}, {"gpu.matmul": "fail", "gpu.copy": "fail"}, "fabric"),
        ({"error": "Found no NVIDIA driver on your system."}, {"gpu.matmul": "fail", "gpu.copy": "fail"}, "compute,"),
        ({"error": "Error 804: forward compatibility was"}, {"gpu.matmul": "fail", "gpu.copy": "fail"}, "compat"),
    ],
)
def test_what_shows_under_load(result, expected, fix):
    found = checks([card()] * 4, {2: result})
    assert faults(found) == expected
    assert all(fix in repr(found[name].fixes) and "GPU 2" in found[name].summary for name in expected)


def test_a_slower_model_is_not_a_slow_card():
    assert faults(checks([card(), card(Name=b"Small", NvLinkState=None)], {1: exercise(flops=1e12)})) == {}


def test_a_busy_card_is_not_tested_and_a_gate_says_so():
    found = checks([card(), card(processes=[(9, GIB)])])
    assert found["gpu.matmul"].status == "not_measured"
    assert "GPU 1 is in use by process 9" in objections(found)[0]


def test_another_jobs_card_is_not_judged(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert faults(checks([card(TotalEccErrors=5), card()])) == {}


@pytest.mark.parametrize(
    ("setting", "ranks", "status"),
    [("0,1", 2, "pass"), ("0,1", 4, "fail"), ("0,9", 1, "warn"), ("1,1", 1, "fail"), ("MIG-1", 1, "not_measured")],
)
def test_visible_devices_against_ranks(monkeypatch, setting, ranks, status):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert checks([card()] * 4, options={"ranks": ranks})["gpu.devices"].status == status


def test_the_slider_gives_what_a_new_measurement_would():
    measured = list(checks([card()] * 2).values())
    again = gpu.reconsider(measured, {"ranks": 4})
    assert again == list(checks([card()] * 2, options={"ranks": 4}).values())
    assert again[1].fixes[0].code == "torchrun --nproc-per-node 2 ..."


@pytest.mark.parametrize(
    ("changes", "ran", "status", "words"),
    [
        ({"torch_cuda": "13.0"}, False, "fail", "supports CUDA 12.8"),
        ({"torch_cuda": "13.0"}, True, "pass", "CUDA 13.0"),
        ({"torch_cuda": "12.9"}, False, "pass", "PTX"),
        ({"architectures": ["sm_80", "sm_120"]}, False, "fail", "sm_90"),
        ({"architectures": ["compute_80"]}, False, "pass", "NCCL 2.27.3"),
        ({"nccl_loaded": "2.9.9"}, True, "warn", "older 2.9.9"),
        ({"nccl_wheels": ["nvidia-nccl-cu12", "nvidia-nccl-cu13"]}, True, "warn", "cu13"),
        ({"torch_cuda": None}, False, "not_measured", "without CUDA"),
    ],
)
def test_the_driver_against_torch(changes, ran, status, words):
    check = checks([card(used=0 if ran else GIB)], build=BUILD | changes)["gpu.driver"]
    assert (check.status, words in check.summary) == (status, True), check.summary


@pytest.mark.parametrize(
    ("problem", "status"), [("python has no torch", "not_measured"), ("ImportError: undefined symbol", "fail")]
)
def test_without_torch_the_counters_are_still_judged(problem, status):
    found = checks([card()], build=None, torch_problem=problem)
    assert [found[f"gpu.{name}"].status for name in ("driver", "ecc", "matmul")] == [status, "pass", "not_measured"]


@pytest.mark.parametrize(
    ("code", "on_the_bus", "expected"), [(18, True, {"gpu.driver": "fail"}), (9, False, {}), (4, True, {})]
)
def test_a_driver_that_does_not_start_fails_only_beside_a_card(code, on_the_bus, expected):
    with mock.patch.object(worker, "_on_the_bus", lambda: on_the_bus):
        assert faults(checks([], start=code)) == expected


def test_a_container_that_lost_its_gpus_is_restarted_before_the_node():
    with mock.patch.object(worker, "_on_the_bus", lambda: True):
        assert "restart the container" in checks([], start=999)["gpu.driver"].fixes[0].text


@pytest.mark.parametrize(
    ("code", "bus", "age_s", "status"),
    [
        (79, "10", 60, "fail"),
        (79, "10", 9e5, "warn"),
        (79, "77", 60, "warn"),
        (31, "10", 60, "warn"),
        (31, "10", 9e5, "pass"),
    ],
)
def test_an_xid_counts_less_when_old_or_anothers(code, bus, age_s, status):
    xid = {"bus": f"0000:{bus}:00", "xid": code, "count": 1, "text": "", "age_s": age_s}
    assert checks([card()], xids=[xid])["gpu.xid"].status == status


def test_xids_of_a_saved_log_need_no_gpu(tmp_path):
    (tmp_path / "dmesg").write_text(LOG)
    check = faultbook.probe("gpu", kernel_log=tmp_path / "dmesg").checks[-1]
    rows = [(row["xid"], row["count"], row["status"]) for row in check.measured["xids"]]
    assert rows == [(79, 1, "fail"), (154, 1, "fail"), (31, 2, "warn")]
    assert "reboot" in check.fixes[0].text


@pytest.mark.parametrize(
    "content",
    [gzip.compress(LOG.encode()), LOG.encode("utf-16"), b"\xff\xfe\x80" + LOG.encode()],
    ids=["gzip", "utf-16", "noise"],
)
def test_a_saved_log_in_another_form(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    assert [xid["xid"] for xid in xids.kernel_log(str(tmp_path / "log"))["xids"]] == [31, 79, 154]


def test_an_empty_or_cut_log_is_no_pass(tmp_path):
    for content in (b"", gzip.compress(LOG.encode())[:-20]):
        (tmp_path / "log").write_bytes(content)
        assert xids.kernel_log(str(tmp_path / "log"))["error"]


def test_a_record_of_the_ring_buffer_carries_its_time():
    (xid,) = xids.scan(["4,812,2500000,-;NVRM: Xid (PCI:0000:01:00): 13, x"])
    assert (xid["uptime_s"], xid["text"]) == (2.5, "NVRM: Xid (PCI:0000:01:00): 13, x")


def test_a_missing_log_is_a_bad_call(tmp_path):
    assert_refused(cli("probe", "gpu", "--kernel-log", tmp_path / "none"), "none", "No such file")


def test_several_faults_are_each_named():
    failed = {name for name, status in faults(eight_with_faults()).items() if status == "fail"}
    assert failed == {"gpu.ecc", "gpu.remapped_rows", "gpu.throttling", "gpu.nvlink", "gpu.xid"}
