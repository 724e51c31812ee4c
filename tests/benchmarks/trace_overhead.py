"""What `watch --trace` costs a rank whose Flight Recorder buffer is full. Target: under 1% of its steps' time.

Two runs of a job differ by more than 1% anyway, so the figure that counts is the CPU time of the tracing thread, for
which the job may have to wait. The ratio of the steps' times is printed beside it.
"""

import json
import subprocess
import sys
import tempfile

SECONDS = 40
JOB = f"""
import json, os, time

# Before torch starts any thread of its own, the only other one is the tracer's.
TRACER = set(map(int, os.listdir("/proc/self/task"))) - {{os.getpid()}}
import psutil, torch, torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
weights = torch.rand(384, 384)
for _ in range(2500):
    dist.all_reduce(torch.ones(8))

def tracer_s():
    return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in TRACER)

steps, began, before = 0, time.monotonic(), tracer_s()
while time.monotonic() - began < {SECONDS}:
    dist.all_reduce(sum(weights @ weights for _ in range(10)))
    steps += 1
print(json.dumps([(time.monotonic() - began) / steps, (tracer_s() - before) / {SECONDS}]))
dist.destroy_process_group()
"""


def run(*flags):
    with tempfile.TemporaryDirectory() as folder:
        watch = [sys.executable, "-m", "faultbook", "watch", "--out", folder, *flags, "--"]
        return json.loads(subprocess.check_output([*watch, "env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-c", JOB]))


(plain_s, _), (traced_s, share) = run(), run("--trace")
assert share > 0, "the job was not traced"
print(f"the tracing thread took {share:.2%} of the rank's time (target: under 1%)")
print(f"a step took {traced_s / plain_s:.3f} of its time without --trace ({plain_s * 1000:.1f} ms)")
sys.exit(share >= 0.01)
