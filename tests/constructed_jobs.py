"""Constructed Slurm jobs, in the formats of srun, NCCL and torchrun. Every host, time and figure is invented.

`python tests/constructed_jobs.py` writes the workbook's example, data/jobs.
"""

import random
import shutil
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

START = datetime(2026, 3, 2, 8)
GPUS = 2  # on each node


class Job(NamedTuple):
    id: int
    nodes: list
    ending: str
    end: datetime
    at: int = 0  # the node on which it went wrong


def traceback(rank, function, line, error):
    lines = ["Traceback (most recent call last):", f'  File "/home/user/project/train.py", line {line}, in {function}']
    return [f"[rank{rank}]: {text}" for text in [*lines, error]]


def errors(job):
    node, rank, first = job.nodes[job.at], job.at * GPUS, job.nodes[0]
    exited = [f"srun: error: {node}: task {job.at}: Exited with exit code 1"]
    cancelled = f"slurmstepd: error: *** JOB {job.id} ON {first} CANCELLED AT {job.end:%Y-%m-%dT%H:%M:%S}"
    timeout = (
        "[rank{0}]:[E{1:%-m%d %H:%M:%S}.000000 ProcessGroupNCCL.cpp:632] [Rank {0}] Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=8121, OpType=ALLREDUCE, NumelIn=6553600, NumelOut=6553600, "
        "Timeout(ms)=600000) ran for 600031 milliseconds before timing out."
    )
    out_of_memory = (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {1 + job.id % 7}.00 GiB. GPU 0 has a total "
        "capacity of 79.10 GiB of which 512.00 MiB is free."
    )
    ecc = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    return {
        "finished": [],
        "timeout": [timeout.format(each, job.end) for each in range(len(job.nodes) * GPUS)] + exited,
        "ecc": traceback(rank, "step", 88, ecc) + exited,
        "key_error": traceback(rank, "collate", 41, "KeyError: 'labels'") + exited,
        "zero_division": traceback(rank, "evaluate", 132, "ZeroDivisionError: division by zero") + exited,
        "gpu_oom": traceback(rank, "step", 84, out_of_memory) + exited,
        "time_limit": [f"{cancelled} DUE TO TIME LIMIT ***"],
        "preempted": [f"{cancelled} DUE TO PREEMPTION ***"],
    }[job.ending]


def output(job, steps=3):
    lines = [
        f"{node}:{4100 + gpu}:{4100 + gpu} [{gpu}] NCCL INFO ncclCommInitRank comm 0x55d0 rank {at * GPUS + gpu} "
        f"nranks {len(job.nodes) * GPUS} cudaDev {gpu} - Init COMPLETE"
        for at, node in enumerate(job.nodes)
        for gpu in range(GPUS)
    ]
    for step in range(1, steps + 1):
        time = job.end - timedelta(seconds=10 * (steps - step + 1) + 600 * (job.ending == "timeout"))
        lines.append(f"{time:%Y-%m-%d %H:%M:%S} step {100 * step} loss {2 + 1 / step:.4f}")
    return lines + ["Training completed."] * (job.ending == "finished")


def week(seed, count, hosts, bad_host=None, machine_failures=0.08, sizes=(2, 2, 4)):
    """Jobs on random hosts. Those on `bad_host` mostly time out, with nothing in their logs that names it."""
    chance, jobs = random.Random(seed), []
    names = [f"gpu{number:02}" for number in range(1, hosts + 1)]
    usual = {"finished": 12, "key_error": 1, "zero_division": 1, "gpu_oom": 2, "time_limit": 1, "preempted": 1}
    for number in range(count):
        nodes = sorted(chance.sample(names, chance.choice(sizes)))
        (ending,) = chance.choices(list(usual), list(usual.values()))
        if chance.random() < (0.85 if bad_host in nodes else machine_failures):
            ending = "timeout"
        end = START + timedelta(minutes=round((number + chance.random()) * 7 * 24 * 60 / count))
        jobs.append(Job(481000 + 7 * number, nodes, ending, end, chance.randrange(len(nodes))))
    return jobs


def sacct(jobs):
    states = {"finished": "COMPLETED", "time_limit": "TIMEOUT", "preempted": "PREEMPTED"}
    lines = ["JobID|JobName|State|NodeList|Elapsed|AllocTRES|End"]
    for job in jobs:
        elapsed = "04:00:00" if job.ending == "time_limit" else f"0{job.id % 4}:30:00"
        rest = f"{states.get(job.ending, 'FAILED')}|{','.join(job.nodes)}|{elapsed}"
        rest += f"|gres/gpu={GPUS * len(job.nodes)},node={len(job.nodes)}|{job.end:%Y-%m-%dT%H:%M:%S}"
        lines += [f"{job.id}|train|{rest}", f"{job.id}.batch|batch|{rest}"]
    return "\n".join(lines) + "\n"


def write(folder, jobs, steps=3, apart=False):
    """`apart` gives each job an .err file beside its .out."""
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        streams = {"out": output(job, steps), "err": errors(job)}
        for suffix, lines in streams.items() if apart else [("out", streams["out"] + streams["err"])]:
            (folder / f"slurm-{job.id}.{suffix}").write_text("".join(line + "\n" for line in lines))
    return folder


if __name__ == "__main__":
    example = week(seed=3, count=48, hosts=12, bad_host="gpu07", machine_failures=0.04, sizes=(2, 2, 3))
    broken = next(job for job in example[30:] if "gpu07" not in job.nodes)
    example[example.index(broken)] = broken._replace(ending="ecc")
    target = Path(__file__).resolve().parent.parent / "data/jobs"
    shutil.rmtree(target, ignore_errors=True)
    write(target / "constructed", example)
    (target / "constructed/sacct.txt").write_text(sacct(example))
    (target / "README.md").write_text(
        "A constructed week of Slurm jobs, for `12_many_jobs`. No such cluster exists: `tests/constructed_jobs.py`\n"
        "wrote these files.\n"
    )
