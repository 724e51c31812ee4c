"""Write up a failure that no line explains: the rank to look at, and the lines that are worth reading."""

from msgspec import Struct

from faultbook.diagnosis import departures, exits, tasks
from faultbook.diagnosis.blame import about_launcher, about_lost_peers, name_culprits
from faultbook.diagnosis.findings import frames_of, one_of_each
from faultbook.diagnosis.outcome.severity import is_complaint
from faultbook.diagnosis.scene import NCCL_FAILURE, Scene
from faultbook.inputs.clues import Clue
from faultbook.inputs.lines import Line
from faultbook.inputs.matching import reads_like_error
from faultbook.inputs.meaning import CUT_OFF
from faultbook.records.diagnosis import Confidence, Evidence, Finding
from faultbook.units import ranks_text

_LAST_WORDS_LINES = 40  # a peer's traceback or a scheduler's report may stand between
_AFTER_AN_ERROR = "aborted after a previous error"  # of any kind
_EXITED_EARLY = "So it had exited with 0 before they were done, unless a second torchrun on this host ran it."


class _LostRank(Struct):
    ranks: list[int]
    summary: str
    line: Clue | None = None  # that shows it
    exited_with_0: bool = False  # as far as the launcher shows
    as_cause: Confidence | None = None  # how surely its leaving is the cause; with None the cause stays unknown


def unexplained(signs: list[Clue], scene: Scene) -> Finding:
    victims = scene.victims()
    cut_off = [clue for clue in signs if clue.signature == CUT_OFF.id]
    ended = [
        clue
        for clue in signs
        if clue in scene.exits or clue.marks == "child_traceback" or clue.signature == "launcher.lightning.deadlock"
    ]
    in_cuda = [clue for clue in signs if clue.signature == NCCL_FAILURE]
    complaints = [clue for clue in signs if is_complaint(clue)]
    anonymous = any(clue.raised and clue.rank is None for clue in complaints)
    silent = (
        [] if anonymous else [clue for clue in ended + cut_off if clue.rank is not None and clue.rank not in victims]
    )
    if complaints and (first := [clue for clue in scene.first_exits(complaints[0].source) if clue in silent]):
        silent = ended = first
    names_no_peer = all(_names_no_peer(clue) for clue in complaints if _AFTER_AN_ERROR not in clue.text)
    lost_a_peer = victims and not (silent or in_cuda or names_no_peer)
    gone = _lost_rank(complaints[0], victims, scene) if lost_a_peer else None
    lacks = ""
    if in_cuda:
        silent, summary = in_cuda, "A CUDA call failed inside NCCL, and the log does not show why."
    elif complaints and not silent and names_no_peer:
        summary = _of_nccl(complaints)
    elif gone:
        summary = gone.summary
    elif complaints and not silent:
        summary = "These lines report an error that began elsewhere. No line here says why a peer failed or left early."
    elif cut_off and not any(exits.is_exit(clue) for clue in ended):
        summary, lacks = "A traceback is cut off before its exception, which is the line that matters.", "exception"
    elif code := next((clue.fields["code"] for clue in ended if "code" in clue.fields), None):
        summary = f"A process exited with code {code}, and no error that faultbook knows says why."
        lacks = "traceback" if 0 < int(code) < 128 and not any(clue.raised for clue in signs) else ""
    elif said := next((clue.summary for clue in signs if clue.summary and clue.kind in ("exit", "last_line")), None):
        summary = said
    else:
        summary = "The job was torn down, and the error that began it is not in this log."
    finding = scene.catalogue["unknown"].finding("possible", summary)
    if gone and gone.as_cause:
        finding = scene.catalogue["collective.absent_rank"].finding(gone.as_cause, summary)
    if lacks:
        finding.details["lacks"] = lacks
    finding.evidence = one_of_each([*silent[:1], *signs]) + [frame for clue in cut_off[:1] for frame in frames_of(clue)]
    if not cut_off:
        finding.evidence[1:1] = _last_words([clue for clue in signs if not silent or clue.source == silent[0].source])
    if gone and gone.line:
        finding.evidence.insert(1, gone.line.evidence())
    finding.evidence = [line for line in finding.evidence if line.text.strip() != "Last error:"] or finding.evidence
    name_culprits(finding, silent, scene)
    if gone:
        finding.ranks = gone.ranks
        finding.details |= {"left_with": 0} if gone.exited_with_0 else {}
    elif complaints and not finding.ranks:
        finding.notes += about_lost_peers(scene.clues)
    elif code := next((clue.fields["code"] for clue in silent if exits.is_plain_status(clue)), None):
        finding.details["left_with"] = int(code)
    stages = {(clue.rank, clue.raised.stage) for clue in complaints if clue.raised and clue.fatal}
    if not silent and stages == {(0, "saving")} and any(clue.surely_finishes for clue in scene.clues):
        finding.details["stuck_in"] = "saving"
    finding.notes += about_launcher(finding, scene)
    if finding.confidence == "possible":
        finding.notes.append(
            "Read the lines just before the first one quoted, and the same moment in other nodes' logs."
        )
    return finding


def _lost_rank(complaint: Clue, victims: set[int], scene: Scene) -> _LostRank | None:
    """The peer that the victims lost, by the best sign that the log has."""
    size = scene.facts.get("world_size", 0)
    only_other = _only_rank_besides(victims, size)
    if ended := departures.left_unlisted(scene.clues, complaint, size):
        summary = f"The others lost {ranks_text(ended)}, which had left the program before they were done."
        return _LostRank(sorted(ended), summary, line=ended[min(ended)], exited_with_0=True, as_cause="likely")
    if left := tasks.left_quietly(scene.clues, victims, size):
        summary = f"The others lost {ranks_text(left)}. srun reports no failure there, so it may have exited with 0."
        return _LostRank(left, summary, exited_with_0=True)
    if _is_beyond_the_table(victims, scene):
        who = f"{ranks_text(only_other)}, which" if only_other else "a rank of this node that"
        summary = f"The others lost {who} torchrun does not list as failed. {_EXITED_EARLY}"
        return _LostRank(only_other, summary, exited_with_0=True, as_cause="possible")
    if exiting := departures.just_exited(scene.clues, complaint):
        summary = f"The others lost a peer just after {ranks_text(exiting)} began to exit. No line here says why."
        return _LostRank(sorted(exiting), summary, line=exiting[min(exiting)])
    if only_other:
        summary = f"Only {ranks_text(only_other)} does not report a lost peer. No line here says why it left."
        return _LostRank(only_other, summary)
    return None


def _of_nccl(errors: list[Clue]) -> str:
    if reason := next((clue.fields["last_error"] for clue in errors if "last_error" in clue.fields), None):
        said = reason.replace("`", "'")
        return f"NCCL failed, and faultbook does not know what follows its `Last error:`, which is: {said}"
    return "NCCL failed, and the log does not show why. With `NCCL_DEBUG=WARN` it gives its reason."


def _only_rank_besides(victims: set[int], world_size: int) -> list[int]:
    are_all_but_one = len(victims) == world_size - 1 and max(victims) < world_size
    return sorted(set(range(world_size)) - victims) if are_all_but_one else []


def _is_beyond_the_table(victims: set[int], scene: Scene) -> bool:
    """The lost peer was on this host, and torchrun lists only ranks that lost it."""
    was_local = any("peer_was" in clue.fields for clue in scene.clues)
    return was_local and {row.rank for row in departures.whole_table(scene.clues)} == victims


def _names_no_peer(complaint: Clue) -> bool:
    """NCCL's general errors may as well be this process's own."""
    return complaint.signature == "peer.nccl_error" and "remote process" not in complaint.text


def _last_words(signs: list[Clue]) -> list[Evidence]:
    """What was printed before the first report of an exit: the last unknown line that reads like an error, if any."""
    report = next((clue for clue in signs if clue.before), None)
    if report is None or report.before is None:
        return []
    known = {clue.line for clue in signs if clue.source == report.source}
    messages = report.before.messages(_LAST_WORDS_LINES)
    suspect = [(number, line) for number, line in messages if number not in known and reads_like_error(line)]
    last = messages[-2:] if report is signs[0] else _before_traceback(signs[0], report)
    last = suspect[-1:] if suspect and suspect[-1] not in last else last
    return [Evidence(report.source, number, line.text[:400]) for number, line in last]


def _before_traceback(victim: Clue, report: Clue) -> list[tuple[int, Line]]:
    """The line above a victim's traceback may be the last of the rank that it lost, as from `sys.exit(message)`."""
    if not (report.before and victim.raised and victim.raised.start and victim.source == report.source):
        return []
    above = [(number, line) for number, line in report.before.messages() if number < victim.raised.start]
    return [(number, line) for number, line in above[-1:] if line.rank is None or line.rank != victim.rank]
