"""When a job has printed nothing for a while: save every rank's stack, and act if the user asked for that."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from msgspec import Struct

from faultbook.errors import FaultbookError
from faultbook.files import write_atomically
from faultbook.inputs.watch_record import STACKS
from faultbook.live import environment, family
from faultbook.live.journal import Journal
from faultbook.live.streams import Streams
from faultbook.records.live import StackGroup, Stacks, Stall

_KEPT = 5  # the first, and the latest
_LONGEST_WAIT_S = 60  # between two looks
_EVIDENCE_S = 30  # the longest that saving the evidence may put off the kill
_GRACE_S = 15  # from SIGTERM to SIGKILL
_COMMAND_S = 8  # the longest that the watcher waits for `--on-stall` before it ends the job, or exits


class StallOptions(Struct, kw_only=True):
    """0 and "" stand for never."""

    stall_s: float
    command: str = ""
    kill_after_s: float = 0


def _has_moved(group: StackGroup, now: Stacks, wakes: dict[int, int], elapsed_s: float) -> bool:
    """A healthy job whose output is buffered can be seen at the same line twice, but it wakes in between."""
    if not any((group.pids, group.frames) == (other.pids, other.frames) for other in now.groups):
        return True
    allowed = 1 if group.call else 2 + elapsed_s  # a DataLoader polls its workers
    woke = [pid for pid in group.pids if family.wakes(pid) - wakes.get(pid, 0) > allowed]
    return bool(woke) and not (group.call and family.uses_gpu(woke[0]))  # torch polls while it waits for NCCL


def _has_recovered(before: Stacks, now: Stacks) -> bool:
    """Whether the ranks that held the others up are alive and somewhere else."""
    places = {pid: group.frames for group in now.groups for pid in group.pids}
    holding = [group for group in before.groups if not group.call]
    return bool(holding) and all(places.get(pid, g.frames) != g.frames for g in holding for pid in g.pids)


class StallWatch:
    """`run` and `kill_when_due` each need a thread, so that a disk that hangs cannot keep the job from being ended."""

    def __init__(
        self,
        options: StallOptions,
        journal: Journal,
        streams: Streams,
        start: float,
        ended: threading.Event,
        say: Callable[[str], None],
    ) -> None:
        self._options, self._journal, self._state, self._streams = options, journal, journal.state, streams
        self._start, self._ended, self._say = start, ended, say
        self._stall_s = min(filter(None, (options.stall_s, options.kill_after_s)), default=0)
        self._commands: list[subprocess.Popen[bytes]] = []
        self._wakes: dict[int, int] = {}
        self._looked_at_s = 0.0
        self._evidence_wanted, self._evidence_saved = threading.Event(), threading.Event()

    def _now_s(self) -> float:
        return round(time.monotonic() - self._start, 3)

    def _last_output_s(self) -> float | None:
        at = self._streams.last_output()
        return None if at is None else max(round(at - self._start, 3), 0)

    def _await_silence(self, seconds: float) -> float | None:
        """When it began. None if the job ended first."""
        while (since_s := self._last_output_s()) is not None and not self._ended.is_set():
            if (left_s := since_s + seconds - self._now_s()) <= 0:
                return since_s
            self._ended.wait(min(left_s, 3600))
        return None

    def _stacks(self, workers: bool) -> Stacks:
        from faultbook.live.stack_dump import take_stacks

        pid = self._state.pid or 0
        with contextlib.suppress(FaultbookError, RuntimeError):  # no Python is running, or no thread is to be had
            if not self._state.elsewhere:
                return take_stacks(pid, workers)
        return Stacks(pid=pid, host=self._state.host)

    def _keep(self, stall: Stall, stacks: Stacks) -> None:
        from faultbook.diagnosis.waiting import in_loader
        from faultbook.views import stack_groups, text

        page = text.render(stack_groups.blocks(stacks, whole=True))
        # There may be hundreds of workers, and the journal repeats its state.
        loading = {rank for group in stacks.groups if in_loader(group.frames) for rank in group.ranks}
        stacks.workers = list({w.rank: w for w in stacks.workers if w.fetching and w.rank in loading}.values())
        stall.stacks, stall.at_s = stacks, self._now_s()
        with contextlib.suppress(FaultbookError):
            write_atomically(self._journal.folder / stall.file, page + "\n")

    def _look(self, stall: Stall) -> None:
        """One look cannot tell a hang from a healthy job whose output is buffered, and which may hang later."""
        stacks, before = self._stacks(workers=not stall.looks), stall.stacks.groups
        fewer = sum(len(group.pids) for group in stacks.groups) < sum(len(group.pids) for group in before)
        if stall.looks and (self._last_output_s() != stall.since_s or (fewer and self._is_ending(stall))):
            return
        telling = [group for group in before if group.call] or before
        elapsed_s = self._now_s() - self._looked_at_s
        stall.stuck = bool(telling) and not any(_has_moved(g, stacks, self._wakes, elapsed_s) for g in telling)
        self._wakes = {pid: family.wakes(pid) for group in stacks.groups for pid in group.pids}
        self._looked_at_s = self._now_s()
        if not stall.looks or stacks.groups != before:
            self._keep(stall, stacks)
        stall.looks = min(stall.looks + 1, 3)  # each change costs a line of the journal

    def _is_ending(self, stall: Stall) -> bool:
        """Otherwise a rank that is gone has left early, which may be what the others wait for."""
        return stall.stuck or self._ended.is_set() or any(s.at_s > stall.since_s for s in self._state.signals)

    def _begin(self, number: int, since_s: float) -> Stall:
        from faultbook.views.watched import stall_notice

        stall = Stall(since_s=since_s, at_s=self._now_s(), file=STACKS.format(number), stacks=Stacks(pid=0))
        self._look(stall)
        stalls = self._state.stalls
        stalls.append(stall)
        if len(stalls) > _KEPT:
            with contextlib.suppress(OSError):
                (self._journal.folder / stalls.pop(1).file).unlink()
        then = "the job is being ended" if self._stall_s == self._options.kill_after_s else "the job runs on"
        self._say(stall_notice(self._state, stall, then))
        return stall

    def _run_command(self, stall: Stall) -> None:
        """In a session of its own, so that it can neither read the job's input nor take a signal meant for the job."""
        self._journal.save()
        self._commands = [command for command in self._commands if command.poll() is None]
        told = {
            "FAULTBOOK_RECORD": str(self._journal.folder),
            "FAULTBOOK_STACKS": str(self._journal.folder / stall.file),
            "FAULTBOOK_PID": str(self._state.pid),
        }
        try:
            command = subprocess.Popen(
                self._options.command,
                shell=True,
                env=environment.inherited() | told,
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
            )
            self._commands.append(command)
        except OSError as error:
            self._say(f"cannot run the command of --on-stall: {error.strerror}")

    def _follow(self, stall: Stall) -> None:
        """Look ever more rarely, until output comes. The command waits for the second look, which gives the verdict."""
        wait_s, announced = 1, not self._options.command
        due_s = self._now_s() + wait_s
        while not self._ended.is_set() and self._last_output_s() == stall.since_s:
            last = self._evidence_wanted.is_set() and not self._evidence_saved.is_set()
            if self._state.killed_at_s is None and self._now_s() >= (self._looked_at_s + 1 if last else due_s):
                self._look(stall)
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
                due_s = self._now_s() + wait_s
                if not announced:
                    announced = True
                    self._run_command(stall)
                if last:
                    self.await_commands()  # which may want to look at the job
                    self._journal.save()
                    self._evidence_saved.set()
            self._ended.wait(min(self._stall_s, 0.25))
        if not announced:
            self._run_command(stall)

    def _note_resumption(self, stall: Stall) -> None:
        at = self._streams.first_output_after(self._start + stall.since_s + 0.01)
        if at is not None:
            stall.until_s = round(at - self._start, 3)

    def run(self) -> None:
        """Until the job ends. Each silence is announced once."""
        for number in itertools.count(1):
            if not self._stall_s or (since_s := self._await_silence(self._stall_s)) is None:
                return
            stall = self._begin(number, since_s)
            self._follow(stall)
            self._note_resumption(stall)
            if stall.stuck and not self._ended.wait(min(self._stall_s, 0.5)):
                stall.recovered = _has_recovered(stall.stacks, self._stacks(workers=False))

    def close(self) -> None:
        """Once the job has ended."""
        if self._state.stalls and self._state.stalls[-1].until_s is None:
            self._note_resumption(self._state.stalls[-1])

    def await_commands(self) -> None:
        """Under a scheduler, one that is still sending its alert would be killed when the watcher exits."""
        end = time.monotonic() + _COMMAND_S
        for command in self._commands:
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.wait(max(end - time.monotonic(), 0))

    def kill_when_due(self, members: Callable[[], dict[int, family.Member]]) -> None:
        """`members` gives the job's processes as last sampled, with those whose parent has died."""
        while self._options.kill_after_s and (since_s := self._await_silence(self._options.kill_after_s)) is not None:
            self._evidence_wanted.set()
            end_s = self._now_s() + _EVIDENCE_S
            while not self._evidence_saved.wait(0.1) and self._now_s() < end_s and self._last_output_s() == since_s:
                pass
            if self._last_output_s() == since_s and not self._ended.is_set():
                self._state.killed_at_s = self._now_s()
                _end_job(self._state.pid or 0, members())
                return
            self._evidence_wanted.clear()
            self._evidence_saved.clear()


def _end_job(pid: int, seen: dict[int, family.Member]) -> None:
    """SIGTERM for the launcher, which tells its ranks, and for what it leaves behind. Then SIGKILL for all."""
    job = family.Family(pid)
    job.adopt(seen)
    job.refresh(everything=True)
    told: set[int] = set()
    end = time.monotonic() + _GRACE_S
    while job.members and time.monotonic() < end + 5:  # a process that is stuck in the kernel outlasts SIGKILL
        late = time.monotonic() > end
        for member in job.members.values():
            if late or (member.pid not in told and member.status.parent not in job.members):
                told.add(member.pid)
                with contextlib.suppress(OSError):
                    os.kill(member.pid, signal.SIGKILL if late else signal.SIGTERM)
                    os.kill(member.pid, signal.SIGCONT)
        time.sleep(0.1)
        job.refresh(everything=True)
