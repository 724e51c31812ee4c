"""Tell apart launches that each wrote files of their own, by a counter, a time or a job id in the files' names.

A log is of an earlier launch only if a later one has the same name but for that. Another stage, seed or rank has not.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from msgspec import Struct

from faultbook.diagnosis.chronology import last_time
from faultbook.diagnosis.exits import is_own_death
from faultbook.diagnosis.launch_signs import closes
from faultbook.diagnosis.ranking import WAITING
from faultbook.diagnosis.user_code import scripts
from faultbook.inputs.clocks import OPENED_WITHIN_S, in_year, time_of
from faultbook.inputs.clues import Clue
from faultbook.inputs.course import Course
from faultbook.inputs.steps import longest_series
from faultbook.many_jobs.grouping import by_job

_COUNTER = re.compile(
    r"(?i)(?:(?<![a-z])(?:attempt|restart|retry|try)[._=-]?"
    r"|(?<=_[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}/)[\w-]+/(?=\d+\.log))"  # a pod's container
    r"(\d{1,4})(?!\d)"
)
_STAMP = re.compile(
    r"(?<!\d)(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_./T]?(\d\d)[-_.:]?(\d\d)(?:[-_.:]?(\d\d))?(?!\d)"
    r"(?:-[a-z0-9]{8}(?=/files/))?"  # W&B's id of the run
)


def in_turns(clues: dict[str, list[Clue]], courses: dict[str, Course]) -> list[list[str]]:
    """The logs, oldest launch first. `clues` are by log."""
    if any(own[0].node for own in clues.values()):  # torchrun's console tells of its --log-dir
        earlier = _unreported_runs(clues, courses)
        return [*earlier, [source for source in courses if not any(source in logs for logs in earlier)]]
    series = [*_by_counter(courses)] or [*_by_stamp(clues, courses)] or [*_by_job(clues, courses)]
    # For each log, how many launches came after its own.
    ages = {source: age for own in series for age, logs in enumerate(reversed(own)) for source in logs}
    turns = defaultdict(list)
    for source in courses:
        turns[ages.get(source, 0)].append(source)
    if all(courses[source].blank for source in turns[0]) or _only_evaluates(turns[0], courses):
        return [list(courses)]
    return [turns[age] for age in sorted(turns, reverse=True)]


def _unreported_runs(clues: dict[str, list[Clue]], courses: dict[str, Course]) -> list[list[str]]:
    """The logs of each earlier run in a --log-dir whose end no console reports, oldest first.

    A folder there is of one run on one node. So one that has a rank of a later folder is of an earlier run.
    """
    runs: dict[str, list[Clue]] = defaultdict(list)
    for own in clues.values():
        runs[own[0].node] += own
    reports = [clue.time for clue in runs.pop("", []) if clue.marks == "agent_failure" and clue.time]
    logs = {run: [source for source in courses if source.startswith(run)] for run in runs}
    ended = {run: time for run in runs if (time := last_time(runs[run], (courses[log] for log in logs[run])))}
    ranks = {run: {clue.rank for clue in runs[run]} - {None} for run in ended}

    def is_unreported(run: str) -> bool:
        repeats = (other for other in ended if ranks[other] & ranks[run] and not _are_stages(runs[run], runs[other]))
        next_end = min((ended[other] for other in repeats if ended[other] > ended[run]), default=None)
        return next_end is not None and not any(int(ended[run]) <= time < int(next_end) for time in reports)

    return [logs[run] for run in sorted(filter(is_unreported, ended), key=ended.__getitem__)]


def _are_stages(first: list[Clue], second: list[Clue]) -> bool:
    """They failed in different scripts, as training and its evaluation do."""
    one, other = scripts(first), scripts(second)
    return bool(one and other and one.isdisjoint(other))


def _named_alike(sources: Iterable[str], varying: re.Pattern[str]) -> Iterator[list[tuple[re.Match[str], str]]]:
    """Each set of logs whose names differ only in the last match of `varying`, with those matches."""
    alike = defaultdict(list)
    for source in sources:
        for found in [*varying.finditer(source)][-1:]:
            alike[varying.sub(lambda each: each.string[each.start() : each.start(1)], source)].append((found, source))
    return (own for own in alike.values() if len(own) > 1)


def _by_counter(sources: Iterable[str]) -> Iterator[list[list[str]]]:
    for own in _named_alike(sources, _COUNTER):
        yield [[source] for _, source in sorted(own, key=lambda pair: int(pair[0][1]))]


def _by_stamp(clues: dict[str, list[Clue]], courses: dict[str, Course]) -> Iterator[list[list[str]]]:
    """A launch begins with a log that was opened after the logs before it had fallen silent."""
    for own in _named_alike(courses, _STAMP):
        stamped = ((time_of("{}-{}-{} {}:{}:{}".format(*found.groups("00"))), source) for found, source in own)
        launches: list[list[str]] = []
        free_at = 0.0
        for opened, source in sorted((time, source) for time, source in stamped if time):
            if opened >= free_at:
                launches.append([])
            launches[-1].append(source)
            ended = in_year(last_time(clues.get(source, []), [courses[source]]) or opened, opened)
            is_over = ended > opened and any(clue.marks == "table_row" for clue in clues.get(source, ()))
            free_at = max(free_at, int(ended), opened + (0 if is_over else OPENED_WITHIN_S))
        yield launches


def _by_job(clues: dict[str, list[Clue]], courses: dict[str, Course]) -> Iterator[list[list[str]]]:
    """Jobs that ran one after another. They may be unrelated, so the last must have failed too, or have resumed."""
    logs = by_job(courses)
    jobs = [_Job([clue for log in own for clue in clues.get(log, ())], [courses[log] for log in own]) for own in logs]
    in_turn = len(jobs) > 1 and all(later.follows(earlier) for earlier, later in pairwise(jobs))
    if in_turn and (jobs[-1].fails_itself or jobs[-1].resumes(jobs[:-1])):
        yield logs


class _Job(Struct):
    clues: list[Clue]
    courses: list[Course]

    @property
    def fails_itself(self) -> bool:
        own = (clue for clue in self.clues if clue.role == "cause" and clue.cause not in WAITING)
        died = any(map(closes, own)) or any(map(is_own_death, self.clues))
        return died and not any(clue.surely_finishes for clue in self.clues)

    def follows(self, earlier: "_Job") -> bool:
        """It began after the other had ended, and is not that one's next stage."""
        ended, opened = last_time(earlier.clues, earlier.courses), [each.opened for each in self.courses if each.opened]
        if not (ended and opened) or _are_stages(earlier.clues, self.clues):
            return False
        return all(in_year(time, ended) > ended for time in opened)

    def resumes(self, earlier: list["_Job"]) -> bool:
        says_so = any("resumes" in clue.fields for clue in self.clues)
        return says_so and any(job.loops() & self.loops() for job in earlier)

    def loops(self) -> set[str]:
        return {step.series for course in self.courses for step in (*course.steps, *course.tail.steps())}


def _only_evaluates(sources: list[str], courses: dict[str, Course]) -> bool:
    """Evaluating after a failure mends nothing."""
    steps = [step for source in sources for step in longest_series(courses[source].tail.steps())]
    return bool(steps) and all(step.evaluates for step in steps)
