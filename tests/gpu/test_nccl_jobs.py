"""Real NCCL jobs, whose ranks share one GPU. Each claims a host of its own, and they talk over loopback."""

import socket
import subprocess
import sys
from importlib.metadata import version

import faultbook
import pytest
from faultbook.classes.collectives.settings import recorders
from support import ROOT, checks_of, cli, with_shm
from watching import run_watched, running

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture(autouse=True)
def over_loopback(one_gpu, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_NET", "Socket")  # or a plug-in, such as a cloud image's, takes the network card
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "2000")  # or a rank lingers for a minute
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")


def at_a_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]


def job(ranks, acts):
    script = ROOT / "tools/captured_jobs/on_gpu/train.py"
    return [*TORCHRUN, *at_a_free_port(), f"--nproc-per-node={ranks}", str(script), *acts.split()]


def run(command, prefix=()):
    with open("job.log", "wb") as log:
        return subprocess.run([*prefix, *command], stdout=log, stderr=log, timeout=300).returncode


def run_recorded(command):
    """With the settings that faultbook tells users to paste."""
    return run(command, ["sh", "-ec", f'{recorders(version("torch"))[0][1]}\nexec "$@"', "sh"])


def test_an_absent_rank():
    run_recorded(job(3, "join ddp train:5 reduce 1@sleep:600 reduce"))
    for paths in (["job.log"], ["dumps"], ["job.log", "dumps"]):
        finding = faultbook.triage(*paths).findings[0]
        assert (finding.cause, finding.entered, finding.missing) == ("collective.absent_rank", [0, 2], [1])
        assert (finding.hang.op, finding.hang.timeout_s) == ("all_reduce", 25)
    assert any("faults.py" in frame for frame in finding.hang.stacks[0].frames)


def test_different_operations():
    run_recorded(job(3, "join reduce gather 0@reduce 1@reduce 2@gather reduce"))
    finding = faultbook.triage("dumps").findings[0]
    assert (finding.cause, finding.ranks, finding.longer_timeout_helps) == ("collective.mismatch", [2], "no")


def test_watch_finds_the_line_of_a_stuck_rank():
    command = job(3, "join:300 ddp train:5 1@sleep:600 train")
    assert run_watched("record", command, "--trace", "--stall", 15, "--kill-after", 30).returncode == 124
    finding = faultbook.triage("record").findings[0]
    assert (finding.cause, finding.ranks, finding.code[0].function) == ("collective.absent_rank", [1], "sleep")


@pytest.mark.parametrize(("pause_s", "warned"), [(0.1, []), (0.5, [("job.straggler", [1])])])
def test_trace_finds_a_straggler_and_only_that(pause_s, warned):
    command = job(3, f"join ddp train:5 0@slowly:0.1 1@slowly:{pause_s} 2@slowly:0.1 leave done")
    assert run_watched("record", command, "--trace").returncode == 0
    diagnosis = faultbook.triage("record")
    assert (diagnosis.findings, diagnosis.unread) == ([], [])
    assert [(warning.cause, warning.ranks) for warning in diagnosis.warnings] == warned


@pytest.mark.parametrize(("spare_bytes", "causes"), [(1 << 20, []), (-1 << 20, ["shm.exhausted"])])
def test_the_estimate_of_shm_is_right_to_a_mebibyte(spare_bytes, causes):
    capacity = checks_of(cli("probe", "shm", "--ranks", 2, "--transport", "net", "--json"))["shm.capacity"]
    status = run(job(2, "join ddp train:5 leave done"), with_shm(capacity["measured"]["needed_bytes"] + spare_bytes))
    assert [finding.cause for finding in faultbook.triage("job.log").findings] == causes
    assert bool(status) == bool(causes)


def test_preflight_measures_the_links_between_two_nodes_on_nccl():
    address = at_a_free_port()

    def node(rank):
        preflight = ["-m", "faultbook", "preflight", "--max-bytes", "16M", "--json"]
        return ["env", f"NCCL_HOSTID=host{rank}", *TORCHRUN, *address, "--nnodes=2", f"--node-rank={rank}", *preflight]

    with running(node(1), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        checks = checks_of(subprocess.run(node(0), capture_output=True, text=True, timeout=600))
    assert checks["collective.links"]["status"] == "pass"
    sweep = checks["collective.bandwidth"]
    assert (sweep["status"], sweep["measured"]["backend"]) == ("pass", "nccl")
    assert {point["op"] for point in sweep["measured"]["points"]} == {
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "broadcast",
    }
