"""What `faultbook watch --trace` runs inside each Python process of a job. Python imports it from PYTHONPATH.

One thread gives the main thread's stack when asked. In a rank it also saves the Flight Recorder's buffer, and counts
where the main thread is. The job never waits for it, but for a moment at exit, and sees none of its errors.
It imports nothing that a job could have its own version of, and nothing at all once the job runs.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_TICK_S = 0.125
_IDLE_TICK_S = 0.5  # in a process that is no rank
_SNAPSHOT_SHARE = 0.002  # of a rank's time, since a snapshot holds the GIL
_EXIT_WAIT_S = 2
_MOST_FRAMES, _MOST_PLACES, _MOST_SAMPLES = 100, 12, 2000


def _json(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{_json(item)}' for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, str):
        plain = value.replace("\\", "\\\\").replace('"', '\\"')
        return '"' + (plain if plain.isprintable() else "".join(c if c.isprintable() else "?" for c in plain)) + '"'
    return "null" if value is None else str(value)


def _process_group() -> Any:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return getattr(getattr(c10d, "_world", None), "default_pg", None)


def _dumper() -> Any:
    """Each backend has a recorder of its own. Of a job that uses several, NCCL's is taken."""
    c10d = sys.modules["torch"]._C._distributed_c10d
    for dump in (
        lambda *options: c10d._dump_nccl_trace(*options),
        lambda *options: c10d._dump_fr_trace(*options, backend="nccl2"),
        lambda *options: c10d._dump_fr_trace(*options, backend="nccl-lazy"),
        lambda *options: c10d._dump_fr_trace(*options),
    ):
        try:
            if b"last_enqueued" in dump(False, False, False):
                return dump
        except (AttributeError, TypeError):  # a torch without that recorder, or one that can only dump everything
            pass
    return None


class _Tracer:
    def __init__(self, folder: str) -> None:
        self.folder, self.pid, self.main_thread = folder, os.getpid(), _thread.get_ident()
        self.may_be_rank = _process_group() is None  # a DataLoader's worker inherits its rank's group
        self.rank: int | None = None
        self.world_size: int | None = None
        self.dump: Any = None
        self.places: dict[tuple[tuple[str, str, int], ...], int] = {}
        self.counters, self.changed_at, self.longest_pause_s = b"", 0.0, 0.5
        self.stopped = False  # the latest snapshot is of a rank that had stopped calling collectives
        self.due = 0.0
        self.exiting, self.done = _thread.allocate_lock(), _thread.allocate_lock()
        self.exiting.acquire()
        self.done.acquire()

    def write(self, name: str, content: bytes) -> None:
        draft = f"{self.folder}/.watch-trace/draft-{os.uname().nodename}-{self.pid}"
        with open(draft, "wb") as file:
            file.write(content)
        os.replace(draft, f"{self.folder}/{name}")

    def stack(self) -> tuple[tuple[str, str, int], ...]:
        frame: FrameType | None = sys._current_frames().get(self.main_thread)
        frames: list[tuple[str, str, int]] = []
        while frame and len(frames) < _MOST_FRAMES:
            code = frame.f_code
            frames.append((getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno or 0))
            frame = frame.f_back
        return tuple(frames)

    def report(self, name: str, places: list[tuple[tuple[tuple[str, str, int], ...], int]]) -> None:
        listed = [
            {"frames": [dict(zip(("name", "file", "line"), frame)) for frame in frames], "samples": count}
            for frames, count in places
        ]
        who = {"pid": self.pid, "host": os.uname().nodename, "rank": self.rank, "world_size": self.world_size}
        self.write(name, _json({**who, "places": listed, "samples": sum(self.places.values())}).encode())

    def answer(self) -> None:
        question = f"{self.folder}/.watch-trace/ask-{self.pid}"
        if os.access(question, os.F_OK):
            os.unlink(question)
            self.report(f".watch-trace/stack-{self.pid}", [(self.stack(), 1)])

    def snapshot(self, stopped: bool) -> None:
        """A stopped rank's snapshot has each call's stack, which doubles the cost."""
        start, period_s = time.thread_time(), 1
        self.due = time.time() + 60  # should this one fail
        self.stopped = stopped
        state, other = ("stopped", "running") if stopped else ("running", "stopped")
        outdated = f"{self.folder}/watch-trace_{other}_rank_{self.rank}"
        if self.dump:
            self.write(f"watch-trace_{state}_rank_{self.rank}", self.dump(True, stopped, False))
            if os.access(outdated, os.F_OK):
                os.unlink(outdated)
        commonest = sorted(self.places.items(), key=lambda place: -place[1])
        self.report(f"watch-rank-{self.rank}.json", commonest[:_MOST_PLACES])
        if sum(self.places.values()) > _MOST_SAMPLES:  # so that the last minutes count most
            self.places = {frames: count // 2 for frames, count in commonest if count > 1}
        # Every rank waits for one that pauses, so all of them pause at the same moments of the clock.
        while period_s * _SNAPSHOT_SHARE < time.thread_time() - start:
            period_s *= 2
        self.due = (time.time() // period_s + 1) * period_s

    def follow_rank(self) -> None:
        group = _process_group()
        if group is None:
            return
        if self.rank is None:
            self.rank, self.world_size = group.rank(), group.size()
        del group  # or the job's `destroy_process_group` would leave this thread to destroy it
        self.dump = self.dump or _dumper()
        frames, now = self.stack(), time.monotonic()
        self.places[frames] = self.places.get(frames, 0) + 1
        counters = self.dump(False, False, False) if self.dump else b""
        if counters != self.counters:
            if self.counters:
                self.longest_pause_s = max(self.longest_pause_s, now - self.changed_at)
            self.counters, self.changed_at = counters, now
            if self.stopped or time.time() >= self.due:
                self.snapshot(stopped=False)
        elif not self.dump:
            if time.time() >= self.due:
                self.snapshot(stopped=False)
        elif not self.stopped and now - self.changed_at > min(2 * self.longest_pause_s, 60):
            self.snapshot(stopped=True)

    def wait_s(self) -> float:
        """Until the next tick. Ticks are the same for all ranks, and uneven, so that none keeps time with the steps."""
        if self.rank is None:
            return _IDLE_TICK_S
        now = time.time() / _TICK_S
        tick = int(now) + 1
        return (tick + tick * 0.618 % 1 - now) * _TICK_S

    def run(self) -> None:
        try:
            while not self.exiting.acquire(timeout=self.wait_s()):
                try:
                    self.answer()
                    if self.may_be_rank:
                        self.follow_rank()
                except Exception:  # a full disk, or a torch that differs
                    pass
            if self.rank is not None:
                self.dump = self.dump or _dumper()
                self.snapshot(stopped=True)
        except BaseException:
            pass
        self.done.release()

    def finish(self) -> None:
        """End the thread before Python does: one that is cut off inside torch aborts the process."""
        if os.getpid() == self.pid:
            self.exiting.release()
            self.done.acquire(timeout=_EXIT_WAIT_S)


def _start(folder: str) -> None:
    """The thread takes no signal, has a small stack whatever `ulimit -s` says, and is not listed by `threading`."""
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    stack_bytes = _thread.stack_size(4 << 20)
    try:
        tracer = _Tracer(folder)
        _thread.start_new_thread(tracer.run, ())
        atexit.register(tracer.finish)
    except Exception:  # no thread is to be had
        pass
    finally:
        _thread.stack_size(stack_bytes)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _import_the_sites_own() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    _folder = os.environ.get("FAULTBOOK_TRACE", "")
    if _folder:
        _start(_folder)
        os.register_at_fork(after_in_child=lambda: _start(_folder))
    _import_the_sites_own()
