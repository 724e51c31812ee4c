"""Nodes with constructed links and clocks. Their own checks are copies of one node's in the bundled example."""

import time
from functools import cache

import faultbook
import msgspec
from faultbook.cluster import links
from faultbook.cluster.nodes import JointReadings, LinkRate, Node, encode, file_name
from faultbook.files import bundled
from faultbook.records.checks import Check

RATE = 25e9


@cache
def _own_checks():
    checks = faultbook.load(bundled("data") / "results" / "preflight_four_nodes.json").checks
    return msgspec.json.encode([c for c in checks if c.host == "node0" and not c.id.startswith("cluster.")])


def node(at, count=4, lanes=1, **changes):
    host = changes.pop("host", f"gpu{at:03}")
    checks = msgspec.json.decode(_own_checks(), type=list[Check])
    for check in checks:
        check.host = host
    fields = {
        "launcher": "torchrun",
        "node_rank": at,
        "nodes": count,
        "ranks": list(range(at * lanes, (at + 1) * lanes)),
        "run": "this",
        "started": time.time() - 60,
        "updated": time.time(),
        "state": "finished",
        "versions": {"torch": "2.13.0"},
        "readings": JointReadings(clock_s=(-0.001, 0.001)),
    }
    return Node(host=host, checks=checks, **fields | changes)


def measured_links(count, rate_of, lanes=1):
    """The links that rank 0 would order, and the rounds that they take. `rate_of` takes two global ranks."""
    found, node_of = [], {rank: rank // lanes for rank in range(count * lanes)}

    def take(pairs, retest):
        ends = [(one * lanes + lane, other * lanes + lane) for one, other in pairs for lane in range(lanes)]
        for source, target in (*ends, *(pair[::-1] for pair in ends)):
            rate = rate_of(source, target)
            found.append(LinkRate(source, target, rate, retest, "" if rate else "Connection refused"))
        return bool(pairs)

    rounds = sum(take(pairs, False) for pairs in links.rounds(range(count)))
    return found, rounds + sum(take(links.retest(found, node_of), True) for _ in range(links.RETESTS))


def cluster(count, rate_of=lambda source, target: RATE, lanes=1):
    nodes = [node(at, count, lanes) for at in range(count)]
    found, rounds = measured_links(count, rate_of, lanes)
    for link in found:
        for rank in (link.source, link.target):
            readings = nodes[rank // lanes].readings
            readings.links.append(link)
            readings.backend, readings.rounds = "nccl", rounds
    return nodes


def check_of(node, name):
    return next(check for check in node.checks if check.id == name)


def save(nodes, folder):
    for each in nodes:
        (folder / file_name(each.host)).write_bytes(encode(each))
    return folder
