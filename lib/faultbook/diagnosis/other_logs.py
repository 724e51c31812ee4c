"""Fit a log that shows fewer launches than another to that one's.

Often only rank 0 prints steps. The log of another node then ends with its last error, however many launches followed.
"""

from bisect import bisect_left
from collections.abc import Iterable

from faultbook.diagnosis.ranking import WAITING
from faultbook.inputs.clocks import in_year
from faultbook.inputs.clues import Clue
from faultbook.inputs.course import Course
from faultbook.inputs.lines import shape, split
from faultbook.inputs.steps import work_after

# Most nodes report one failure within the first of these. One that waits for a timeout does so within the second.
_ONE_FAILURE_S, _AFTER_TIMEOUT_S = 20, 35 * 60


class Launches:
    """Those of the log that shows most. `lines` holds the last line of each but the last."""

    def __init__(self, clues: list[Clue], lines: list[int]) -> None:
        self._each: list[list[Clue]] = [[] for _ in range(len(lines) + 1)]
        for clue in clues:
            self._each[bisect_left(lines, clue.number)].append(clue)
        self._failed_at = {at: time for at, own in enumerate(self._each) if (time := _failed_at(own))}

    def missed_by(self, clues: list[Clue], lines: list[int]) -> int:
        """How many launches came after the last that another log shows."""
        last = len(self._each) - 1
        own = [clue for clue in clues if not lines or clue.number > lines[-1]]
        if len(lines) >= last or not own:
            return 0
        if own[0].node and (reported_in := self._first_to_fail_after(own)) is not None:
            return last - max(reported_in, len(lines))
        if not _has_failed(own):
            return 0
        time = _failed_at(own)
        apart = {at: abs(time - other) for at, other in self._failed_at.items() if time and at >= len(lines)}
        if apart and min(apart.values()) <= _ONE_FAILURE_S:
            return last - min(apart, key=apart.__getitem__)
        if _has_failed(self._each[last]) or not _has_failed(self._each[last - 1]):
            return 0
        if own[0].node and any(clue.launcher == "torchrun" for clue in self._each[last - 1]):
            return 1  # a worker's file of --log-dir, whose death torchrun would have reported again
        # A launch does not finish in peace after one of its nodes has died.
        finish = next((clue for clue in reversed(self._each[last]) if clue.surely_finishes), None)
        if finish is None or not any(clue.fatal and (clue.rank is not None or clue.kind == "launcher") for clue in own):
            return 0
        if time and finish.shared_time:
            return int(time < finish.shared_time)
        if last - 1 in apart:
            return int(apart[last - 1] <= _AFTER_TIMEOUT_S)
        earlier = _causes(self._each[last - 1])
        return int(not earlier or _causes(own) <= earlier)

    def _first_to_fail_after(self, worker: list[Clue]) -> int | None:
        """A traceback has no time. But torchrun reports a worker's death after the last time in that one's file."""
        alive_at = max((clue.shared_time or clue.not_before or 0 for clue in worker), default=0)
        # Hours later may be the same moment in another time zone.
        return next((at for at, time in self._failed_at.items() if 0 <= time - int(alive_at) <= _AFTER_TIMEOUT_S), None)


def _causes(clues: list[Clue]) -> set[str | None]:
    return {clue.cause for clue in clues if clue.fatal and clue.role == "cause" and clue.cause not in WAITING}


def _has_failed(clues: list[Clue]) -> bool:
    return any(clue.fatal or (clue.cause == "job.killed" and clue.role == "cause") for clue in clues)


def _failed_at(clues: list[Clue]) -> float | None:
    return min((clue.shared_time for clue in clues if clue.shared_time and _has_failed([clue])), default=None)


def relaunched_in_stdout(clues: list[Clue], course: Course, quiet: Iterable[Course]) -> int | None:
    """The line after which stderr shows another launch, whose steps are in one of the logs that hold no error.

    After a launcher's report it repeats a line of its opening, and the steps come later than that by the clock.
    """
    last = max((clue for clue in clues if clue.role != "fact"), key=lambda clue: clue.last_line, default=None)
    if last is None or last.kind != "launcher":
        return None
    opening = {shape(line.body.encode()) for row in course.opening for line in split(row)}
    again = (line for number, line in course.tail.messages() if number > last.last_line)
    began = next((line.own_time for line in again if line.own_time and shape(line.body.encode()) in opening), None)
    if began is None:
        return None
    for other in quiet:
        steps = other.tail.steps()
        reference = next((step.time for step in steps if step.time), None)
        if reference and work_after(steps, in_year(began, reference)):
            return last.last_line
    return None
