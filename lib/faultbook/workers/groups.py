"""Run ranks in forks that can be abandoned, since a collective may never return, and time their calls.

A fork of a process that has imported torch, and not touched CUDA, starts at once.
"""

from __future__ import annotations

import ctypes
import datetime
import math
import signal
import statistics
import time
import warnings
from typing import Any, Callable, NamedTuple, Sequence

import torch
import torch.distributed as dist

from .devices import use_idle_gpus
from .forks import STOP_SIGNALS, Fork, Say

_PR_SET_PDEATHSIG = 1
_MOST_REPEATS = 200
_BATCHES = 5
_PERIOD = 15  # small whole numbers, so that float32 sums them exactly in any order


def _serve(say: Say, task: Callable[[Say], None]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    task(say)
    say(done=True)


def run_forked(
    tasks: Sequence[Callable[[Say], None]], deadline_s: float, hopeless: Callable[[], bool] = lambda: False
) -> list[dict[str, Any]]:
    """What each task said, with `done`, or with `error` in words, or with neither if it was ended early.

    The first failure ends them all, since the others would only wait for it. So does `hopeless()`.
    """
    forks: list[Fork] = []
    end = time.monotonic() + deadline_s
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads: a task uses nothing of theirs
            forks.extend(Fork(_serve, task) for task in tasks)
        while [fork for fork in forks if fork.running(0.05 / len(forks))] and not hopeless():
            if any(fork.returncode or "error" in fork.said for fork in forks):
                break
            if time.monotonic() > end:
                for fork in forks:
                    if fork.running():
                        fork.said["error"] = f"no answer within {deadline_s:g} s"
        for fork in forks:
            if fork.returncode and "done" not in fork.said:
                fork.said["error"] = f"process {forks.index(fork)} terminated with {_ending(fork.returncode)}"
            if "error" in fork.said:
                fork.said["error"] = _brief(fork.said["error"])
    finally:
        end = time.monotonic() + 1  # no longer: a call on a dead mount can outlive SIGKILL
        for fork in forks:
            fork.kill()
        while [fork for fork in forks if fork.running(0.01)] and time.monotonic() < end:
            pass
    return [fork.said for fork in forks]


def _brief(error: str) -> str:
    """Its first line, since CUDA and NCCL add general advice, and NCCL's own reason, which follows that advice."""
    message, _, reason = error.partition("Last error:")
    return " ".join([*message.partition("\n")[0].split(), *reason.split()])[:600]


def _ending(returncode: int) -> str:
    """In the words of mp.spawn, which triage knows."""
    return f"signal {signal.Signals(-returncode).name}" if returncode < 0 else f"exit code {returncode}"


def usable_gpus() -> tuple[list[int], str]:
    """The ordinals of the idle GPUs, and why any are left out."""
    found = use_idle_gpus()
    if found["idle"] and not (torch.version.cuda and dist.is_nccl_available()):
        return [], f"torch {torch.__version__} was built without NCCL"
    return [gpu["ordinal"] for gpu in found["idle"]], found["why"]


def join(store: Any, rank: int, size: int, gpu: int | None, timeout_s: float) -> torch.device:
    """Start the default group: NCCL on `cuda:gpu`, or Gloo for None."""
    torch.set_num_threads(1)
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    if gpu is not None:
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group("gloo" if gpu is None else "nccl", store=store, rank=rank, world_size=size, timeout=timeout)
    return device


def largest(values: list[float], device: torch.device) -> list[float]:
    """Each value's maximum over the ranks. It is a barrier too, and the device has caught up when it returns."""
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def timed(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The seconds that one call takes on the slowest rank."""
    largest([0], device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return largest([(time.perf_counter() - start) / repeats], device)[0]


class Timing(NamedTuple):
    """The seconds of one call, over several batches of calls."""

    median: float
    least: float
    most: float
    batches: int


def time_batches(call: Callable[[], object], batch_s: float, device: torch.device) -> Timing:
    """Each batch lasts at least `batch_s`. It grows by steps, since a shaped link is quick for a short burst."""
    repeats = 1
    while (seconds := timed(call, repeats, device)) * repeats < batch_s and repeats < _MOST_REPEATS:
        repeats = min(math.ceil(1.3 * batch_s / seconds), 10 * repeats, _MOST_REPEATS)
    times = [seconds, *(timed(call, repeats, device) for _ in range(_BATCHES - 1))]
    return Timing(statistics.median(times), min(times), max(times), len(times))


def pattern(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(_PERIOD, dtype=torch.float32, device=device).repeat(count // _PERIOD + 1)[:count]
