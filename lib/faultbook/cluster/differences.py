"""Nodes that differ from the rest: in versions, limits and NCCL's settings, or in a rate that they measured."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_high
from typing import Any

from faultbook.classes.gpu.cards import flops_text
from faultbook.cluster.across import ALL
from faultbook.cluster.hostlists import hosts_text
from faultbook.cluster.nodes import NODE
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Status
from faultbook.units import rate_text, size_text

ByHost = dict[str, Any]

# Each fact's check and key in `measured`.
_FACTS = {
    "versions": {
        "NVIDIA driver": ("gpu.driver", "driver"),
        "CUDA": ("gpu.driver", "torch_cuda"),
        "NCCL": ("gpu.driver", "nccl"),
    },
    "limits": {
        "/dev/shm": ("shm.capacity", "total_bytes"),
        "open files": ("fd.spawn", "limit"),
        "locked memory": ("network.memlock", "limit_bytes"),
        "memory": ("memory.host", "total_bytes"),
        "memory limit": ("memory.limit", "limit_bytes"),
        "GPUs": ("gpu.devices", "visible_count"),
    },
}
_SIZES = {name for name, (_, key) in _FACTS["limits"].items() if key.endswith("_bytes")}
_OWN_TO_A_HOST = re.compile(r"NCCL_HOSTID|.*_(DEBUG|DUMP|TEMP|PIPE)_FILE")
_FIXES = {
    "versions": Fix("Start every node from the same image or environment."),
    "limits": Fix("Give the odd nodes the same limits, or leave them out: a job fails on its tightest node."),
    "settings": Fix("Export these in the job's script, not in a node's shell profile, so that all ranks agree."),
}
# Each rate's check, and the share of the median below which a node stands out. Hosts' rates are noisy; GPUs' are not.
RATES = {"shared memory": ("shm.throughput", 0.2), "storage": ("storage.throughput", 0.1)}
RATES |= {"copies to the GPU": ("shm.pinned_copies", 0.6), "GPU matmul": ("gpu.matmul", 0.7)}


def _by_id(checks: Iterable[Check]) -> dict[str, list[Check]]:
    found = defaultdict(list)
    for check in checks:
        found[check.id].append(check)
    return found


def facts(checks: Iterable[Check]) -> dict[str, dict[str, ByHost]]:
    """For versions, limits and settings: each fact's value on each host that measured it."""
    found = _by_id(checks)
    known: dict[str, dict[str, ByHost]] = {kind: defaultdict(dict) for kind in _FIXES}
    for check in found[NODE]:
        for name, version in check.measured.get("versions", {}).items():
            known["versions"][name][check.host] = version
    for kind, places in _FACTS.items():
        for name, (check_id, key) in places.items():
            known[kind][name] = {c.host: c.measured[key] for c in found[check_id] if key in c.measured}
    variables = {c.host: c.measured["variables"] for c in found["network.environment"] if "variables" in c.measured}
    for name in sorted({name for each in variables.values() for name in each if not _OWN_TO_A_HOST.fullmatch(name)}):
        known["settings"][name] = {host: each.get(name) for host, each in variables.items()}
    return known


def value_text(kind: str, name: str, value: Any) -> str:
    if value is None:
        return {"versions": "none", "limits": "unlimited", "settings": "unset"}[kind]
    return size_text(value) if name in _SIZES else str(value)


def alike(name: str, one: Any, other: Any) -> bool:
    """Twin machines differ a little in the memory that their firmware keeps."""
    return bool(one == other or (name in _SIZES and one and other and abs(one - other) <= 0.05 * max(one, other)))


def _differences(kind: str, known: dict[str, ByHost]) -> Iterator[dict[str, Any]]:
    for name, values in known.items():
        if not values:
            continue
        counts = Counter(values.values())
        usual = median_high(filter(None, values.values())) if name in _SIZES and None not in counts else None
        usual = usual or counts.most_common(1)[0][0]
        odd = defaultdict(list)
        for host, value in values.items():
            if not alike(name, value, usual):
                odd[value_text(kind, name, value)].append(host)
        for text, hosts in odd.items():
            yield {"what": name, "value": text, "usual": value_text(kind, name, usual), "hosts": hosts}


def rates(checks: Iterable[Check]) -> dict[str, dict[str, float]]:
    found = _by_id(checks)
    return {
        name: {check.host: rate for check in found[check_id] if (rate := _rate(check))}
        for name, (check_id, _) in RATES.items()
    }


def _rate(check: Check) -> float | None:
    if check.id == "gpu.matmul":
        return min((gpu["matmul"]["flops"] for gpu in check.measured.get("gpus", ()) if "matmul" in gpu), default=None)
    return check.measured.get("bytes_per_s")


def figure_text(name: str, rate: float) -> str:
    return flops_text(rate) if name == "GPU matmul" else rate_text(rate)


def _outliers(checks: Iterable[Check]) -> Iterator[dict[str, Any]]:
    for name, values in rates(checks).items():
        usual = median_high(values.values() or [0])
        for host, rate in sorted(values.items(), key=lambda item: item[1]):
            if rate < RATES[name][1] * usual:
                value = figure_text(name, rate)
                yield {"what": name, "value": value, "usual": figure_text(name, usual), "hosts": [host]}


def _check(name: str, rows: list[dict[str, Any]], agreed: str, fix: Fix) -> Check:
    hosts = list(dict.fromkeys(host for row in rows for host in row["hosts"]))
    # Ranks with different releases of NCCL cannot talk to each other.
    status: Status = "pass" if not rows else "fail" if any(row["what"] == "NCCL" for row in rows) else "warn"
    words = [f"{r['what']} is {r['value']} on {hosts_text(r['hosts'])}, against {r['usual']} elsewhere" for r in rows]
    more = f"; and {len(rows) - 2:,} more" if len(rows) > 2 else ""
    return Check(
        id=f"cluster.{name}",
        host=hosts[0] if len(hosts) == 1 else ALL,
        status=status,
        summary=f"{'; '.join(words[:2])}{more}." if rows else agreed,
        measured={"hosts": hosts, "differences": rows},
        fixes=[fix] if rows else [],
    )


def compare_nodes(checks: list[Check]) -> list[Check]:
    words = {"versions": "versions", "limits": "limits", "settings": "NCCL and Gloo settings"}
    compared = [
        _check(kind, list(_differences(kind, known)), f"The nodes have the same {words[kind]}.", _FIXES[kind])
        for kind, known in facts(checks).items()
    ]
    again = Fix("Run it again: a node that stays slow is busy with other work, or faulty.")
    return [*compared, _check("outliers", list(_outliers(checks)), "No node's own rates stand out.", again)]
