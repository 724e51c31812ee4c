"""What has changed since a saved preflight. Nodes may differ between the two, as they do between allocations."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median_high
from typing import Any

from faultbook.cluster import across
from faultbook.cluster.hostlists import hosts_text
from faultbook.cluster.nodes import NODE
from faultbook.records.checks import ALL_NODES, Check, Checks, Status
from faultbook.units import rate_text

KEPT = 0.8  # of the baseline's rate, for links and collectives
_RANK: dict[Status, int] = {"pass": 0, "not_measured": 1, "warn": 2, "fail": 3}
_WORDS = {"pass": "passes", "not_measured": "is not measured", "warn": "warns", "fail": "fails"}


def _row(kind: str, status: Status, summary: str, **measured: Any) -> Check:
    return Check(id=f"baseline.{kind}", host=ALL_NODES, status=status, summary=summary, measured=measured)


def _statuses(result: Checks) -> dict[str, dict[str, Status]]:
    found: dict[str, dict[str, Status]] = defaultdict(dict)
    for check in result.checks:
        # A check of all nodes together changes its host with its verdict.
        found[check.id][ALL_NODES if "hosts" in check.measured else check.host] = check.status
    return found


def _check_changes(now: Checks, before: Checks) -> Iterator[Check]:
    earlier, later = _statuses(before), _statuses(now)
    for name, statuses in later.items():
        if name not in earlier:
            continue
        usual = Counter(earlier[name].values()).most_common(1)[0][0]
        changed = defaultdict(list)
        for host, status in statuses.items():
            if status != (was := earlier[name].get(host, usual)):
                changed[was, status].append(host)
        for (was, status), hosts in changed.items():
            worse = _RANK[status] > _RANK[was] or status == "not_measured"
            where = "" if hosts == [ALL_NODES] else f" on {hosts_text(hosts)}"
            summary = f"`{name}` now {_WORDS[status]}{where}. In the baseline: {was.replace('_', ' ')}."
            verdict: Status = "fail" if status == "fail" else "warn" if worse else "pass"
            yield _row("checks", verdict, summary, check=name, hosts=hosts, before=was, now=status)
    if dropped := [name for name, was in earlier.items() if name not in later and "pass" in was.values()]:
        yield _row("checks", "warn", f"These passed in the baseline, and did not run: {', '.join(dropped)}.")


def _fact_changes(now: Checks, before: Checks) -> Iterator[Check]:
    earlier, later = across.facts(before.checks), across.facts(now.checks)
    for kind in later:
        for name in dict.fromkeys([*later[kind], *earlier[kind]]):
            old, new = earlier[kind].get(name, {}), later[kind].get(name, {})
            if kind == "settings":  # a variable that no node sets has no entry
                old, new = old or {ALL_NODES: None}, new or {ALL_NODES: None}
            if not old:
                continue
            usual = Counter(old.values()).most_common(1)[0][0]
            changed = defaultdict(list)
            for host, value in new.items():
                if not across.alike(name, was := old.get(host, usual), value):
                    changed[tuple(across.value_text(kind, name, each) for each in (was, value))].append(host)
            for (was, value), hosts in changed.items():
                summary = f"{name} was {was}, and is now {value} on {hosts_text(hosts)}."
                yield _row(kind, "warn", summary, what=name, hosts=hosts, before=was, now=value)


def _network_rates(result: Checks) -> dict[str, float]:
    """Named by all that a rate depends on, so that only like is compared with like."""
    found = defaultdict(list)
    for check in result.checks:
        measured = check.measured
        if check.id == "collective.links" and measured.get("typical_bytes_per_s"):
            found[f"A typical link on {measured['backend']}"].append(measured["typical_bytes_per_s"])
        if check.id == "collective.bandwidth" and "busbw_bytes_per_s" in measured:
            where = f"{measured['world_size']:,} ranks on {measured.get('nodes', 1):,} nodes"
            size = max(point["bytes"] for point in measured["points"] if point["op"] == "all_reduce")
            name = f"all_reduce of {size:,} bytes on {measured['backend']} ({where})"
            found[name].append(measured["busbw_bytes_per_s"])
    return {name: median_high(values) for name, values in found.items()}


def _rate_changes(now: Checks, before: Checks) -> Iterator[Check]:
    def row(name: str, old: float, new: float, kept: float, words: list[str]) -> Check:
        summary = f"{name}: {words[1]}, against {words[0]} in the baseline ({new / old - 1:+.0%})."
        return _row("rates", "warn" if new < kept * old else "pass", summary, what=name, before=old, now=new)

    earlier, later = _network_rates(before), _network_rates(now)
    for name, new in later.items():
        if name in earlier:
            yield row(name, earlier[name], new, KEPT, [rate_text(earlier[name]), rate_text(new)])
        else:
            yield _row("rates", "not_measured", f"{name}: the baseline has no such figure.")
    own_before = across.own_rates(before.checks)
    for name, by_host in across.own_rates(now.checks).items():
        if by_host and own_before[name]:
            old, new = median_high(own_before[name].values()), median_high(by_host.values())
            words = [across.figure_text(name, rate) for rate in (old, new)]
            yield row(f"The median node's {name}", old, new, across.RATES[name][1], words)


def compare(now: Checks, before: Checks) -> Checks:
    """Worst first. A check that has begun to fail is a failure, and any other change for the worse a warning."""
    changes = [*_check_changes(now, before), *_fact_changes(now, before)]
    if not changes:
        summary = f"No status, version, limit or setting differs from the baseline of {before.created}."
        changes.append(_row("checks", "pass", summary))
    changes += _rate_changes(now, before)
    old, new = ({check.host for check in result.checks if check.id == NODE} for result in (before, now))
    if old != new:
        sides = [f"{word}: {hosts_text(hosts)}." for word, hosts in (("New", new - old), ("Gone", old - new)) if hosts]
        summary = f"{' '.join(sides)} A new node is compared with what was usual in the baseline."
        changes.append(_row("nodes", "pass", summary, added=sorted(new - old), removed=sorted(old - new)))
    for change in changes:
        change.optional = change.status == "not_measured"
    return Checks(checks=sorted(changes, key=lambda check: -_RANK[check.status]), probe="baseline")
