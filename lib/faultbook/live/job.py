"""Run the user's command as it would have run, and record it."""

import contextlib
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from faultbook.errors import FaultbookError
from faultbook.live import environment
from faultbook.live.journal import Journal, claim
from faultbook.live.sampler import Sampler, host_memory_bytes
from faultbook.live.stalls import StallOptions, StallWatch
from faultbook.live.streams import Streams
from faultbook.records.live import KILLED_STATUS, Signal, Watched

_PERIOD_S = 0.75
_GLANCES = 10  # at /dev/shm, in each period
_LAST_WORDS_S = 120
_THREAD_STACK_BYTES = 8 << 20  # the default is `ulimit -s`, which may be a large part of `ulimit -v`
_SENT_BY_KERNEL = 128
_STOPS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_NOT_PASSED_ON = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGTTIN, signal.SIGTTOU}
_ELSEWHERE = {"docker", "kubectl", "nerdctl", "podman", "sbatch", "srun", "ssh"}


def _start(
    command: Sequence[str], given: Mapping[str, str], streams: Streams, mask: set[int]
) -> subprocess.Popen[bytes]:
    """It keeps our stdin, our other descriptors and our process group, so the terminal treats it as without us."""

    def prepare() -> None:
        streams.take_terminal()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        return subprocess.Popen(
            command,
            stdin=streams.stdin,
            stdout=streams.stdout,
            stderr=streams.stderr,
            env=given,
            close_fds=False,
            preexec_fn=prepare,
        )
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script without #!, which a shell would run
            return _start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], given, streams, mask)
        raise FaultbookError(f"cannot run {command[0]}: {error.strerror}") from error


def _run_unwatched(command: Sequence[str], mask: set[int]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execvpe(command[0], list(command), environment.inherited())
    except OSError as error:
        raise FaultbookError(f"cannot run {command[0]}: {error.strerror}") from error


def _paths(command: Sequence[str], folder: Path) -> list[str]:
    """Places that the job may write to: its folder, the temporary one, the caches' and any that it names."""
    named = [word.rpartition("=")[2] for word in command[1:] if "/" in word]
    return [".", os.environ.get("TMPDIR", "/tmp"), os.path.expanduser("~"), str(folder), *named]


def _keep_sampling(sampler: Sampler, journal: Journal, ended: threading.Event) -> None:
    journal.add(*sampler.sample())
    glances = 1  # sooner at first, for a job that dies at once
    while not ended.is_set():
        due = time.monotonic() + _PERIOD_S * glances / _GLANCES
        while (left_s := due - time.monotonic()) > 0 and not ended.is_set():
            time.sleep(min(left_s, _PERIOD_S / _GLANCES))
            sampler.glance()
        if not ended.is_set():
            journal.add(*sampler.sample())
        glances = min(glances + 1, _GLANCES)


def _reached_the_job(number: int, pid: int, streams: Streams) -> bool:
    """The terminal and `kill -- -PGID` signal the job themselves, and a second Ctrl-C would cut its clean-up short."""
    time.sleep(0.05)  # Slurm and systemd go through the processes one by one
    group, everyone = streams.also_got(number)
    if not group:
        return False
    signal.sigtimedwait([number], 0)  # `timeout` signals us and then the group
    return everyone or os.getpgid(pid) == os.getpgrp()


def _pass_signals_on(
    job: subprocess.Popen[bytes], streams: Streams, signals: set[int], note: Callable[[str], None]
) -> int:
    while job.poll() is None:
        received = signal.sigwaitinfo({*signals, signal.SIGCHLD})
        number = received.si_signo
        if received.si_pid == os.getpid() or (number == signal.SIGXCPU and received.si_code == _SENT_BY_KERNEL):
            continue  # we met `ulimit -f` or `ulimit -t` ourselves, and the job did not
        if number in _STOPS | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}:
            note(signal.Signals(number).name)
        if number == signal.SIGWINCH:
            streams.resize()
        with contextlib.suppress(OSError):
            if number == signal.SIGWINCH or (number in signals and not _reached_the_job(number, job.pid, streams)):
                os.kill(job.pid, number)
        if number == signal.SIGTSTP:  # stop too, so that the shell sees it
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    return job.returncode


def _in_background(work: Callable[[], object], essential: bool = False) -> threading.Thread:
    """Where no thread is to be had, essential work is done at once, and other work is left undone."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        if essential:
            work()
    return thread


def _finishes(thread: threading.Thread, deadline_s: float) -> bool:
    """Wait for it, unless the user loses patience."""
    end = time.monotonic() + deadline_s
    while thread.is_alive() and time.monotonic() < end and not signal.sigtimedwait(_STOPS, 0):
        thread.join(0.05)
    return not thread.is_alive()


def watch(
    command: Sequence[str],
    out: str | None,
    trace: bool,
    stalls: StallOptions,
    say: Callable[[str], None],
    on_end: Callable[[Watched], None],
) -> int:
    """Return the command's status. This takes over the process's signals, so it is for the command line alone.

    The main thread only waits for signals. All that touches a disk runs beside it, where it can be left behind.
    """
    if sys.platform != "linux":
        raise FaultbookError("watch needs Linux: run it on the job's node")
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a standard stream was closed, and no file of ours must take its number
    os.close(spare)
    signals = {int(number) for number in signal.valid_signals() - _NOT_PASSED_ON}
    folder = claim(out)
    mask = {int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, {*signals, signal.SIGCHLD})}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, the job's status would be thrown away
    state = Watched(
        command=environment.without_secrets(command),
        host=socket.gethostname(),
        folder=str(folder),
        elsewhere=Path(command[0]).name in _ELSEWHERE,
        host_memory_bytes=host_memory_bytes(),
    )
    threading.stack_size(_THREAD_STACK_BYTES)
    threading.excepthook = lambda failed: say(f"part of the record is lost, and the job runs on: {failed.exc_value!r}")
    journal, ended = Journal(state), threading.Event()
    try:
        streams = Streams(folder, command)
    except OSError as error:
        journal.discard()
        say(f"the job runs unwatched: {error.strerror or error}")
        _run_unwatched(command, mask)
    journal.save()
    journal.reserve()
    given = environment.inherited()
    given |= environment.recorder_settings(given, folder, environment.torch_version(command))
    given |= environment.trace_settings(given, folder) if trace else {}
    if stalls.kill_after_s:  # or a healthy job is killed for the silence of its buffer
        given.setdefault("PYTHONUNBUFFERED", "1")
    start = time.monotonic()

    def clock() -> float:
        return round(time.monotonic() - start, 3)

    def note(name: str) -> None:
        state.signals = [*state.signals[-19:], Signal(clock(), name)]

    sampler = Sampler(_paths(command, folder), clock)
    try:
        job = _start(command, given, streams, mask)
    except FaultbookError:
        journal.discard()
        raise
    finally:
        streams.hand_over()
    state.pid = job.pid
    sampler.follow(job.pid)
    sampling = _in_background(lambda: _keep_sampling(sampler, journal, ended))
    stall_watch = StallWatch(stalls, journal, streams, start, ended, say)
    _in_background(stall_watch.run)
    ending = _in_background(lambda: stall_watch.kill_when_due(sampler.members))
    if streams.stdin is not None:
        _in_background(streams.pass_keys_on)
    returncode = _pass_signals_on(job, streams, signals, note)
    duration_s = clock()
    ended.set()
    while late := signal.sigtimedwait(_STOPS, 0):  # sent to the whole group, and the job was quicker than we
        note(signal.Signals(late.si_signo).name)

    def drain() -> None:
        if state.killed_at_s is not None:
            ending.join()  # the ranks may outlive their launcher
        streams.drain()
        streams.restore_terminal()

    def finish() -> None:
        for thread in (sampling, drained):
            if thread.is_alive():
                thread.join()
        last = sampler.sample()
        stall_watch.close()
        journal.release()
        state.returncode, state.duration_s = returncode, duration_s
        journal.add(*last)
        streams.close()
        on_end(journal.so_far())
        stall_watch.await_commands()

    drained = _in_background(drain, essential=True)
    finishing = _in_background(finish, essential=True)
    killed = state.killed_at_s is not None
    # A slow reader would have held the job up just as long, but a job that we ended must not wait for one.
    if _finishes(drained, _LAST_WORDS_S if killed else float("inf")):
        _finishes(finishing, _LAST_WORDS_S if returncode or killed else 10)
    return KILLED_STATUS if killed else returncode if returncode >= 0 else 128 - returncode
