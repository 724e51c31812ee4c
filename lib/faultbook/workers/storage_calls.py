"""The calls that a job makes on a folder. Each step runs in a fork, and names each call before it makes it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import time
from typing import Iterator, TypedDict

from .cgroups import text_of
from .forks import Say

MIB = 1 << 20
# Random, so that a file system that compresses gains nothing. Made before the forks, so that they agree on it.
BLOCK = os.urandom(MIB)
SMALL = BLOCK[: 64 << 10]
TIMED_MIB = (1, 4, 16, 64, 256)
ENOUGH_S = 0.3  # beyond the smallest file's time, which on a network mount is mostly latency
LONGEST_S = 1.5
# Every file that a step makes is the probe's stem with one of these.
SUFFIXES = ("write", "close", "mmap", "draft", "final", "lock", "shared", "timed")
_CREATE = os.O_CREAT | os.O_TRUNC


class TimedWrite(TypedDict):
    bytes: int
    seconds: float


class CallResult(TypedDict, total=False):
    """What one step said."""

    call: str  # the last that it began
    error: str
    errno: int | None
    hung: bool
    close: CallResult  # of a close that failed
    folder: bool
    path: str
    mount_id: str
    total_bytes: int
    free_bytes: int
    free_inodes: int | None
    written: bool
    points: list[TimedWrite]


@contextlib.contextmanager
def _opened(say: Say, path: str, flags: int) -> Iterator[int]:
    """A failed close is reported apart, whichever step meets it: it is no fault of mmap, rename or lock."""
    say(call="open")
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    except BaseException:
        with contextlib.suppress(OSError):
            os.close(descriptor)
        raise
    say(call="close")
    try:
        os.close(descriptor)
    except OSError as error:
        say(close=CallResult(call="close", errno=error.errno, error=str(error.strerror)))


def _write_all(say: Say, descriptor: int, content: bytes) -> None:
    say(call="write")
    while content:
        content = content[os.write(descriptor, content) :]


def _save(say: Say, path: str, content: bytes) -> None:
    with _opened(say, path, os.O_WRONLY | _CREATE) as descriptor:
        _write_all(say, descriptor, content)


def expect(say: Say, path: str, content: bytes = SMALL) -> None:
    with _opened(say, path, os.O_RDONLY) as descriptor:
        say(call="read")
        if b"".join(iter(lambda: os.read(descriptor, MIB), b"")) != content:
            raise ValueError("the file does not hold what was written")


def locate(say: Say, path: str) -> None:
    say(call="stat")
    say(**CallResult(folder=stat.S_ISDIR(os.stat(path).st_mode), path=os.path.realpath(path)))
    # The kernel's own answer, which holds under bind mounts and mounts that hide others.
    for line in text_of(f"/proc/self/fdinfo/{os.open(path, os.O_PATH)}").splitlines():
        if line.startswith("mnt_id:"):
            say(**CallResult(mount_id=line.split()[1]))


def space(say: Say, path: str) -> None:
    say(call="statvfs")
    stats = os.statvfs(path)
    room = CallResult(
        total_bytes=stats.f_blocks * stats.f_frsize,
        free_bytes=stats.f_bavail * stats.f_frsize,
        free_inodes=stats.f_favail if stats.f_files else None,
    )
    say(**room)


def write(say: Say, stem: str) -> None:
    with _opened(say, stem + "write", os.O_WRONLY | _CREATE) as descriptor:
        _write_all(say, descriptor, SMALL)
        say(**CallResult(written=True, call="fsync"))
        os.fsync(descriptor)
    expect(say, stem + "write")


def close(say: Say, stem: str) -> None:
    """Without fsync, as most jobs do, so that a mount which uploads at close has the work still to do."""
    _save(say, stem + "close", SMALL)


def map_and_write(say: Say, stem: str) -> None:
    """What `numpy.memmap` does in mode "w+"."""
    with _opened(say, stem + "mmap", os.O_RDWR | _CREATE) as descriptor:
        say(call="pwrite")
        os.pwrite(descriptor, b"\0", len(SMALL) - 1)
        say(call="mmap")
        with mmap.mmap(descriptor, len(SMALL)) as mapped:
            say(call="a write through the mapping")
            mapped[:] = SMALL
            say(call="msync")
            mapped.flush()
    expect(say, stem + "mmap")


def rename(say: Say, stem: str) -> None:
    """Over an earlier file, as a checkpoint is replaced."""
    _save(say, stem + "final", b"earlier")
    _save(say, stem + "draft", SMALL)
    say(call="rename")
    os.replace(stem + "draft", stem + "final")
    expect(say, stem + "final")


def lock(say: Say, stem: str) -> None:
    exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
    with _opened(say, stem + "lock", os.O_RDWR | _CREATE) as holder:
        say(call="lockf")
        fcntl.lockf(holder, exclusive)
        fcntl.lockf(holder, fcntl.LOCK_UN)
        say(call="flock")
        fcntl.flock(holder, exclusive)
        with _opened(say, stem + "lock", os.O_RDWR) as rival:
            say(call="flock")
            try:
                fcntl.flock(rival, exclusive)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
            else:
                raise ValueError("a second holder got the same exclusive lock")


def write_among_others(say: Say, stem: str) -> None:
    with _opened(say, stem + "shared", os.O_WRONLY | _CREATE) as descriptor:
        _write_all(say, descriptor, SMALL)
        time.sleep(0.1)  # so that the writers have it open together


def throughput(say: Say, stem: str, most_bytes: int) -> None:
    """Ever larger files, until one takes long enough to trust. A slow mount is thus never given a large one."""
    points: list[TimedWrite] = []
    for blocks in TIMED_MIB:
        if blocks * MIB > most_bytes:
            break
        start = time.perf_counter()
        with _opened(say, stem + "timed", os.O_WRONLY | _CREATE) as descriptor:
            for _ in range(blocks):
                _write_all(say, descriptor, BLOCK)
            say(call="fsync")
            os.fsync(descriptor)
        seconds = time.perf_counter() - start
        points.append({"bytes": blocks * MIB, "seconds": seconds})
        say(**CallResult(points=points, call="unlink"))
        try:
            os.unlink(stem + "timed")
        except OSError:
            break  # leave nothing larger; the clean-up reports the refusal
        if seconds > min(points[0]["seconds"] + ENOUGH_S, LONGEST_S):
            break


def remove(say: Say, stem: str) -> None:
    say(call="unlink")
    for path in (stem + suffix for suffix in SUFFIXES):
        try:
            os.unlink(path)
        except OSError as error:
            if os.path.lexists(path):
                say(error=error.strerror, errno=error.errno)
