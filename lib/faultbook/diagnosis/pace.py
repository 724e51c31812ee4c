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
# Its multiples, modulo 1, spread evenly and never repeat. A fixed stride would drop whole ranks, which print in turn.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Pace(Struct):
    steps: list[ProgressLine]  # of a long run, an even sample
    lateness: Lateness | None  # None without dumps of several ranks


class _ProgressRows:
    """Keeps the rows that may report a step. When there are too many, it keeps an even half of them."""

    def __init__(self) -> None:
        self.rows: list[tuple[float, bytes]] = []  # each with its lot, from 0 to 1
        self._unfinished, self._seen, self._share = b"", 0, 1.0

    def feed(self, chunk: bytes) -> None:
        *rows, unfinished = (self._unfinished + chunk).replace(b"\r", b"\n").split(b"\n")
        self._unfinished, bar = unfinished[-2000:], b""
        for row in rows:
            if b"oss" not in row:
                bar = row if b"%|" in row else bar
                continue
            if (lot := self._seen * _GOLDEN_RATIO % 1) < self._share:
                self.rows.append((lot, bar[-300:] + b"\r" + row[-2000:]))
            self._seen += 1
            if len(self.rows) > _MOST_ROWS:
                self._share /= 2
                self.rows = [(lot, kept) for lot, kept in self.rows if lot < self._share]


def read_pace(paths: Sequence[PathLike], text: LogText | None) -> Pace:
    progress = _ProgressRows()
    intake = take_in(paths, text, load_catalogue(), None, progress.feed)
    progress.feed(b"\n")
    traces = [trace for watched in intake.records for trace in watch_record.read_traces(watched.folder)]
    return Pace(list(progress_in(row for _, row in progress.rows)), lateness(intake.dumps, traces))
