"""Judge what the nodes measured together: links, the sweep, clocks and the shared folder."""

import errno
from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import Any

from faultbook.classes.collectives import checks as collectives
from faultbook.classes.storage import fixes as storage_fixes
from faultbook.cluster import links
from faultbook.cluster.hostlists import hosts_text
from faultbook.cluster.nodes import Link, Node
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Status
from faultbook.units import duration_text, ranks_text, rate_text
from faultbook.workers.shared_files import PATIENCE_S

ALL = "all nodes"  # the host of a check that is about no node in particular
SKEW_S, LATE_S = 1.0, 1.0

_INTERFACE = Fix(
    "Name the interface that reaches the other nodes, and open the firewall between them on all ports.",
    "export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0  # yours, from `ip -br addr`",
)
_PORT = Fix("On the slow node, compare each port's rate and error counters with a sound node's.", "ibstat\nip -s link")
_PATH = Fix("Both ends are fast with other nodes, so look at the switches between them, or at others' traffic.")


def _check(
    name: str, status: Status, summary: str, hosts: Sequence[str] = (), fixes: Sequence[Fix] = (), **measured: Any
) -> Check:
    """`hosts` are the nodes at fault."""
    host = hosts[0] if len(hosts) == 1 else ALL
    measured = {"hosts": list(hosts), **measured}
    return Check(id=name, host=host, status=status, summary=summary, measured=measured, fixes=list(fixes))


def _unmeasured(name: str, nodes: Sequence[Node], **measured: Any) -> Check:
    if len(nodes) == 1 and nodes[0].nodes == 1:
        check = _check(name, "not_measured", "It needs two nodes.", **measured)
        check.host, check.optional = nodes[0].host, True
        return check
    together = any(node.launcher == "torchrun" for node in nodes)
    why = "Too few nodes reached this step together." if together else "It needs the nodes together, under torchrun."
    return _check(name, "not_measured", why, **measured)


def _matrix(found: links.Rates, host_of: dict[int, str]) -> list[dict[str, Any]]:
    """For each pair of nodes and direction, the rate of its slowest pair of ranks."""
    slowest: dict[tuple[str, str], float] = {}
    for (source, target), rate in found.best.items():
        hosts = host_of[source], host_of[target]
        slowest[hosts] = min(rate, slowest.get(hosts, rate))
    return [
        {"from": source, "to": target, "bytes_per_s": rate, "slow": found.is_slow(rate)}
        for (source, target), rate in slowest.items()
    ]


def _slow_rank_text(rank: int, found: links.Rates) -> str:
    ways = (("sends", found.sending[rank]), ("receives", found.receiving[rank]))
    slow = [f"{verb} at {rate_text(rate)}" for verb, rate in ways if found.is_slow(rate)]
    return f"{' and '.join(slow)} at best" if any(rate for _, rate in ways) else "reaches no other node"


def _link_verdict(
    found: links.Rates, host_of: dict[int, str], tried: list[Link], backend: str
) -> tuple[Status, str, list[Fix]]:
    def error_of(ranks: set[int]) -> str:
        return next((f" {link.error}" for link in tried if link.error and link.source in ranks), "")

    typical = f"against a typical {rate_text(found.typical)} on {backend}"
    if not found.typical:
        return "fail", f"No link between nodes works on {backend}.{error_of(set(host_of))}", [_INTERFACE]
    if slow := found.slow_ranks():
        worst = min(slow, key=lambda rank: min(found.sending[rank], found.receiving[rank]))
        hosts = {host_of[rank] for rank in slow}
        who = f"{hosts_text(hosts)} ({ranks_text(slow)})"
        who = who if len(hosts) == 1 else f"{who} are slow. The worst, {host_of[worst]},"
        error = error_of({worst}) if found.sending[worst] == 0 else ""
        return "fail", f"{who} {_slow_rank_text(worst, found)}, {typical}.{error}", [_INTERFACE if error else _PORT]
    if odd := found.unexplained():
        source, target = worst_link = min(odd, key=lambda pair: found.best[pair])
        link = f"The link from {host_of[source]} to {host_of[target]}"
        more = f" {len(odd) - 1:,} more are slow." if len(odd) > 1 else ""
        if not found.best[worst_link]:
            return "fail", f"{link} does not work.{more}{error_of({source})}", [_INTERFACE]
        two = len(set(host_of.values())) == 2
        blame = "A third node would tell which end is at fault." if two else "No one node explains it."
        summary = f"{link} carries {rate_text(found.best[worst_link])}, {typical}.{more} {blame}"
        return "warn", summary, [_PORT if two else _PATH]
    span = f"{rate_text(min(found.best.values()))} to {rate_text(max(found.best.values()))}"
    return "pass", f"No node stands out: {len(found.best):,} links carry {span} on {backend}.", []


def judge_links(nodes: Sequence[Node], gone: set[str]) -> Check:
    """A link that failed because its other end is `gone` says nothing about the network."""
    host_of = {rank: node.host for node in nodes for rank in node.ranks}
    there = {rank for rank, host in host_of.items() if host not in gone}
    tried = [
        link
        for node in nodes
        for link in node.readings.links
        if {link.source, link.target} <= (there if link.error else host_of.keys())
    ]
    if not tried:
        return _unmeasured("collective.links", nodes, slow_ranks=[])
    found = links.rates(tried)
    backend = next(node.readings.backend for node in nodes if node.readings.links)
    status, summary, fixes = _link_verdict(found, host_of, tried, collectives.BACKENDS[backend])
    return _check(
        "collective.links",
        status,
        summary,
        list(dict.fromkeys(host_of[rank] for rank in found.slow_ranks())),
        fixes,
        slow_ranks=found.slow_ranks(),
        backend=backend,
        rounds=max(node.readings.rounds for node in nodes),
        typical_bytes_per_s=found.typical,
        links=_matrix(found, host_of),
    )


def judge_sweep(nodes: Sequence[Node], gone: set[str]) -> list[Check]:
    if not any(node.launcher == "torchrun" for node in nodes):
        return []  # each node has swept by itself
    sweeps = [node.readings.sweep for node in nodes if node.readings.sweep]
    sweep = min(sweeps, key=lambda sweep: "error" in sweep, default=None)
    if sweep is None or ("error" in sweep and gone):
        return [_check("collective.bandwidth", "not_measured", "Too few nodes reached the sweep together.")]
    alone = sweep["nodes"] == 1
    host = nodes[0].host if len(nodes) == 1 else ALL
    checks = [collectives.bandwidth(sweep, host, "on one node" if alone else f"across {sweep['nodes']:,} nodes")]
    checks[0].measured["nodes"] = sweep["nodes"]
    reasons = [node.readings.why_not_nccl for node in nodes if node.readings.why_not_nccl]
    return checks + [collectives.without_nccl(host, reason) for reason in reasons[:1]]


def judge_clocks(nodes: Sequence[Node]) -> Check:
    bounds = {node.host: node.readings.clock_s for node in nodes if node.readings.clock_s}
    if len(bounds) < 2:
        return _unmeasured("cluster.clock", nodes)
    usual_low, usual_high = median_low(bounds.values())
    ahead = {host: (low + high - usual_low - usual_high) / 2 for host, (low, high) in bounds.items()}
    off = [host for host, (low, high) in bounds.items() if low - usual_high > SKEW_S or usual_low - high > SKEW_S]
    if not off:
        spread = max(high for _, high in bounds.values()) - min(low for low, _ in bounds.values())
        return _check("cluster.clock", "pass", f"The clocks agree within {duration_text(spread)}.", ahead_s=ahead)
    worst = max(off, key=lambda host: abs(ahead[host]))
    by = f"{duration_text(abs(ahead[worst]))} {'ahead of' if ahead[worst] > 0 else 'behind'} the others"
    also = f" Also off: {hosts_text(set(off) - {worst})}." if len(off) > 1 else ""
    summary = f"The clock of {worst} is {by}, so its log lines will sort wrongly.{also}"
    fix = Fix("Have its clock synchronised. This shows whether it is:", "timedatectl; chronyc tracking")
    return _check("cluster.clock", "warn", summary, off, [fix], ahead_s=ahead)


def _step(nodes: Sequence[Node], step: str) -> dict[str, dict[str, Any]]:
    return {node.host: node.readings.files[step] for node in nodes if step in node.readings.files}


def _failed_calls(name: str, outcomes: dict[str, dict[str, Any]], doing: str, fixes: Sequence[Fix]) -> Check | None:
    failed = {host: said for host, said in outcomes.items() if "error" in said}
    if not failed:
        return None
    said = next(iter(failed.values()))
    number = said.get("errno")
    error = f"{errno.errorcode.get(number, number)} ({said['error']})" if number else said["error"]
    summary = f"{doing}, {said.get('call', 'a call')} failed on {hosts_text(failed)}: {error}."
    return _check(name, "fail", summary, list(failed), fixes, call=said.get("call"), errno=number)


def _visibility(nodes: Sequence[Node], path: str) -> Check:
    name, written = "storage.visibility", _step(nodes, "publish")
    watched = {host: said for host, said in _step(nodes, "watch").items() if host not in written}
    outcomes = _step(nodes, "look") | written | watched
    if failed := _failed_calls(name, outcomes, f"In {path}", [storage_fixes.STAGE_LOCALLY]):
        return failed
    if not watched or not written:
        return _unmeasured(name, nodes)
    writer, delays = next(iter(written)), {host: said["seconds"] for host, said in watched.items()}
    file = f"A file that {writer} wrote in {path}"
    measured: dict[str, Any] = {"writer": writer, "delays_s": delays}
    wait = Fix("A barrier is not enough here: wait until the file appears, or broadcast what it holds.")
    if never := [host for host, delay in delays.items() if delay is None]:
        summary = f"{file} had not appeared on {hosts_text(never)} after {PATIENCE_S} s: not shared, or cached."
        odd_one = [writer] if len(never) == len(delays) > 1 else never
        mount = Fix("Check that every node mounts the same store there.", f"findmnt -T {path}")
        return _check(name, "fail", summary, odd_one, [mount, wait], **measured, seconds=None)
    most = max(delays.values())
    if late := [host for host, delay in delays.items() if delay > LATE_S]:
        summary = f"{file} took up to {duration_text(most)} to appear on {hosts_text(late)}."
        return _check(name, "warn", summary, late, [wait], **measured, seconds=most)
    return _check(name, "pass", f"{file} appeared on every other node within {LATE_S:g} s.", **measured, seconds=most)


def _concurrent(nodes: Sequence[Node], path: str) -> Check:
    name, wrote, read = "storage.concurrent", _step(nodes, "clash"), _step(nodes, "read_back")
    doing = f"When {len(wrote):,} nodes wrote one file in {path} at once"
    for outcomes in (wrote, read):
        if failed := _failed_calls(name, outcomes, doing, [storage_fixes.ONE_WRITER]):
            return failed
    if len(read) < 2:
        if _step(nodes, "look"):
            return _check(name, "not_measured", f"No two nodes were found to share {path}.")
        return _unmeasured(name, nodes)
    versions = Counter(said["digest"] for said in read.values())
    if len(versions) > 1:
        summary = f"{doing}, no call failed, but they then read {len(versions):,} different contents from it."
        return _check(name, "warn", summary, [], [storage_fixes.ONE_WRITER], writers=len(wrote))
    whole = next(iter(read.values()))["whole"]
    content = "one writer's data" if whole else "a mix of their data, as POSIX allows: give each file one writer"
    return _check(name, "pass", f"{doing}, no call failed. All read back {content}.", writers=len(wrote))


def judge_folder(nodes: Sequence[Node]) -> list[Check]:
    path = next((node.options["path"] for node in nodes if node.options.get("path")), None)
    if path is None or (len(nodes) == 1 and nodes[0].nodes == 1):
        return []
    return [_visibility(nodes, path), _concurrent(nodes, path)]
