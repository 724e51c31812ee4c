"""Find the hosts that a hardware fault names, or whose jobs fail more often than chance explains."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import comb
from typing import NamedTuple

from faultbook.causes.catalogue import Catalogue
from faultbook.many_jobs.rows import short
from faultbook.records.jobs import HostCount, JobRow, SuspectHost
from faultbook.units import counted, listed, natural

# How often a cluster with no bad host may still get a suspect, however many hosts it has.
FALSE_ALARM_RATE = 0.01


class JobOnHosts(NamedTuple):
    """A job that could have shown a fault of its machines."""

    nodes: frozenset[str]
    failed: bool


def _blames_machine(row: JobRow, catalogue: Catalogue) -> bool:
    if row.cause is None:
        return False
    cause = catalogue[row.cause]
    # A hang can be a machine's doing, but not one whose log shows a bug in the job's own logic.
    own_bug = row.action == "fix_first" and cause.action != "fix_first"
    return (cause.machine and not own_bug) or row.reason == "node_failure" or bool(_named(row))


def _named(row: JobRow) -> set[str]:
    return set(map(short, row.hosts)) if row.action == "exclude_hosts" else set()


def counts(rows: Sequence[JobRow], catalogue: Catalogue) -> list[HostCount]:
    """Those with the most failures first."""
    found: dict[str, HostCount] = {}
    for row in rows:
        for host in {*row.nodes, *_named(row)}:
            count = found.setdefault(host, HostCount(host, 0, 0, 0))
            count.total += 1
            if _blames_machine(row, catalogue):
                count.failed += 1
            elif row.outcome == "failed":
                count.failed_otherwise += 1
    return sorted(found.values(), key=lambda count: (-count.failed, natural(count.host)))


def _chance(own: Sequence[JobOnHosts], by_size: Counter[tuple[int, bool]]) -> float:
    """That jobs drawn at random hold as many failures as `own`: Fisher's exact test.

    A large job fails more often whichever hosts it has, so jobs are drawn among those of about their own size.
    """
    chances = [1.0]  # of 0, 1, 2, ... failures
    for size, drawn in Counter(len(trial.nodes).bit_length() for trial in own).items():
        failed, sound = by_size[size, True], by_size[size, False]
        ways = comb(failed + sound, drawn)
        among = [comb(failed, k) * comb(sound, drawn - k) / ways for k in range(min(drawn, failed) + 1)]
        together = [0.0] * (len(chances) + len(among) - 1)
        for before, earlier in enumerate(chances):
            for more, chance in enumerate(among):
                together[before + more] += earlier * chance
        chances = together
    return sum(chances[sum(trial.failed for trial in own) :])


def _unlucky(trials: Sequence[JobOnHosts]) -> list[tuple[list[str], float]]:
    """The worst host, then the worst among the jobs without it, and so on: its neighbours fail with it, blamelessly.

    Hosts that were always given out together cannot be told apart, so they come as one group.
    """
    found: list[tuple[list[str], float]] = []
    while True:
        by_host: dict[str, list[int]] = defaultdict(list)
        for at, trial in enumerate(trials):
            for host in trial.nodes:
                by_host[host].append(at)
        alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for host, used in by_host.items():
            alike[tuple(used)].append(host)
        by_size = Counter((len(trial.nodes).bit_length(), trial.failed) for trial in trials)
        chances = {used: _chance([trials[at] for at in used], by_size) * len(alike) for used in alike}
        worst = min(chances, key=chances.__getitem__, default=None)
        if worst is None or chances[worst] > FALSE_ALARM_RATE:
            return found
        found.append((sorted(alike[worst], key=natural), chances[worst]))
        trials = [trial for trial in trials if alike[worst][0] not in trial.nodes]


def suspects(rows: Sequence[JobRow], catalogue: Catalogue) -> list[SuspectHost]:
    named = Counter(host for row in rows for host in _named(row))
    placed = [row for row in rows if row.nodes or _named(row)]
    # A job that died of its own bug tells nothing of its machines, and one whose fault names a host is explained.
    trials = [
        JobOnHosts(frozenset(row.nodes), _blames_machine(row, catalogue))
        for row in placed
        if not (_named(row) or row.tells_nothing or (row.action == "fix_first" and not _blames_machine(row, catalogue)))
    ]
    unlucky = {host: (group, chance) for group, chance in _unlucky(trials) for host in group}
    failures = sum(_blames_machine(row, catalogue) for row in placed)
    found = []
    for count in counts(rows, catalogue):
        host = count.host
        group, chance = unlucky.get(host, ([], None))
        if host not in named and (not group or named.keys() & group):
            continue
        suspect = SuspectHost(host=host, failed=count.failed, total=count.total, named=named[host], chance=chance)
        suspect.failed_elsewhere, suspect.total_elsewhere = failures - count.failed, len(placed) - count.total
        reasons = [f"A hardware fault names it in {counted(named[host], 'job')}."] * (host in named)
        reasons += ["Its jobs fail more often than chance explains."] * bool(group)
        if twins := [other for other in group if other != host and host not in named]:
            reasons.append(f"It always ran with {listed(twins)}, so the fault may be there.")
        suspect.why = " ".join(reasons)
        found.append(suspect)
    return found
