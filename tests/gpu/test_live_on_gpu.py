import subprocess
import sys

import faultbook
from faultbook.inputs.watch_record import read_record
from watching import run_watched


def test_watch_sees_gpu_memory_rise(tmp_path):
    code = "import time, torch; held = torch.ones(1 << 28, device='cuda'); time.sleep(3)"
    assert run_watched(tmp_path, [sys.executable, "-c", code]).returncode == 0
    used = [sum(sample.gpu_bytes.values()) for sample in read_record(tmp_path).samples if sample.gpu_bytes]
    assert max(used) - min(used) >= 1 << 30


def test_watch_warns_of_gpu_memory_that_keeps_rising(tmp_path):
    code = """
import time, torch
kept = []
for step in range(150):
    kept.append(torch.ones(1 << 23, device="cuda"))
    time.sleep(0.1)
"""
    assert run_watched(tmp_path, [sys.executable, "-c", code]).returncode == 0
    (warning,) = faultbook.triage(tmp_path).warnings
    assert (warning.cause, warning.details["resource"]) == ("memory.leak", "gpu")


def test_check_spawn_passes_cuda_tensors_and_initialises_nothing():
    code = """
import faultbook, torch
faultbook.check_spawn((torch.nn.Linear(2, 2), torch.cuda.Event()))
assert not torch.cuda.is_initialized()
check = faultbook.check_spawn((torch.nn.Linear(2, 2).cuda(),)).checks[0]
assert (check.status, check.measured["storages"]) == ("pass", 0)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
