"""Judgements on CONSTRUCTED readings (see constructed_gpus.py), and the real command where no GPU is visible."""

import copy
import gzip
import json
import lzma
import re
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
    xid_line,
)
from faultbook.causes.catalogue import load_catalogue
from faultbook.children import Reading
from faultbook.classes.gpu import checks as gpu
from faultbook.classes.gpu import xids
from faultbook.probes import rejudge
from faultbook.records.checks import Checks
from faultbook.workers import gpu as worker
from support import assert_refused, checks_of, cli, confined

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


def test_a_deadline_in_the_test_loses_only_the_gpus_not_yet_done():
    found = checks([card(), card(used=GIB), card()], {2: {}}, torch_problem="no answer")
    assert [row["status"] for row in found["gpu.matmul"].measured["gpus"]] == ["pass", "not_measured", "not_measured"]
    assert "GPU 2 went untested: no answer" in found["gpu.matmul"].summary


def test_the_driver_is_compared_with_torch_on_a_mig_instance(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    found = checks([card(MigMode=(1, 1))])
    assert (found["gpu.driver"].status, found["gpu.matmul"].status) == ("pass", "not_measured")


@pytest.mark.parametrize("setting", [None, ",".join(f"GPU-{index}0000000" for index in range(8))])
@pytest.mark.parametrize(
    "lost",
    [
        card(error=LOST),
        card(error=999),
        card(fails={"TotalEccErrors": LOST}),
        *(card(lost_after=n) for n in (3, 15, 60, 75)),
    ],
)
def test_a_lost_card_fails_whenever_it_goes_and_the_others_are_tested(monkeypatch, setting, lost):
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    found = checks([card()] * 3 + [lost] + [card()] * 4, options={"ranks": 8})
    assert faults(found) == {"gpu.devices": "fail"}
    assert found["gpu.devices"].summary.startswith("GPU 3 is lost")
    assert [row["index"] for row in found["gpu.matmul"].measured["gpus"] if row["status"] == "pass"] == [
        0,
        1,
        2,
        4,
        5,
        6,
        7,
    ]


def test_a_card_that_is_lost_under_load():
    found = checks([card()] * 2, {1: {"error": "the GPU was lost under load", "lost": True}})
    assert found["gpu.devices"].measured["lost"] == [1]


@pytest.mark.parametrize(
    ("lacking", "name"),
    [
        ("TotalEccErrors", "gpu.ecc"),
        ("RemappedRows", "gpu.remapped_rows"),
        ("CurrentClocksEventReasons", "gpu.throttling"),
    ],
)
def test_a_card_that_does_not_tell_what_its_twin_tells_is_no_pass(lacking, name):
    found = checks([card(), card(**{lacking: None})])
    assert found[name].status == "not_measured"
    assert name in objections(found)[0]


def test_links_that_a_model_does_not_have_are_reported_as_inactive_and_are_no_fault():
    assert faults(checks([card(NvLinkState=lambda link: int(link < 12))] * 8)) == {}
    assert checks([card(NvLinkState=0, P2PStatus=5)] * 4)["gpu.nvlink"].status == "not_measured"


def test_zeros_from_a_card_with_ecc_off_are_no_pass():
    assert checks([card(EccMode=(0, 0))])["gpu.ecc"].status == "not_measured"


def test_peer_access_that_the_driver_does_not_know_is_no_pass():
    assert checks([card(P2PStatus=6)] * 2)["gpu.p2p"].status == "not_measured"


def test_nvml_that_hangs_fails_and_the_kernel_log_is_still_judged(monkeypatch):
    sent = []
    monkeypatch.setattr(worker, "emit", lambda readings: sent.append(copy.deepcopy(readings)))
    monkeypatch.setattr(worker, "_on_the_bus", lambda: True)
    checks([card()], xids=[(xid_line(119), 60)])
    monkeypatch.setattr(gpu, "run_worker", lambda *_, **__: Reading(host="h", readings=sent[0]))
    assert faults({check.id: check for check in faultbook.probe("gpu").checks}) == {
        "gpu.driver": "fail",
        "gpu.xid": "fail",
    }


def test_eight_healthy_cards_pass_everything():
    assert {check.status for check in checks([card()] * 8, options={"ranks": 8}).values()} == {"pass"}


def test_one_card_passes_a_gate_with_no_claim_about_its_links():
    found = checks([card()])
    assert {name for name, check in found.items() if check.status != "pass"} == {"gpu.nvlink", "gpu.p2p"}
    assert objections(found) == []


def test_a_card_that_the_job_may_not_open_is_no_fault(monkeypatch):
    refused = card(error=NO_PERMISSION)
    xid = (xid_line(79), 60)
    assert {check.status for check in checks([refused]).values()} == {"not_measured"}
    assert faults(checks([refused, card()], xids=[xid])) == {"gpu.xid": "warn"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert faults(checks([refused, card(MigMode=(1, 1))])) == {}


def test_an_xid_on_the_card_of_a_mig_instance_is_the_jobs_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    xid = (xid_line(95), 60)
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
        (999, "77", 9e5, "warn"),
    ],
)
def test_an_xid_counts_less_when_old_or_anothers(code, bus, age_s, status):
    xid = (xid_line(code, bus), age_s)
    assert checks([card()], xids=[xid])["gpu.xid"].status == status


def test_xids_of_a_saved_log_need_no_gpu(tmp_path):
    (tmp_path / "dmesg").write_text(LOG)
    check = faultbook.probe("gpu", kernel_log=tmp_path / "dmesg").checks[-1]
    rows = [(row["xid"], row["count"], row["status"]) for row in check.measured["xids"]]
    assert rows == [(79, 1, "fail"), (154, 1, "fail"), (31, 2, "warn")]
    assert "reboot" in check.fixes[0].text


def saved(tmp_path, content):
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return checks([], options={"kernel_log": tmp_path / "log"})["gpu.xid"]


JOURNAL = "".join(
    json.dumps({"__CURSOR": "s", "__REALTIME_TIMESTAMP": "1700000000000000", "MESSAGE": line[9:]}) + "\n"
    for line in LOG.splitlines()
)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(LOG.encode()),
        lzma.compress(LOG.encode()),
        LOG.encode("utf-16"),
        LOG.replace("Xid", "\x1b[31mXid\x1b[0m"),
        JOURNAL,
    ],
    ids=["gzip", "xz", "utf-16", "colour", "journal"],
)
def test_a_saved_log_in_another_form(tmp_path, content):
    assert [row["xid"] for row in saved(tmp_path, content).measured["xids"]] == [79, 154, 31]


def test_behind_a_launcher_the_log_is_that_machines(tmp_path):
    (tmp_path / "there").write_bytes(lzma.compress(LOG.encode()))
    (tmp_path / "log").write_text("[ 1.0] eth0: link up\n")
    launcher = confined(f"mount --bind {tmp_path}/there {tmp_path}/log")
    assert faultbook.probe("gpu", kernel_log=tmp_path / "log", launcher=launcher).checks[-1].status == "fail"


@pytest.mark.parametrize(
    "content",
    [
        "",
        "dmesg: read kernel buffer failed: Operation not permitted\n",
        "Hint: You are currently not seeing messages from other users and the system.\n-- No entries --\n",
        "sudo: a password is required\n",
        "[2025-03-01 10:00:00,123] [INFO] step 10 loss 2.5\n",
        b"\x7fELF" + bytes(99),
        gzip.compress(b"[ 1.0] eth0: link up\n" * 99)[:-12],
    ],
    ids=["empty", "denied", "journal", "sudo", "job", "binary", "cut"],
)
def test_what_is_no_whole_kernel_log_is_not_measured_and_shuts_a_gate(tmp_path, content):
    check = saved(tmp_path, content)
    assert (check.status, check.optional) == ("not_measured", False)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("[ 1.000000] eth0: link up", "pass", "No Xid"),
        ("Mar  1 10:00:00 n1 kernel: eth0: link up", "pass", "No Xid"),
        (
            "[ 2.0] nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 3",
            "fail",
            "SXid 20034 on the NVSwitch at 0000:c5:00",
        ),
        ("[ 2.0] nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 12028, Non-fatal, Link 3", "warn", "not fatal"),
        ("NVRM: GPU 0000:1a:00.0: GPU has fallen off the bus.", "fail", "Xid 79 on the GPU at 0000:1a:00"),
        (
            "NVRM: The NVIDIA GPU 0000:1a:00.0\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
            "NVRM: fallen off the bus and is not responding to commands.",
            "fail",
            "0000:1a:00",
        ),
        ("NVRM: GPU 0000:1a:00.0: RmInitAdapter failed! (0x22:0x56:762)", "fail", "could not start"),
        ("NVRM: Xid (PCI:0000:1a:0", "warn", "cut"),
        (f"{xid_line(145, rest='RLW Fatal XC0')}\n{xid_line(145, rest='RLW Nonfatal XC0')}", "fail", "NVLink error"),
        (xid_line(145, rest="RLW Nonfatal XC0"), "warn", "not fatal"),
    ],
)
def test_what_a_kernel_log_can_say(tmp_path, text, status, words):
    check = saved(tmp_path, f"{text}\n")
    assert (check.status, words in check.summary) == (status, True), check.summary


def test_every_gpu_that_shares_an_xid_is_named_by_the_probe_and_by_triage(tmp_path):
    buses = [f"{at}b" for at in range(1, 9)]
    text = "".join(xid_line(79, bus, "GPU has fallen off the bus.\n") for bus in buses)
    check, diagnosis = saved(tmp_path, text), faultbook.triage(text=text)
    for told in (check.summary, check.fixes[0].text, " ".join(diagnosis.findings[0].notes)):
        assert all(f"0000:{bus}:00" in told for bus in buses)


def test_triage_and_the_probe_agree_on_every_xid():
    signature = next(each for each in load_catalogue().signature if each.id == "gpu.xid_hardware")
    rests = (
        "pid=1",
        "RLW Nonfatal",
        "from 0x1 (GPU Reset Required) to 0x0 (None)",
        "from 0x0 (None) to 0x1 (GPU Reset",
    )
    lines = [xid_line(code, rest=rest) for code in range(200) for rest in rests]
    assert [line for line in lines if re.search(signature.pattern, line)] == [
        line for line in lines if xids.in_lines([line])[0].unfit
    ]
    assert [xids.in_lines([xid_line(code)])[0].unfit for code in (32, 94, 154, 46)] == [False, False, False, True]


def test_a_ring_buffer_that_was_just_overwritten_is_no_pass():
    assert checks([card()], reach_s=90)["gpu.xid"].status == "not_measured"
    assert "reaches back 5 h" in checks([card()], reach_s=18000)["gpu.xid"].summary


def test_a_record_of_the_ring_buffer_carries_its_age(monkeypatch):
    monkeypatch.setattr(
        worker, "_records", lambda: ["6,811,1000000,-;eth0", f"4,812,2500000,-;{xid_line(13)}\n SUBSYSTEM=pci"]
    )
    monkeypatch.setattr(worker, "time", mock.Mock(monotonic=lambda: 10.0))
    assert worker.ring_buffer() == {"error": "", "lines": [(xid_line(13), 7.5)], "reach_s": 9.0}


def test_saved_results_are_judged_with_the_ranks_and_the_log_that_are_given(tmp_path):
    (tmp_path / "log").write_text(LOG)
    result = Checks(checks=list(checks([card()] * 2).values()), probe="gpu")
    again = rejudge("gpu", result, {"ranks": 8, "kernel_log": tmp_path / "log"})
    assert faults({check.id: check for check in again.checks}) == {"gpu.devices": "fail", "gpu.xid": "fail"}
    (tmp_path / "log").unlink()
    assert rejudge("gpu", again, {"ranks": 2}).checks[-1] == again.checks[-1]
    with pytest.raises(faultbook.FaultbookError, match="No such file"):
        rejudge("gpu", result, {"kernel_log": tmp_path / "log"})


def test_a_missing_log_is_a_bad_call(tmp_path):
    assert_refused(cli("probe", "gpu", "--kernel-log", tmp_path / "none"), "none", "No such file")


def test_several_faults_are_each_named():
    failed = {name for name, status in faults(eight_with_faults()).items() if status == "fail"}
    assert failed == {"gpu.ecc", "gpu.remapped_rows", "gpu.throttling", "gpu.nvlink", "gpu.xid"}


@pytest.mark.parametrize("line", ["INFO using attention kernel: flash", "[  12.345678] compiling kernel foo"])
def test_the_word_kernel_does_not_make_a_jobs_log_the_kernels(tmp_path, line):
    assert saved(tmp_path, "step 1 loss 2.3\n" * 50 + f"{line}\n").status == "not_measured"


def test_a_log_that_is_refused_behind_a_launcher_is_not_replaced_by_the_one_here(tmp_path, monkeypatch):
    (tmp_path / "there/log").mkdir(parents=True)
    (tmp_path / "log").write_text("[ 1.0] eth0: link up\n")
    monkeypatch.chdir(tmp_path)
    result = faultbook.probe("gpu", kernel_log="log", launcher=["env", "-C", tmp_path / "there"])
    (check,) = (check for check in result.checks if check.id == "gpu.xid")
    assert (check.status, "Is a directory" in check.summary) == ("not_measured", True)
