"""Recognise Flight Recorder dumps, and read many of them at once without torch.

Dumps are decoded in children: a hostile pickle can exhaust or crash the interpreter that loads it, and several
cores are faster. They are plain subprocesses, since multiprocessing needs a main guard or forks a threaded kernel,
and they exchange messages over pipes, which `children.run` does not offer.
"""

import contextlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from faultbook.inputs.recorder_decoding import DecodedDump, DumpFile, receive, send
from faultbook.records.diagnosis import Unread
from faultbook.records.dumps import MOST_RANKS, Dump

_RANK = re.compile(r"(\d{1,30})(?:\.(?:json|pkl|pickle|dump|trace|bin))?(?:\.(?:gz|zst|bz2|xz))?$")
_PICKLE = re.compile(rb"\x80[\x02-\x05]|[}\]]q\x00|\([dl]p0\n|c[\w.]+\n\w+\n(?:p0\n|q\x00|\()")
_KEYS = re.compile(rb"pg_config|pg_status|(?:comm_lib|nccl)_version|nccl_comm_state|profiling_name|seq_id|entries")
_JSON = re.compile(
    rb'[\s[]*\{.*"(?:pg_config|pg_status|comm_lib_version|nccl_comm_state|profiling_name|collective_seq_id)"'
    rb'|\s*\{\s*(?:"\w*version":\s*"[\d.]*",\s*)*"entries":\s*\[\s*(?:\]|\{\s*"(?:frames|record_id|pg_id|\w*seq_id)")',
    re.DOTALL,
)
_DEFAULT_NAME = re.compile(r"trace_(?:rank_?)?\d+(?:\.json)?$")
_BOOT = "import sys;sys.path[:]=sys.argv[1:];from faultbook.inputs.recorder_decoding import serve;serve()"
_FILES_PER_CHILD = 256  # beyond the first two: each child costs some 40 MiB
_FEW_FILES = 16  # these are read sooner than a second child starts


def is_dump(name: str, head: bytes) -> bool:
    """Judge by a file's name and first bytes. A damaged dump counts, so that it is listed as unread."""
    if _PICKLE.match(head):
        return bool(_RANK.search(name) or _KEYS.search(head))
    return bool(_JSON.match(head) or (len(head) < 2 and _DEFAULT_NAME.search(name)))


class _Readers:
    """One child for each thread that asks, replaced if a dump kills it."""

    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._shared: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def _child(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise BrokenPipeError
            if threading.get_ident() not in self._children:
                self._children[threading.get_ident()] = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, *filter(None, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            return self._children[threading.get_ident()]

    def _end(self, thread: int) -> None:
        if child := self._children.pop(thread, None):
            child.kill()
            with contextlib.suppress(OSError), child:
                pass

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for thread in list(self._children):
            self._end(thread)

    def read(self, request: DumpFile) -> Dump | str:
        try:
            child = self._child()
        except OSError as error:
            return f"cannot start a process to read it: {error.strerror}"
        assert child.stdin and child.stdout
        try:
            send(child.stdin, request)
            reply = msgspec.msgpack.decode(receive(child.stdout), type=DecodedDump)
        except (OSError, ValueError, msgspec.MsgspecError):
            self._end(threading.get_ident())
            return "the dump is damaged: reading it crashed, or took more time than its size can explain"
        return reply.whole(self._shared) or reply.problem


def _decode_all(requests: list[DumpFile]) -> list[Dump | str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    readers = _Readers()
    wanted = 1 if len(requests) <= _FEW_FILES else 2 + len(requests) // _FILES_PER_CHILD
    with ThreadPoolExecutor(min(cores, wanted, 16)) as pool:
        try:
            return list(pool.map(readers.read, requests))
        finally:
            readers.close()


def _worth(dump: Dump) -> tuple[float, bool]:
    """Of two dumps of one rank, the newer counts, and then the one with stacks. Calls after a timeout are no news."""
    gave_up = dump.timed_out_at()
    issues = [issue for lane in dump.lanes.values() for issue in lane.issues.values() if (issue.time or 0) < gave_up]
    return max((issue.time or 0 for issue in issues), default=0), any(issue.frames for issue in issues)


def _ranks(names: Sequence[str], world: int) -> list[int | None]:
    """torch appends the rank to a prefix, which may itself end in digits, such as a job's number."""
    digits = [match[1] if (match := _RANK.search(name)) else "" for name in names]
    common = len(os.path.commonprefix([word[:-1] for word in digits if word]))  # noqa: RUF071
    fitting = (cut for cut in range(common + 1) if all(int(word[cut:]) < world for word in digits if word))
    cut = next(fitting, 0)
    return [int(word[cut:]) if word and int(word[cut:]) < MOST_RANKS else None for word in digits]


def read_dumps(files: Sequence[tuple[str, Path | bytes]]) -> tuple[list[Dump], list[Unread]]:
    """Read files given by name and by path or content: one dump for each rank, and why the others were not used."""
    results = _decode_all(
        [DumpFile(content=file) if isinstance(file, bytes) else DumpFile(path=os.fsencode(file)) for _, file in files]
    )
    names = [name for name, _ in files]
    world = max((result.world_size for result in results if isinstance(result, Dump)), default=0)
    dumps, unread = [], []
    for name, rank, result in zip(names, _ranks(names, world), results, strict=True):
        if isinstance(result, str):
            unread.append(Unread(name, result if rank is None else f"rank {rank}: {result}"))
        elif rank is None:
            unread.append(Unread(name, "a dump's name must end in its rank, as in trace_rank_5"))
        else:
            result.source, result.rank = name, rank
            dumps.append(result)
    best = {dump.rank: dump for dump in sorted(dumps, key=_worth)}
    for dump in dumps:
        if _worth(dump)[0] < _worth(best[dump.rank])[0]:
            unread.append(Unread(dump.source, f"rank {dump.rank} has a newer dump, {best[dump.rank].source}"))
    return [best[rank] for rank in sorted(best)], unread
