"""Set aside the dumps of an earlier job. From torch 2.15 a rank may write none, and so leave an older one in place."""

from array import array
from collections.abc import Sequence
from pathlib import Path

from faultbook.diagnosis.scene import Scene
from faultbook.inputs import watch_record
from faultbook.inputs.intake import Intake
from faultbook.records.diagnosis import Unread
from faultbook.records.dumps import Dump

_SNAPSHOTS = (watch_record.RUNNING_SNAPSHOTS, watch_record.STOPPED_SNAPSHOTS)


def set_aside(intake: Intake, scenes: Sequence[Scene]) -> None:
    """Move them from the intake's dumps to its unread files."""
    dumps = [dump for dump in intake.dumps if dump.only_if_failed and not Path(dump.source).name.startswith(_SNAPSHOTS)]
    for dump in _leftovers(dumps, scenes):
        intake.dumps.remove(dump)
        intake.unread.append(Unread(dump.source, f"rank {dump.rank}: this dump is of an earlier job or launch"))


def _leftovers(dumps: list[Dump], scenes: Sequence[Scene]) -> list[Dump]:
    """A rank says in the log that it writes one."""
    last = scenes[-1]
    *wrote_earlier, wrote = ({c.rank for c in scene.clues if c.signature == "collective.dumping"} for scene in scenes)
    if any(wrote_earlier) and not wrote:
        return dumps
    shows_who_wrote = wrote and None not in wrote and not any("ranks_shown" in clue.fields for clue in last.clues)
    wrote |= {clue.rank for clue in last.clues if clue.kind == "hang"}  # a paste may end before it says so
    newest = max(dumps, key=_last_call_at, default=Dump())
    began, ranks = min(_call_times(newest), default=0), last.ranks()

    def is_leftover(dump: Dump) -> bool:
        if dump.timed_out_at() < began or dump.world_size != newest.world_size:
            return True
        is_unannounced = bool(shows_who_wrote) and dump.rank not in wrote  # or its node's log is missing
        return is_unannounced and (dump.rank in ranks or _last_call_at(dump) < began)

    return list(filter(is_leftover, dumps))


def _call_times(dump: Dump) -> list[float]:
    return [time for lane in dump.lanes.values() for time in array("d", lane.issued_at) if time]


def _last_call_at(dump: Dump) -> float:
    return max(_call_times(dump), default=0)
