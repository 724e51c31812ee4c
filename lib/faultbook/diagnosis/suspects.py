"""From one attempt's clues to its findings, best first."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from faultbook.causes.catalogue import Catalogue
from faultbook.diagnosis import exits, survival
from faultbook.diagnosis.findings import Attempt, described, unexplained
from faultbook.diagnosis.ranking import SURENESS, WAITING, Kind, Suspect, kind_of, ranked
from faultbook.inputs.clues import Clue
from faultbook.inputs.reader import Reader
from faultbook.records.diagnosis import Finding

_STRENGTH: dict[Kind, int] = {"specific": 0, "waiting": 1, "stopped": 1, "death": 2, "weak": 3}
_MOST_FINDINGS = 4


def findings_of(
    clues: list[Clue], dumps: Sequence[Any], facts: dict[str, Any], reader: Reader, catalogue: Catalogue
) -> list[Finding]:
    signs = survival.signs_of_failure(clues, reader.endings)
    attempt = Attempt(clues, exits.own_exits(clues), facts, catalogue)
    hung = _hangs(attempt, dumps, reader)
    placed = [suspect for finding in hung if (suspect := _as_suspect(finding, clues))]
    unplaced = [finding for finding in hung if not any(suspect.finding is finding for suspect in placed)]
    if not signs and not hung:
        return []
    best = ranked([*_suspects(attempt, signs), *placed])
    strong = [suspect for suspect in best if suspect.kind != "weak"]
    # Once something explains the failure, hints and the signals that followed are noise.
    shown = [s for s in strong if s is strong[0] or s.lead.signature != exits.DECODED] or ([] if hung else best)
    findings = [described(suspect, shown, attempt) for suspect in shown[:_MOST_FINDINGS]]
    return findings + unplaced or [unexplained(signs, attempt, reader.last_words)]


def _hangs(attempt: Attempt, dumps: Sequence[Any], reader: Reader) -> list[Finding]:
    lines = {(clue.source, clue.line) for clue in attempt.clues if clue.kind == "hang"}
    if not lines and not dumps:
        return []
    from faultbook.diagnosis import hangs

    for clue in attempt.clues:
        if exits.is_exit(clue) and "code" in clue.fields:
            clue.fields["exitcode"] = clue.fields["code"]
    sources = {event.source for event in reader.printed if (event.source, event.line) in lines}
    printed = [event for event in reader.printed if event.source in sources]
    seen = sorted({clue.rank for clue in attempt.clues if clue.rank is not None})
    return hangs.explain(attempt.clues, dumps, attempt.facts | {"ranks_seen": seen}, printed)


def _as_suspect(finding: Finding, clues: list[Clue]) -> Suspect | None:
    """None for a finding from dumps alone, which any cause in the logs explains."""
    own = [clue for clue in clues if clue.kind == "hang" and clue.role != "fact"]
    stating = [clue for clue in own if clue.cause == finding.cause and clue.role == "cause"]
    if stating and finding.cause not in WAITING:
        return Suspect(finding.cause, "specific", stating, finding)
    waiting = [clue for clue in own if clue.role == "cause"] or own
    return Suspect(finding.cause, "waiting", waiting, finding) if waiting else None


def _suspects(attempt: Attempt, signs: list[Clue]) -> list[Suspect]:
    wrappers = survival.wrappers(attempt.clues)
    standing = {id(clue) for clue in signs}
    by_cause = defaultdict(list)
    for clue in [*attempt.clues, *exits.decoded([clue for clue in attempt.exits if id(clue) in standing])]:
        if clue.cause and clue.role != "fact" and id(clue) not in wrappers:
            survived = clue.role == "cause" and clue.signature != exits.DECODED and id(clue) not in standing
            ignored = clue.raised and clue.raised.ignored and clue.cause == "app.exception"
            if not survived and not ignored and clue.kind != "hang":
                by_cause[clue.cause].append(clue)
    return [_suspect(cause, clues) for cause, clues in by_cause.items()]


def _is_row(clue: Clue) -> bool:
    """torchrun's table says the same as its `failed` line, in fewer words."""
    return clue.signature == exits.DECODED and "failed" not in clue.text


def _suspect(cause: str, clues: list[Clue]) -> Suspect:
    if cause == "app.exception":
        lead = min(clues, key=lambda clue: (clue.handled, not clue.fatal, not (clue.raised and clue.raised.frames)))
        clues = [clue for clue in clues if clue.fields.get("exception") == lead.fields.get("exception")]
    else:
        lead = min(clues, key=lambda clue: (_STRENGTH[kind_of(clue)], SURENESS.index(clue.confidence), _is_row(clue)))
    kind = kind_of(lead)
    others = [clue for clue in clues if clue is not lead and (kind == "weak" or kind_of(clue) != "weak")]
    return Suspect(cause, kind, [lead, *others])
