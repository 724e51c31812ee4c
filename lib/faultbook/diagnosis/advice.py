"""What to do about a finding: the fixes that fit this job, and the action that a scheduler can take."""

import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count

from msgspec import structs

from faultbook.causes.catalogue import Catalogue, Signature
from faultbook.diagnosis import tasks, user_code
from faultbook.diagnosis.exits import signal_name
from faultbook.diagnosis.outcome.severity import has_lost_a_peer
from faultbook.diagnosis.scene import Scene
from faultbook.inputs.clues import Clue
from faultbook.records.base import Conditions, Fix
from faultbook.records.diagnosis import Action, Diagnosis, Finding
from faultbook.records.live import Frame

# What the log shows, such as {"scheduler": {"slurm"}, "torch_version": {"2.4.0"}}.
Shown = dict[str, set[str]]

_PACKAGE = re.compile(r"(?:site|dist)-packages[/\\](\w+)[/\\]")
SLURM_OUTPUT = re.compile(r"\bslurm-\d[\d_]*\.(?:out|err)\b")  # the name that sbatch gives by default
_FILE_OF_ERROR = re.compile(r"\[Errno \d+\] [^:']+: '([^']+)'$")
_OWN_ENVIRONMENT = re.compile(r"(?:\benvs/[^/]+|venv)/lib/")
_PORT = 29500  # torch's default
_SIGNAL_REASONS = {"HUP": "hangup", "INT": "interrupt"}
_PLACEHOLDER = re.compile(r"<<(\w+)>>")
_SAFE_TO_PASTE = re.compile(r"[\w./][\w./:@+,-]{0,200}", re.ASCII)
_BOUND = re.compile(r"(<=|>=|<|>|==)\s*(\d+(?:\.\d+)*)")
_COMPARISONS: dict[str, Callable[[tuple[int, ...], tuple[int, ...]], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}


def complete(diagnosis: Diagnosis, clues: Sequence[Clue], scene: Scene) -> None:
    """Give each finding and warning the user's line, its action, and the fixes that fit what the log shows.

    `scene` is of the last launch.
    """
    catalogue, last = scene.catalogue, scene.attempt
    passed = set(map(id, [*scene.fates.survived, *scene.fates.late]))
    signatures = {signature.id: signature for signature in catalogue.signature}
    errors = [clue for clue in clues if clue.role not in ("fact", "harmless")]
    of_the_job = {field for clue in clues if clue.role == "fact" for field in clue.fields.items()}
    of_a_launch: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for clue in errors:
        of_a_launch[clue.attempt].update(clue.fields.items())
    trained = bool(diagnosis.findings) and last.has_trained()
    for finding in [*diagnosis.findings, *diagnosis.warnings]:
        own = _clues_of(finding, errors)
        if finding.cause == "job.killed":
            finding.details["reason"] = _reason_of_kill(finding, own)
        if own and id(own[0]) in passed:  # the traceback of what later ended the job is not its own
            own = [clue for clue in own if id(clue) in passed]
            user_code.add_to(finding, own, own)
        else:
            own = [clue for clue in own if id(clue) not in passed]
            user_code.add_to(finding, own, clues if finding.hang else _without_other_leads(clues, finding, diagnosis))
        own[1:1] = own[0].remarks if own else ()
        shown = _shown(finding, diagnosis, own, of_the_job | of_a_launch[finding.attempt])
        frames = _frames(finding, own, errors)
        shown["function"] = {frame.name for frame in frames}
        packages = {found[1] for frame in frames if (found := _PACKAGE.search(frame.file))}
        shown["package"] = packages if frames else {"unknown"}
        if frames and not finding.code:
            shown["frames"] = {"installed"}
        if own and id(own[0]) in passed:
            shown["survived"] = {"yes"}
        if finding.cause == "software.version":
            _add_failed_activation(finding, errors, signatures)
        if trained and finding.attempt == last.number:
            shown["trained"] = {"yes"}
        if finding.action == "exclude_hosts" and not finding.hosts and len(shown["only_node"]) == 1:
            finding.hosts = sorted(shown["only_node"])
        shown["hosts"] = {",".join(finding.hosts)}
        if _is_of_one_whole_node(finding, errors):
            shown["spread"] = {"one_node"}
        elif len(finding.ranks) == 1 and any(map(has_lost_a_peer, errors)):
            shown["spread"] = {"one_rank"}
        sruns_hosts = {clue.host for clue in errors if clue.launcher == "srun"}
        if len(finding.hosts) == 1 < len(finding.ranks) and sruns_hosts > set(finding.hosts):
            shown["spread"].add("one_of_sruns_nodes")
        if _spares_only_the_first_node(finding, clues):
            shown["from_node"] = {"second"}
        if (rows := [c for c in errors if c.marks == "table_row"]) and all(c.rank == c.local_rank for c in rows):
            shown["failing_on"] = {"first_node"}
        by_torchrun = diagnosis.facts.get("launcher") == "torchrun" or "launch_agent" in shown["function"]
        if by_torchrun and tasks.share_a_host(errors, finding.attempt):
            shown["torchruns"] = {"several_a_node"}
        if len(finding.ranks) > 1 and set(finding.ranks) == {clue.rank for clue in errors} - {None, 0}:
            shown["spared"] = {"rank_0"}
        shown["lowest_rank"] = set(map(str, finding.ranks[:1]))
        messages = [signatures[name] for name in dict.fromkeys(clue.signature for clue in own) if name in signatures]
        if finding.cause != "unknown":  # the advice for a lost peer is to find the cause, and this is it
            messages = [message for message in messages if message.cause or message.role != "consequence"]
        _fit_fixes(finding, messages, catalogue[finding.cause].fixes, shown)
        finding.action = _action(finding, messages)


def in_general(catalogue: Catalogue, notebook: str) -> list[Finding]:
    """The advice for each cause of a notebook, as for a log that shows no platform."""
    causes = (cause for cause in catalogue.cause if cause.notebook == notebook)
    return [cause.finding("possible", "", fixes=_fitted(cause.fixes, {})) for cause in causes]


def _add_failed_activation(finding: Finding, errors: Sequence[Clue], signatures: dict[str, Signature]) -> None:
    """In an environment that was not meant, any package may be missing or old."""
    failed = next((clue for clue in errors if "activation" in clue.fields and clue.attempt == finding.attempt), None)
    if failed is None:
        return
    fix = signatures[failed.signature].fixes[0]
    had_one = any(_OWN_ENVIRONMENT.search(line.text) for line in finding.evidence)
    finding.fixes.insert(len(finding.fixes) if had_one else 0, fix)
    finding.notes.append("The script had failed to load an environment or a module, so the job ran without it.")
    finding.evidence.insert(1, failed.evidence())


def _is_of_one_whole_node(finding: Finding, errors: Sequence[Clue]) -> bool:
    """Several ranks of one host fail, and only those of other hosts live to lose a peer."""
    if len(finding.hosts) != 1 or len(finding.ranks) < 2:
        return False
    spared = {clue.host for clue in errors if has_lost_a_peer(clue) and clue.attempt == finding.attempt} - {None}
    return bool(spared) and spared.isdisjoint(finding.hosts)


def _spares_only_the_first_node(finding: Finding, clues: Sequence[Clue]) -> bool:
    nodes = sum(clue.count for clue in clues if "once_a_node" in clue.fields and clue.attempt == finding.attempt)
    return bool(finding.ranks) and finding.ranks[0] * nodes == finding.ranks[-1] + 1 and nodes > 1


def _reason_of_kill(finding: Finding, own: Sequence[Clue]) -> str:
    """A scheduler's own word counts for more than the signal that it then sent."""
    said = [finding.details, *(clue.fields for clue in own)]
    stated = [str(fields["reason"]) for fields in said if "reason" in fields]
    if "cancelled" in stated[:1] and finding.confidence == "certain":
        stated = [reason for reason in stated if reason != "interrupt"]
    names = ("signal", "received", "sent")
    signals = [signal_name(str(fields.get(name, ""))) for fields in said for name in names]
    implied = [_SIGNAL_REASONS[signal] for signal in signals if signal in _SIGNAL_REASONS]
    if signal_name(str(finding.details.get("sent", ""))) == "TERM":  # what came after the first signal ended nothing
        implied = []
    pressed = ["interrupt" for clue in own if clue.kind == "python" and clue.cause == "job.killed"]
    return min(stated, key=lambda reason: reason == "cancelled") if stated else [*implied, *pressed, "unknown"][0]


def _action(finding: Finding, messages: Sequence[Signature]) -> Action:
    action = (messages[0].action if messages else None) or finding.action
    if finding.cause == "job.killed" and action != "fix_first":
        reason = finding.details["reason"]
        # A job that hangs meets its time limit too, and would only hang again.
        if reason == "preempted" or (reason == "time_limit" and finding.details.get("progressing")):
            action = "requeue"
        elif reason == "node_failure":
            action = "exclude_hosts" if finding.hosts else "requeue"
        elif reason == "hangup":
            action = "fix_first"
    if finding.confidence == "possible" or (action == "exclude_hosts" and not finding.hosts):
        return "investigate"
    return action


def _clues_of(finding: Finding, errors: Sequence[Clue]) -> list[Clue]:
    """Those on the lines that the finding quotes, in its order, and then the others of its cause."""
    quoted = {(line.source, line.line): at for at, line in reversed(list(enumerate(finding.evidence)))}
    own = [
        clue
        for clue in errors
        if (clue.source, clue.line) in quoted or (clue.cause, clue.attempt) == (finding.cause, finding.attempt)
    ]
    if finding.cause == "app.exception" and finding.ranks:  # another rank's exception is another finding
        ranks = {None, *finding.ranks}
        own = [clue for clue in own if clue.rank in ranks or (clue.source, clue.line) in quoted]
    return sorted(own, key=lambda clue: quoted.get((clue.source, clue.line), len(finding.evidence)))


def _shown(finding: Finding, diagnosis: Diagnosis, own: Sequence[Clue], stated: set[tuple[str, str]]) -> Shown:
    shown: Shown = defaultdict(set)
    for name, value in stated:
        shown[name].add(value)
    for name, fact in diagnosis.facts.items():
        shown[name].add(str(fact))
    if any(SLURM_OUTPUT.search(source.name) for source in diagnosis.sources):
        shown["scheduler"].add("slurm")
    # The finding's own line overrules the others, so that a placeholder is filled from it.
    shown |= {name: {value} for clue in reversed(own) for name, value in clue.fields.items() if name != "framework"}
    shown |= {name: {str(value)} for name, value in finding.details.items() if name != "framework"}
    if own and (named := _FILE_OF_ERROR.search(own[0].text)):
        shown["file"], shown["folder"] = {named[1]}, {posixpath.dirname(named[1]) or "."}
    shown["other_port"] = {str(next(port for port in count(_PORT + 1) if str(port) not in shown["busy_port"]))}
    return shown


def _frames(finding: Finding, own: Sequence[Clue], errors: Sequence[Clue]) -> list[Frame]:
    """Those in its tracebacks, and in any that passed its error on: a replica's, a worker's or NCCL's."""
    if not own:
        return []
    lead, traced = own[0], list(own[:8])
    if not (lead.raised and lead.raised.frames) or lead.raised.in_worker:
        fatal = (clue for clue in errors if clue.fatal and clue.raised and clue.kind != "launcher")
        beside = [clue for clue in fatal if (clue.source, clue.attempt) == (lead.source, finding.attempt)]
        same_rank = (clue for clue in beside if lead.rank is None or clue.rank in (None, lead.rank))
        traced += sorted(same_rank, key=lambda clue: abs(clue.number - lead.number))[:1]
    return [frame for clue in traced for frame in user_code.frames_in(user_code.stack_of(clue))]


def _fit_fixes(finding: Finding, messages: Sequence[Signature], general: Sequence[Fix], shown: Shown) -> None:
    # Fixes that the analysis worked out for this job and put at the top stay there.
    worked_out = next((at for at, fix in enumerate(finding.fixes) if fix in general), len(finding.fixes))
    if messages and messages[0].explanation:
        finding.explanation, finding.confirm = messages[0].explanation, ""
        finding.fixes, finding.futile = finding.fixes[:worked_out], []
    specific = [
        fix if at else structs.replace(fix, source=fix.source or signature.source)
        for signature in messages
        for at, fix in enumerate(signature.fixes)
    ]
    finding.fixes = _fitted([*finding.fixes[:worked_out], *specific, *finding.fixes[worked_out:]], shown)
    futile = _fitted([*(fix for signature in messages for fix in signature.futile), *finding.futile], shown)
    finding.futile = [fix for fix in futile if not fix.elsewhere]


def _fitted(fixes: Sequence[Fix], shown: Shown) -> list[Fix]:
    """Those that apply, and then those that do not. Of several that apply and share an id, the first is kept.

    One with a placeholder that the log cannot fill gives way to one without.
    """

    def filled(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: _value(found[1], shown), text)

    whole = {fix.id for fix in fixes if fix.id and _applies(fix, shown) and _can_be_filled(fix.text, shown)}
    fixes = [fix for fix in fixes if fix.id not in whole or _can_be_filled(fix.text, shown)]
    kept: dict[str, Fix] = {}
    for fix in sorted(fixes, key=lambda fix: not _applies(fix, shown)):
        fitted = structs.replace(fix, text=filled(fix.text), code=filled(fix.code), elsewhere=not _applies(fix, shown))
        kept.setdefault(fix.id if fix.id and not fitted.elsewhere else fitted.text + fitted.code, fitted)
    return list(kept.values())


def _value(name: str, shown: Shown) -> str:
    """A log is untrusted and a fix gets pasted into a shell, so only a plain word or path is taken from it."""
    values = shown.get(name, set())
    return min(values) if len(values) == 1 and _SAFE_TO_PASTE.fullmatch(min(values)) else name.upper()


def _applies(fix: Fix, shown: Shown) -> bool:
    return all(_holding(fix.when, shown)) and not any(_holding(fix.unless, shown))


def _can_be_filled(text: str, shown: Shown) -> bool:
    return all(_value(name, shown) != name.upper() for name in _PLACEHOLDER.findall(text))


def _holding(conditions: Conditions, shown: Shown) -> list[bool]:
    return [
        any(
            _matches(value, each)
            for value in shown.get(name, ())
            for each in ([wanted] if isinstance(wanted, str) else wanted)
        )
        for name, wanted in conditions.items()
    ]


def _matches(value: str, wanted: str) -> bool:
    """`wanted` is a word, or bounds such as ">=2.0,<2.4". A version is compared in as many parts as its bound has."""
    bounds = _BOUND.findall(wanted)
    if not bounds:
        return value.lower() == wanted.lower()
    version = _parts(value)
    return bool(version) and all(
        _COMPARISONS[sign](version[: len(_parts(bound))], _parts(bound)) for sign, bound in bounds
    )


def _parts(version: str) -> tuple[int, ...]:
    found = re.match(r"\d{1,18}(?:\.\d{1,18})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def _without_other_leads(clues: Sequence[Clue], finding: Finding, diagnosis: Diagnosis) -> list[Clue]:
    """An error that is a finding of its own does not lend its line of code to another."""
    leads = {
        (line.source, line.line) for other in diagnosis.findings if other is not finding for line in other.evidence[:1]
    }
    return [clue for clue in clues if (clue.source, clue.number) not in leads]
