"""Read logs into clues, in memory that does not grow with them."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec import Struct

from faultbook.causes.catalogue import Catalogue
from faultbook.inputs.clues import Clue, Clues
from faultbook.inputs.decoding import Unreadable
from faultbook.inputs.floods import FLOOD_LINES, Repeats
from faultbook.inputs.lines import split
from faultbook.inputs.matching import Hit, is_progress
from faultbook.inputs.meaning import CUT_OFF, INTERRUPT, Interpreter, clue_of
from faultbook.inputs.scanner import ID_BITS, MARGIN, REACH, Block, Place, blocks
from faultbook.inputs.scopes import Scopes
from faultbook.inputs.tracebacks import as_frame, named_exception
from faultbook.records.diagnosis import Event, Evidence

AGENT_FAILED, RESTART, START = "launcher.torchrun.failed", "fact.restart", "fact.start"

_MOST_PRINTED_SOURCES, _LAST_LINES, _RICH_FRAME_LINES = 16, 40, 12
_COMPLETION = re.compile(
    r"(?i)^\W*(?:\w+ )?(?:finished|done|completed?)(?: training| successfully)?\W*$|'train_runtime'"
    r"|\btraining (?:is |has )?(?:finished|completed?|done)\b|`max_(?:epochs|steps)=\d+` reached"
    r"|exits successfully|worker group successfully finished|\bsaved (?:the )?final (?:model|checkpoint)\b"
)


class Ending(Struct):
    """How a log ends, as far as its last lines tell."""

    lines: int = 0
    progress: list[int] = []  # the lines that report a step of training
    completion: int = 0  # the line that says that it finished
    blank: bool = True


class Reader:
    def __init__(self, catalogue: Catalogue) -> None:
        self.clues = Clues()
        self.printed: list[Event] = []  # the ordinary lines around the first report of a hang
        self.last_words: dict[str, list[Evidence]] = {}  # what came just before the launcher spoke of failure
        self.endings: dict[str, Ending] = {}
        self._interpreter = Interpreter(catalogue)
        self._repeats = Repeats()
        self._printed_from: set[str] = set()

    def read(self, source: str, chunks: Iterable[bytes], tick: Callable[[], None]) -> None:
        """If the file proves damaged, what came before still counts."""
        self._source, self._scopes = source, Scopes(source)
        self._failures: Counter[object] = Counter()
        self._failed = False
        self._new_attempt()
        ending = self.endings[source] = Ending()
        damage: list[Exception] = []
        block, done = Block(b"", b"", []), 0
        for block in blocks(_until_damage(chunks, damage), self._interpreter.matcher.anchors):
            if block.hits:
                done = self._read_hits(block, ending.lines + 1, done)
            done -= len(block.data)
            ending.lines += len(block.data) - len(block.data.replace(b"\n", b""))  # thrice as fast as `count`
            ending.blank = ending.blank and not block.data.strip(b" \t\r\n\xef\xbb\xbf")
            tick()
        self._read_ending(ending, block.in_context()[0])
        if damage:
            raise damage[0]

    def _new_attempt(self) -> None:
        self.clues.forget()
        self._repeats.clues.clear()

    def _read_hits(self, block: Block, number: int, done: int) -> int:
        """`done` is the offset up to which hits are dealt with. This loop runs for every line of a flood."""
        data, base = block.in_context()
        hits, repeats, counted = block.hits, self._repeats, base
        first = bisect_left(hits, done + 1 << ID_BITS)
        while first < len(hits):
            at = base + (hits[first] >> ID_BITS) - 1  # the anchor's last byte, which may be the newline
            low = at - REACH if at > REACH else 0
            start = data.rfind(b"\n", low, at) + 1 or low
            end = data.find(b"\n", at, at + REACH)
            if end < 0:
                end = min(at + REACH, len(data))
            number += data.count(b"\n", counted, start)
            counted, done = end, end + 1 - base
            last = bisect_left(hits, done + 1 << ID_BITS, first + 1)
            if repeats.interpreted < FLOOD_LINES:
                self._interpret(data, start, end, number)
            elif (known := repeats.clues.get(key := repeats.key(data[start:end], hits[first:last]))) is None:
                repeats.remember(key, self._interpret(data, start, end, number))
            else:
                for clue in known:
                    clue.count += 1
                    clue.last_line = number
            first = last
        return done

    def _interpret(self, data: bytes, start: int, end: int, number: int) -> list[Clue]:
        self._repeats.interpreted += 1
        parts, kept = split(data[start:end]), []
        for index in range(len(parts)):
            place = Place(data, (start, end), number, parts, index)
            for clue in self._interpreter.clues(self._source, place):
                self._scopes.apply(clue, place)
                if clue.signature in (RESTART, START) and self._failed:
                    self._failed = False
                    self._new_attempt()
                kept.append(self.clues.add(clue))
                if clue.kind in ("launcher", "exit") and self._source not in self.last_words:
                    before = [Evidence(self._source, at, line.text[:400]) for at, line in islice(place.earlier(), 2)]
                    self.last_words[self._source] = before[::-1]
                if clue.signature == AGENT_FAILED:
                    self._note_failure(clue)
                elif clue.role == "cause" and clue.kind == "hang":
                    self._keep_printed(place)
        return kept

    def _note_failure(self, clue: Clue) -> None:
        """torchrun may restart its workers without a word, so what follows a failure may be another attempt."""
        agent = clue.host, clue.task, clue.logger
        rounds = max(self._failures.values(), default=0)
        self._failures[agent] += 1
        self._failed = True
        if self._failures[agent] > rounds and clue.logger is not None:
            self._new_attempt()

    def _keep_printed(self, place: Place) -> None:
        if self._source in self._printed_from or len(self._printed_from) >= _MOST_PRINTED_SOURCES:
            return
        self._printed_from.add(self._source)
        before = reversed(list(islice(place.earlier(), 200)))
        for number, line in [*before, (place.number, place.line), *islice(place.later(), 40)]:
            event = Event(source=self._source, line=number, text=line.text[:1000], signature="", role="fact")
            event.time, event.rank, event.local_rank, event.host = line.time, line.rank, line.local_rank, line.host
            self.printed.append(event)

    def _read_ending(self, ending: Ending, tail: bytes) -> None:
        rows = tail[-MARGIN:].removesuffix(b"\n").rsplit(b"\n", _LAST_LINES)[-_LAST_LINES:]
        frames, interrupts = [], []
        for back, row in enumerate(reversed(rows)):
            number, lines = ending.lines - back, split(row[-1000:])
            if any(is_progress(line) for line in lines):
                ending.progress.append(number)
            if not ending.completion and any(_COMPLETION.search(line.body) for line in lines):
                ending.completion = number
            for line in lines:
                if line.body.startswith("^C") or line.body.endswith("^C"):  # too short for an anchor
                    interrupts.append(clue_of(self._source, number, line, Hit(INTERRUPT, {})))
            frames += [(number, line) for line in lines if as_frame(line.body)]
        # A paste that begins and ends within a traceback has no anchor. faulthandler's stacks are no failure.
        dumped = any(b"most recent call first" in row or b"Stack (most" in row for row in rows)
        explained = any(named_exception(line.body) for row in rows[-4:] for line in split(row[-REACH:]))
        headed = any(b"Traceback (most recent call" in row for row in rows)
        boxed = any(line.body.startswith("│") for _, line in frames)  # Rich lists the code under each frame
        at_end = bool(frames) and ending.lines - frames[0][0] < (_RICH_FRAME_LINES if boxed else 4)
        if at_end and (boxed or len(frames) > 1) and not (dumped or explained or headed):
            self.clues.add(clue_of(self._source, *frames[0], Hit(CUT_OFF, {})))
        for clue in interrupts:
            self.clues.add(clue)


def _until_damage(chunks: Iterable[bytes], damage: list[Exception]) -> Iterator[bytes]:
    try:
        yield from chunks
    except (OSError, Unreadable) as error:
        damage.append(error)
