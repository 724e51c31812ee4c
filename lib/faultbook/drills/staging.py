"""Hand a drill's jobs to `stage/`, under an interpreter that has torch, and hear how each ended."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from msgspec import Struct

from faultbook import children
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.options import Option

_RUN_DEADLINE_S = 60  # a run takes a few seconds on a quiet machine
_IMPORT_DEADLINE_S = 120
_MARK = "@stage "
_SETTING = re.compile(r"^#:[ \t]*(\w+)[ \t]*=[ \t]*(.*?\S)[ \t]*$", re.MULTILINE)
_SIZES = ("shm_size", "checkpoints_size", "ulimit_data", "memory_limit")
_COUNTS = ("ranks", "open_files", "gpus")


class Staged(Struct):
    real: bool = False
    obstacle: str = "the trial of the real thing did not finish"  # why not, if it was not
    records: bool = False  # whether this torch has a Flight Recorder for Gloo
    problem: str = ""  # why torch did not load
    versions: dict[str, str] = {}
    ends: dict[str, tuple[int | None, float]] = {}  # each job's exit status (None at the deadline) and seconds


def settings_of(job: str) -> dict[str, Any]:
    """A job's `#: name = value` lines. Names in capitals are environment variables."""
    return {name: _setting(name, value) for name, value in _SETTING.findall(job)}


def _setting(name: str, value: str) -> object:
    if name in _SIZES or name in _COUNTS:
        return Option(name, "size" if name in _SIZES else "count", None, "", low=1).parse(value)
    return value


def with_settings_of(original: str, edited: str) -> str:
    """An edited job keeps each setting that it does not state, so that it cannot lose its confinement."""
    stated, known = settings_of(edited), settings_of(original)
    for name in stated:
        if name not in known and name != "ranks" and not name.isupper():
            choices = ", ".join(dict.fromkeys([*known, "ranks"]))
            raise FaultbookError(f"this drill has no setting {name!r}: use {choices}, or a variable in capitals")
    kept = [f"#: {name} = {value}\n" for name, value in _SETTING.findall(original) if name not in stated]
    return "".join(kept) + edited.strip("\n") + "\n"


def interpreter(python: PathLike | None) -> str:
    """Drills run on this machine, where an interpreter that FAULTBOOK_LAUNCHER leads to may not exist."""
    chosen = children.Place.chosen(python)
    name = children.Place("" if python is None and chosen.launcher else chosen.python).command()[0]
    found = shutil.which(name)
    if not found:
        raise FaultbookError(f"cannot run {name}: there is no such program")
    return os.path.abspath(found)


def _refuse_if_impossible(jobs: dict[str, str]) -> None:
    if sys.platform != "linux":
        raise FaultbookError("drills need Linux: run one there with --json, and open the result with faultbook.load")
    import resource

    wanted = max(settings_of(job).get("open_files", 0) for job in jobs.values())
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= allowed < wanted:
        raise FaultbookError(f"this drill sets `ulimit -n {wanted}`, and the hard limit here is {allowed}")


def _idle_gpu() -> str:
    from faultbook.workers.devices import idle_gpus

    return next((str(gpu["uuid"]) for gpu in idle_gpus()["idle"]), "")


def _lay_out(jobs: dict[str, str], scratch: Path, kept: Path) -> None:
    """Every name that can reach a log is neutral, so that triage gets no hint."""
    (scratch / "launcher").mkdir()
    for source in (Path(__file__).parent / "stage").glob("*.py"):
        shutil.copyfile(source, scratch / "launcher" / source.name)
    runs = []
    for number, (name, job) in enumerate(jobs.items(), 1):
        work = scratch / f"run-{number}"
        work.mkdir()
        (work / "train.py").write_text(job, "utf-8")
        (kept / name).mkdir(parents=True)
        runs.append({"name": name, "work": str(work), "kept": str(kept / name), "settings": settings_of(job)})
    # DDP and the recorder's stack frames import torch's compiler, which is seconds of work: once, not in every rank.
    compiler = any("recorder" in settings_of(job) or "DistributedDataParallel" in job for job in jobs.values())
    (scratch / "runs.json").write_text(json.dumps({"runs": runs, "compiler": compiler, "deadline_s": _RUN_DEADLINE_S}))


def run_jobs(jobs: dict[str, str], scratch: Path, kept: Path, python: str, progress: children.Progress) -> Staged:
    """Run each job in turn, leaving its log and dumps in `kept/<its name>`."""
    _refuse_if_impossible(jobs)
    _lay_out(jobs, scratch, kept)
    staged = Staged()

    def receive(line: str) -> None:
        match json.loads(line.removeprefix(_MARK)) if line.startswith(_MARK) else {}:
            case {"started": name}:
                progress(f"running {name}.py")
            case {"ended": name, "status": status, "seconds": seconds}:
                staged.ends[name] = status, seconds
            case message:
                for key, value in message.items():
                    setattr(staged, key, value)

    gpu = _idle_gpu() if any("gpus" in settings_of(job) for job in jobs.values()) else ""
    progress("importing torch")
    done = children.run(
        [python, "-m", "launcher"],
        deadline_s=_IMPORT_DEADLINE_S + _RUN_DEADLINE_S * len(jobs),
        env={"CUDA_VISIBLE_DEVICES": gpu, "PYTHONSAFEPATH": ""},
        cwd=scratch,
        on_line=receive,
    )
    if staged.problem:
        raise FaultbookError(
            f"{python} cannot run a drill ({staged.problem}): set FAULTBOOK_PYTHON to the job's Python"
        )
    if len(staged.ends) < len(jobs):
        how = "did not finish the drill in time" if done.timed_out else f"ended with status {done.returncode}"
        raise FaultbookError(f"{python} {how}{done.last_words(_MARK)}")
    return staged
