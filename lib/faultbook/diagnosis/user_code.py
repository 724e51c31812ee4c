"""Find the user's own line in the tracebacks and stacks behind a finding."""

import re
from collections.abc import Iterable, Iterator, Sequence

from faultbook.inputs.clues import Clue
from faultbook.inputs.tracebacks import as_frame
from faultbook.records.diagnosis import LIBRARY_FRAME, CodeLine, Finding

Frame = tuple[str, int, str]  # file, line and function

_MOST_GROUPS = 8
_PRINTED = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d{1,9})(?:, in (?P<function>\S+))?')
_RECORDED = re.compile(r"(?P<file>.+?):(?P<line>\d{1,9})(?: in (?P<function>.+))?")
# Not installed as packages, and still not the user's: generated code, console scripts, and Python or torch elsewhere.
_NOT_WRITTEN_BY_USER = re.compile(
    r"^<(?!stdin|ipython)|^\?\?|[/\\](?:bin|Scripts)[/\\][\w-]+(?:-script\.py|\.exe.*)?$|torchinductor_|\.egg[/\\]"
    r"|\.(?:pyx|pxi|c|cc|cpp|h|so)$|\\[Ll]ib\\|(?:^|/)(?:runpy|threading)\.py$|/multiprocessing/\w+\.py$"
    r"|(?:^|/)torch/(?:_\w+|nn|autograd|cuda|distributed|optim|utils|amp|serialization)[/.]"
)


def is_users(file: str) -> bool:
    return not LIBRARY_FRAME.search(file) and not _NOT_WRITTEN_BY_USER.search(file)


def of(finding: Finding, own: Sequence[Clue], clues: Sequence[Clue]) -> list[CodeLine]:
    """The ranks at fault come first. `own` are the finding's clues, and `clues` all those of the job."""
    places: dict[int | None, Frame] = {}
    for rank, frames in _stacks(finding, own, clues):
        if rank not in places and (frame := next((frame for frame in frames if is_users(frame[0])), None)):
            places[rank] = frame
    # A traceback without a rank's prefix is that of the rank that the launcher saw fail.
    if list(places) == [None] and len(finding.ranks) == 1 and finding.entered is None:
        places = {finding.ranks[0]: places[None]}
    elif len(places) > 1:
        places.pop(None, None)
    groups: dict[Frame, list[int]] = {}
    for rank, frame in places.items():
        groups.setdefault(frame, []).extend([] if rank is None else [rank])
    lines = [
        CodeLine(ranks=sorted(ranks), file=file, line=line, function=function)
        for (file, line, function), ranks in groups.items()
    ]
    return sorted(lines, key=lambda line: set(finding.ranks).isdisjoint(line.ranks))[:_MOST_GROUPS]


def _stacks(finding: Finding, own: Sequence[Clue], clues: Sequence[Clue]) -> Iterator[tuple[int | None, list[Frame]]]:
    """Each with its rank, innermost frame first. The most telling stack of a rank comes first."""
    for stack in finding.hang.stacks if finding.hang else ():
        yield stack.rank, _frames(_PRINTED.search(text) or _RECORDED.fullmatch(text) for text in stack.frames)
    # In a hang, where the other ranks wait is half of the answer. Otherwise only those that failed this way matter.
    everyone = finding.entered is not None or finding.cause in ("unknown", "job.stalled")
    failed = {clue.rank for clue in own} | set(finding.ranks)
    later = [
        clue
        for clue in clues
        if clue.raised and clue.attempt == finding.attempt and clue.fatal and (everyone or clue.rank in failed)
    ]
    for clue in [*own, *later]:
        if clue.raised and clue.kind != "launcher":
            texts = (as_frame(line.body) or "" for _, line in reversed(clue.raised.frames))
            yield clue.rank, _frames(map(_PRINTED.search, texts))


def _frames(matches: Iterable[re.Match[str] | None]) -> list[Frame]:
    return [(found["file"], int(found["line"]), (found["function"] or "").strip("?")) for found in matches if found]
