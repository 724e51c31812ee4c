"""An event with what reasoning needs beyond its saved form, and the bounded store that collects them."""

from faultbook.inputs.tracebacks import Raised
from faultbook.records.diagnosis import Confidence, Event, Evidence

MOST_CLUES = 50_000
_VARIANTS = 4  # lines of one signature from one process that differ in their fields; later ones are only counted


class Clue(Event, kw_only=True, gc=False):
    confidence: Confidence = "likely"
    summary: str = ""
    launcher: str = ""
    catchable: bool = False  # as its cause is
    task: int | None = None
    pid: int | None = None
    device: int | None = None
    logger: int | None = None
    label: int | None = None
    node: str = ""  # tells nodes apart where the log names no host
    not_before: float | None = None  # the last time printed before a line that has none
    about: float | None = None  # its time, or the best guess at it
    last_line: int = 0  # of those that it stands for
    raised: Raised | None = None
    assumed: bool = False  # the rank is a local one, and nothing in the log speaks of a second node
    inherited: bool = False  # the rank is that of a heading above the line
    fatal: bool = False  # the process certainly ended
    went_on: bool = False  # the log shows training after it
    handled: bool = False  # the program said that it would retry or skip

    @property
    def number(self) -> int:
        return self.line or 0

    def evidence(self) -> Evidence:
        return Evidence(self.source, self.line, self.text)

    def event(self) -> Event:
        return Event(**{name: getattr(self, name) for name in Event.__struct_fields__})


class Clues:
    """Keeps the first lines of each kind from each process, and counts the rest."""

    def __init__(self) -> None:
        self.kept: list[Clue] = []
        self.overflowed = False
        self._alike: dict[tuple[object, ...], list[Clue]] = {}

    def forget(self) -> None:
        """In another file or attempt, a line that was seen before is news again."""
        self._alike = {}

    def add(self, clue: Clue) -> Clue:
        """The clue that now stands for this line."""
        kind = (clue.signature, clue.role, clue.handled, clue.fatal)
        key: tuple[object, ...] = (
            *kind,
            clue.rank,
            clue.local_rank,
            clue.host,
            clue.task,
            clue.pid,
            clue.label,
            clue.fields.get("member"),
        )
        if len(self.kept) >= MOST_CLUES and key not in self._alike:
            self.overflowed, key = True, kind
        alike = self._alike.setdefault(key, [])
        same = next((other for other in alike if other.fields == clue.fields and other.raised == clue.raised), None)
        most = _VARIANTS * (8 if len(self.kept) < MOST_CLUES // 5 else 1)
        if same is None and len(alike) < most:
            alike.append(clue)
            self.kept.append(clue)
            return clue
        same = same or alike[-1]
        same.count += 1
        same.last_line = clue.number
        return same
