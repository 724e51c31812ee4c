"""Decide what one message means, from its signatures and the lines around it."""

import re
from collections import Counter
from itertools import islice, takewhile

from faultbook.causes.catalogue import Catalogue, Signature
from faultbook.inputs import matching, tracebacks
from faultbook.inputs.clues import Clue
from faultbook.inputs.floods import shape
from faultbook.inputs.lines import Line
from faultbook.inputs.matching import Hit
from faultbook.inputs.scanner import Place
from faultbook.inputs.tracebacks import Raised

EXCEPTION = Signature(id="python.exception", kind="python", anchors=[], cause="app.exception")
CUT_OFF = Signature(id="python.traceback", kind="python", anchors=[], role="consequence")
INTERRUPT = Signature(
    id="python.interrupt", kind="python", anchors=[], role="hint", cause="job.killed", summary="Ctrl-C was pressed."
)
MOST_TEXT = 1500
STEPS_TO_SURVIVE = 3  # fewer may be a bar that is redrawn as it closes, or other ranks ending their step

# Reading around a line costs a thousand times what counting it does. So after the first lines it is done only for a
# few of each shape, and others are judged like the last of theirs. In the end, like the last of any shape.
_ALWAYS_CAREFUL, _CAREFUL_OF_A_SHAPE, _MOST_CAREFUL = 200, 3, 1500
_HANDLED = re.compile(
    r"(?:retrying|will retry|retry(?: \d+ ?(?:/|of)| in \d)|(?:trying|will try) again|attempt \d+ ?(?:/|of) ?\d+"
    r"|skipping (?:th\w+ |bad |corrupt\w* )?(?:batch|sample|file|example|item|image|it"
    r"|step(?!, loss scaler|\. attempted))|falling back|recovered|(?:reducing|halving|decreasing) (?:the )?batch)"
)
_WARNED = re.compile(r"\bWARNING\b|\bW\d{4} [\d:. ]+\S+\.py:\d+\]|\bIgnored error|\bWill ignore error")


def _number(text: str | None, otherwise: int | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 8 else otherwise


def clue_of(source: str, number: int, line: Line, hit: Hit) -> Clue:
    signature, fields = hit.signature, hit.fields
    return Clue(
        source=source,
        line=number,
        last_line=number,
        text=_excerpt(line.text.strip(), signature),
        signature=signature.id,
        role=signature.role,
        kind=signature.kind,
        launcher=signature.launcher,
        cause=signature.cause,
        confidence=signature.confidence,
        summary=signature.summary,
        fields=fields,
        time=line.time,
        host=fields.get("host", line.host),
        rank=_number(fields.get("rank"), line.rank),
        local_rank=_number(fields.get("local_rank"), line.local_rank),
        pid=_number(fields.get("pid"), line.pid),
        task=_number(fields.get("task"), line.task),
        device=line.device,
        logger=line.logger,
        label=line.label,
    )


def _excerpt(text: str, signature: Signature) -> str:
    if len(text) <= MOST_TEXT:
        return text
    at = min((at for anchor in signature.anchors if (at := text.lower().find(anchor.lower())) >= 0), default=0)
    return _from(text, at - 200) if at > MOST_TEXT - 500 else text[:MOST_TEXT]


def _from(text: str, start: int) -> str:
    """A secret that the cut parts from its name or prefix is starred out, since redaction could no longer tell it."""
    from faultbook.sensitive import secrets

    before = min(start, MOST_TEXT)
    window = text[start - before : start + MOST_TEXT]
    for _, begins, ends, *_ in sorted(secrets(window), key=lambda secret: -secret.start):
        if begins < before + 120:
            window = window[:begins] + "*" * (ends - begins) + window[ends:]
    return window[before:]


class Interpreter:
    def __init__(self, catalogue: Catalogue) -> None:
        self.matcher = matching.Matcher(catalogue)
        self._catchable = {cause.id for cause in catalogue.cause if cause.catchable}
        self._looked = 0
        self._shapes: Counter[int] = Counter()
        self._rulings: dict[tuple[str, int | None], dict[str, str] | None] = {}

    def clues(self, source: str, place: Place) -> list[Clue]:
        line = place.line
        hits = self.matcher.hits(line.text, line.body)
        if hits is None or matching.is_listing(line):
            return []
        raised = tracebacks.named_exception(line.body)
        header = tracebacks.is_header(line.body)
        if hits and not (raised or header) and all(_is_plain(hit.signature) for hit in hits):
            return [clue_of(source, place.number, line, hit) for hit in matching.strongest(hits)]
        form = shape(line.body.encode())
        careful = self._can_afford(form)
        hearsay = matching.is_hearsay(line)
        if hearsay or not raised:
            raised = None
        elif careful:
            raised = tracebacks.traced(place, raised)
        elif not line.body.lstrip().startswith(raised.name):
            raised = None
        hits = self._confirmed(hits, place, raised, form, careful)
        if careful and not header and all(hit.signature.role == "fact" for hit in hits):
            hits += self._confirmed(self._rejoined(place), place, raised, form, careful)
        if raised and all(hit.signature.role == "fact" for hit in hits):
            hits.append(Hit(EXCEPTION, {"exception": raised.name, "message": raised.message[:300]}))
        clues = [clue_of(source, place.number, line, hit) for hit in matching.strongest(hits)]
        if header and careful and not raised and not hearsay:
            clues += _from_header(source, place, self.matcher)
        for clue in clues:
            clue.catchable = clue.cause in self._catchable
            if clue.role != "fact":
                _qualify(clue, place, raised, hearsay, careful)
        return clues

    def _can_afford(self, form: int) -> bool:
        if self._looked >= (_MOST_CAREFUL if self._shapes[form] < _CAREFUL_OF_A_SHAPE else _ALWAYS_CAREFUL):
            return False
        self._looked += 1
        self._shapes[form] += 1
        return True

    def _confirmed(self, hits: list[Hit], place: Place, raised: Raised | None, form: int, careful: bool) -> list[Hit]:
        around, kept = "", []
        for hit in hits:
            signature = hit.signature
            if signature.near or signature.unless:
                if careful or (signature.id, None) not in self._rulings:
                    around = around or matching.surroundings(place, raised.start if raised else None)
                    ruling = matching.confirmed(signature, around)
                    self._rulings[signature.id, form] = self._rulings[signature.id, None] = ruling
                ruling = self._rulings.get((signature.id, form), self._rulings[signature.id, None])
                if ruling is None:
                    continue
                hit = Hit(signature, ruling | hit.fields)
            kept.append(hit)
        return kept

    def _rejoined(self, place: Place) -> list[Hit]:
        """Signatures in a message that Rich or a narrow window broke across lines."""
        rest = [line.body for number, line in place.after[:2] if number - place.number <= 2]
        if not rest or len(place.line.body) < 40 or tracebacks.named_exception(rest[0]) or "File " in rest[0]:
            return []
        alone = {hit.signature.id for body in rest for hit in self.matcher.hits(body, body) or []}
        texts = (glue.join([place.line.body, *rest]) for glue in (" ", ""))
        return [hit for text in texts for hit in self.matcher.hits(text, text) or [] if hit.signature.id not in alone]


def _is_plain(signature: Signature) -> bool:
    return signature.role in ("fact", "harmless") and not signature.near and not signature.unless


def _from_header(source: str, place: Place, matcher: matching.Matcher) -> list[Clue]:
    """A traceback that is cut off, or that ends in an exception which the scanner will not find by its name."""
    last, raised = tracebacks.ending(place)
    if raised is None:
        clue = clue_of(source, place.number, place.line, Hit(CUT_OFF, {}))
        ignored = tracebacks.is_ignored(place)
        uncaught = not ignored and any(tracebacks.is_entry(line.body) for _, line in place.after[:1])
        clue.raised = Raised("", "", [last] if last else [], place.number, uncaught=uncaught, ignored=ignored)
        return [clue]
    assert last
    number, line = last
    if tracebacks.named_exception(line.body) or matcher.hits(line.text, line.body):
        return []
    clue = clue_of(source, number, line, Hit(EXCEPTION, {"exception": raised.name, "message": raised.message[:300]}))
    clue.raised = tracebacks.traced(place.moved_to(last), raised)
    return [clue]


def was_caught(clue: Clue) -> bool:
    """The program logged the error, or a whole traceback that begins where it was caught."""
    raised = clue.raised
    return not clue.fatal and (not raised or (raised.start is not None and "Caught " not in raised.intro))


def _training_goes_on(place: Place) -> bool:
    lines = takewhile(lambda line: not tracebacks.is_header(line.body), (line for _, line in islice(place.later(), 40)))
    return sum(map(matching.is_progress, lines)) >= STEPS_TO_SURVIVE


def _qualify(clue: Clue, place: Place, raised: Raised | None, hearsay: bool, careful: bool) -> None:
    """Weaken or strengthen a clue by how it was printed."""
    catchable = clue.signature == CUT_OFF.id or clue.catchable
    if catchable and _WARNED.search(place.line.text, 0, 120):
        clue.role, clue.raised = "hint", None
        return
    if hearsay and clue.kind != "launcher":
        clue.role = "hint"
        return
    raised = clue.raised = clue.raised or raised
    if clue.kind == "launcher":
        clue.fatal = clue.role != "hint"
        return
    clue.handled = bool(_HANDLED.search(place.line.body.lower()) or (raised and raised.ignored))
    # torch prefixes a traceback with `[rankN]:` in its excepthook, which only an uncaught exception reaches.
    hooked = bool(raised and place.line.rank is not None and not clue.handled)
    if careful and raised and not hooked and not clue.handled:
        said = "\n".join([raised.intro, *(line.body[:300] for _, line in place.after[:2])])
        clue.handled = bool(_HANDLED.search(said.lower()))
    clue.fatal = hooked or bool(raised and raised.uncaught and not clue.handled)
    if careful and catchable and was_caught(clue) and _training_goes_on(place):
        clue.handled = clue.went_on = True
    if careful and clue.time is None:
        times = (line.time for _, line in islice(place.earlier(), 100))
        clue.not_before = next((time for time in times if time is not None), None)
