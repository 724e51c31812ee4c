"""Run a job under `faultbook watch`, and draw what is measured while it runs."""

import contextlib
import math
import os
import re
import shlex
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from faultbook import children
from faultbook.errors import FaultbookError
from faultbook.inputs.watch_record import is_record, read_record
from faultbook.nb import parameters
from faultbook.views import watched
from faultbook.views.blocks import Block, Code, Heading, Text
from faultbook.workbook import with_own_programs

_REDRAW_S, _TAIL_LINES = 2.0, 8
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")
_NEEDS_A_SHELL = re.compile(r"[|&;<>$`*\n]|[\s=]~")
# prctl(PR_SET_PDEATHSIG, SIGTERM): watch passes the signal on, so the job ends even if the kernel is killed outright.
_WATCH = "import ctypes; ctypes.CDLL(None).prctl(1, 15); from faultbook.cli import main; main()"


class Job(Struct):
    """A launch command, as someone would type it into a shell."""

    words: list[str]
    variables: dict[str, str]
    folder: str

    @classmethod
    def parse(cls, command: object, folder: object = None) -> "Job":
        if isinstance(command, str):
            line = command.replace("\\\n", " ").strip().removeprefix("$ ").removeprefix("!")
            words = children.split_command(line, "the command")
            mentioned = words
            if _NEEDS_A_SHELL.search(_QUOTED.sub("", line)):
                words = ["bash" if os.path.exists("/bin/bash") else "sh", "-c", line]
        elif isinstance(command, list | tuple):
            words = mentioned = list(map(str, command))
        else:
            raise FaultbookError(f"command must be a command line or a list of its words, not {command!r}")
        variables = {}
        while words and _ASSIGNMENT.match(words[0]):
            name, _, value = words[0].partition("=")
            variables[name] = value
            words = words[1:]
        if not words:
            raise FaultbookError("there is no command to run")
        where = parameters.path(folder, "FOLDER") or _folder_of(mentioned)
        if not os.path.isdir(where):
            raise FaultbookError(f"cannot run the job from {where}: there is no such folder")
        return cls(words, variables, os.path.abspath(where))


def _folder_of(words: Sequence[str]) -> str:
    """The notebook's folder, unless the command names a file that is only where Lab was started."""
    start = parameters.start_folder()
    there = any(not os.path.exists(word) and os.path.isfile(os.path.join(start, word)) for word in words)
    return start if there else "."


def run_watched(job: Job, record: Path, flags: Sequence[str], draw: Callable[[list[Block]], None]) -> bool:
    """Run it to its end, or until it is stopped, and return whether it was stopped. `record` is then ready for triage.

    `flags` go to `faultbook watch`. `draw` gets the live page every few seconds, and no blocks at the end.
    """
    tail: deque[str] = deque(maxlen=_TAIL_LINES)
    ended = threading.Event()
    head: list[Block] = [
        Heading("Running"),
        Text(f"`{shlex.join(job.words)}`, from the folder `{job.folder}`", muted=True),
    ]

    def page() -> list[Block]:
        output = Code("\n".join(line.rstrip("\r").rpartition("\r")[2][:300] for line in list(tail)))
        return [*head, *([output] if tail else []), *watched.pictures(read_record(record))]

    def redraw() -> None:  # in a thread, so that drawing never holds up the job's output
        draw(list(head))
        while not ended.wait(_REDRAW_S):
            with contextlib.suppress(FaultbookError):  # the record may not exist yet
                draw(page())

    watcher = [sys.executable, "-c", _WATCH, "watch", "--out", str(record), *flags, "--", *job.words]
    variables = {"PATH": with_own_programs(os.environ.get("PATH", os.defpath)), "PWD": job.folder} | job.variables
    painter = threading.Thread(target=redraw, daemon=True)
    painter.start()
    try:
        done = children.run(watcher, deadline_s=math.inf, env=variables, cwd=job.folder, on_line=tail.append)
    except KeyboardInterrupt:
        if is_record(record):
            return True
        raise
    finally:
        ended.set()
        painter.join()
        draw([])
    if not is_record(record):
        reason = done.output.strip().rpartition("\n")[2].removeprefix("faultbook: ")
        raise FaultbookError(f"{reason} (from the folder {job.folder})")
    return False
