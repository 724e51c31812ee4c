"""Read how a job went, step by step: its progress lines, and how late each rank was."""

from collections.abc import Sequence

from msgspec import Struct

from faultbook.causes.catalogue import load_catalogue
from faultbook.diagnosis.stragglers import Lateness, lateness
from faultbook.files import PathLike
from faultbook.inputs import watch_record
from faultbook.inputs.intake import take_in
from faultbook.inputs.progress import ProgressLine, progress_in
from faultbook.inputs.sources import LogText

_MOST_ROWS = 8000


class Pace(Struct):
    steps: list[ProgressLine]  # of a long run, an even sample
    lateness: Lateness | None  # None without dumps of several ranks


class _ProgressRows:
    """Keeps the rows that may report a step. When there are too many, it drops every other one."""

    def __init__(self) -> None:
        self.rows: list[bytes] = []
        self._unfinished, self._seen, self._every = b"", 0, 1

    def feed(self, chunk: bytes) -> None:
        *rows, unfinished = (self._unfinished + chunk).replace(b"\r", b"\n").split(b"\n")
        self._unfinished, bar = unfinished[-2000:], b""
        for row in rows:
            if b"oss" not in row:
                bar = row if b"%|" in row else bar
                continue
            if self._seen % self._every == 0:
                self.rows.append(bar[-300:] + b"\r" + row[-2000:])
            self._seen += 1
            if len(self.rows) > _MOST_ROWS:
                self.rows, self._every = self.rows[::2], 2 * self._every


def read_pace(paths: Sequence[PathLike], text: LogText | None) -> Pace:
    progress = _ProgressRows()
    intake = take_in(paths, text, load_catalogue(), None, progress.feed)
    progress.feed(b"\n")
    traces = [trace for watched in intake.records for trace in watch_record.read_traces(watched.folder)]
    return Pace(list(progress_in(progress.rows)), lateness(intake.dumps, traces))
