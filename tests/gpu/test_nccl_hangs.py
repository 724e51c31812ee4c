"""Real NCCL hangs, with two ranks on one GPU. Their logs and dumps are kept in tests/gpu/captured/.

NCCL refuses two ranks on one GPU of one host, so each rank claims another host, and they talk over loopback.
"""

import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import faultbook
import pytest
from faultbook import children
from faultbook.classes.collectives.settings import recorders

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("one_gpu")


def hang(scenario):
    folder = HERE / "captured" / f"torch-{version('torch')}" / scenario
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # The settings that faultbook tells users to paste, so that they are tested too.
    script = f'{recorders(version("torch"))[0][1]}\nexec "$@"'

    def run(rank):
        env = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": "2",
            "RANK": str(rank),
            "NCCL_HOSTID": f"host{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_NET": "Socket",  # or a plug-in, such as a cloud image's, takes the network card
            "NCCL_IB_DISABLE": "1",
        }
        command = ["sh", "-ec", script, "sh", sys.executable, str(HERE / "nccl_hang_job.py"), scenario]
        done = children.run(command, deadline_s=180, env=env, cwd=folder)
        (folder / f"rank{rank}.log").write_text(done.output)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    return sorted(folder.glob("*.log")), folder / "dumps"


def test_an_absent_rank():
    logs, dumps = hang("absent")
    assert "Watchdog caught collective operation timeout" in logs[0].read_text()
    for paths in (logs, [dumps], [*logs, dumps]):
        finding = faultbook.triage(*paths).findings[0]
        assert (finding.cause, finding.entered, finding.missing) == ("collective.absent_rank", [0], [1])
        assert (finding.hang.op, finding.hang.seq, finding.hang.timeout_s) == ("all_reduce", 7, 20)
    assert any("nccl_hang_job.py" in frame for frame in finding.hang.stacks[0].frames)


def test_different_operations():
    _, dumps = hang("different")
    finding = faultbook.triage(dumps).findings[0]
    assert (finding.cause, finding.longer_timeout_helps) == ("collective.mismatch", "no")


def test_a_healthy_job():
    logs, dumps = hang("healthy")
    diagnosis = faultbook.triage(*logs, dumps)
    assert (diagnosis.findings, diagnosis.unread, len(diagnosis.sources)) == ([], [], 4)
