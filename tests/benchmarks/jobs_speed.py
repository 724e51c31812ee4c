"""`faultbook jobs` on 1,000 jobs of 1 MB, in under a tenth of the time of `faultbook triage` on each, on all cores."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from constructed_jobs import week, write

FAULTBOOK = [sys.executable, "-m", "faultbook"]
STEPS_IN_A_MEGABYTE = 22_700


def run(*arguments):
    return subprocess.run([*FAULTBOOK, *arguments, "--json"], capture_output=True, text=True)


def main(folder, count):
    write(folder, week(seed=1, count=count, hosts=64, bad_host="gpu13"), steps=STEPS_IN_A_MEGABYTE)
    logs = sorted(folder.iterdir())
    start = time.perf_counter()
    together = json.loads(run("jobs", folder).stdout)
    middle = time.perf_counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        each = [json.loads(done.stdout) for done in pool.map(lambda log: run("triage", log), logs)]
    seconds, peer_s = middle - start, time.perf_counter() - middle
    assert [row["outcome"] for row in together["jobs"]] == [diagnosis["outcome"] for diagnosis in each]
    megabytes = sum(log.stat().st_size for log in logs) / 1e6
    ratio = f"{seconds / peer_s:.3f} of triage on each ({peer_s:.0f} s)"
    print(f"{count:,} jobs, {megabytes:,.0f} MB: {seconds:.1f} s, {ratio}")
    return seconds < peer_s / 10


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1000) else 1)
