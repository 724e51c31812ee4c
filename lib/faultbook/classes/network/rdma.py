"""InfiniBand and RoCE ports as NCCL would select them, and the locked memory that they need."""

from typing import Any

from faultbook.classes.network.interfaces import selects
from faultbook.probes import Verdict, not_applicable
from faultbook.records.base import Fix
from faultbook.units import MIB, counted, listed, size_text

_DEFAULT_MEMLOCK = 8 * MIB  # Linux's default since 5.16, and 64 KiB before: less than one NCCL connection's buffers
_LINK_FIX = Fix("Have the cable, the switch port and the subnet manager checked.", "ibstat")


def _name(port: dict[str, Any]) -> str:
    return f"{port['device']}:{port['port']}"


def _marked(found: dict[str, Any]) -> list[dict[str, Any]]:
    """Each port, with whether NCCL would use it."""
    setting = found["settings"].get("NCCL_IB_HCA", "")
    enabled = found["has_verbs"] and found["settings"].get("NCCL_IB_DISABLE", "0") in ("", "0")
    return [
        {**port, "used": enabled and port["state"] == "ACTIVE" and selects(setting, port["device"], port["port"])}
        for port in found["rdma_ports"]
    ]


def _dead_entries(setting: str, active: list[dict[str, Any]]) -> list[str]:
    """The entries of NCCL_IB_HCA that ask for a port and get no active one."""
    entries = [] if setting.startswith("^") else setting.removeprefix("=").split(",")
    exact = "=" * setting.startswith("=")
    return [e for e in entries if e and not any(selects(exact + e, port["device"], port["port"]) for port in active)]


def _fastest(active: list[dict[str, Any]]) -> Fix:
    best = max(active, key=lambda port: (port["gbit_per_s"] or 0, port["link_layer"] == "InfiniBand"))
    alike = [p for p in active if (p["gbit_per_s"], p["link_layer"]) == (best["gbit_per_s"], best["link_layer"])]
    return Fix("Name the fastest active ports of one kind.", f"export NCCL_IB_HCA=={','.join(map(_name, alike))}")


def ports(found: dict[str, Any]) -> Verdict:
    every, settings = _marked(found), found["settings"]
    if not every:
        return not_applicable("This machine has no RDMA device.")
    measured, setting = {"ports": every}, settings.get("NCCL_IB_HCA", "")
    active, used = [p for p in every if p["state"] == "ACTIVE"], [p for p in every if p["used"]]
    if settings.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        if not active:
            return not_applicable("`NCCL_IB_DISABLE` is set, and no RDMA port is active.", measured)
        summary = f"`NCCL_IB_DISABLE` keeps NCCL off {counted(len(active), 'active RDMA port')}."
        return Verdict("warn", summary, measured, [Fix("Let NCCL use them.", "unset NCCL_IB_DISABLE")])
    if dead := _dead_entries(setting, active):
        summary = f"`NCCL_IB_HCA` asks for {listed(dead)}, but no such port is active."
        return Verdict("fail", summary, measured, [_LINK_FIX, *([_fastest(active)] if active else [])])
    states = listed(f"{_name(p)} is {p['state']} ({p['physical_state']})" for p in every if p not in active)
    if not active:
        return Verdict("warn", f"No RDMA port is active, so NCCL would use TCP: {states}.", measured, [_LINK_FIX])
    if not found["has_verbs"]:
        fix = Fix("Pass the devices into the container.", "docker run --device /dev/infiniband --ulimit memlock=-1 ...")
        return Verdict("warn", "`/dev/infiniband` is missing here, so NCCL would use TCP.", measured, [fix])
    if not used:
        return Verdict(
            "warn", "`NCCL_IB_HCA` excludes every active port, so NCCL would use TCP.", measured, [_fastest(active)]
        )
    kinds: dict[str, list[str]] = {}
    for port in used:
        kinds.setdefault(f"{port['gbit_per_s'] or 0:g} Gbit/s {port['link_layer']}", []).append(_name(port))
    if len(kinds) > 1:
        unlike = "; ".join(f"{listed(names, 3)} at {kind}" for kind, names in kinds.items())
        return Verdict("warn", f"NCCL may use unlike ports: {unlike}.", measured, [_fastest(used), _LINK_FIX])
    summary = f"NCCL may use {counted(len(used), 'active port')} at {next(iter(kinds))}{f'; {states}' * bool(states)}."
    # A port without a cable is ordinary. One that has a link and is still not active is not.
    if any(
        p["physical_state"] == "LinkUp" and selects(setting, p["device"], p["port"]) for p in every if p not in active
    ):
        return Verdict("warn", summary, measured, [_LINK_FIX])
    return Verdict("pass", summary, measured)


def memlock(found: dict[str, Any]) -> Verdict:
    measured = found["memlock"]
    limit = measured["limit_bytes"]
    if limit is None:
        return Verdict("pass", "Locked memory is unlimited.", measured)
    summary = f"Locked memory is limited to {size_text(limit)}"
    if not any(port["used"] for port in _marked(found)):
        return not_applicable(f"{summary}, which matters only with RDMA.", measured)
    if measured["exempt"]:
        return Verdict("pass", f"{summary}, but CAP_IPC_LOCK lifts that.", measured)
    if measured["hard_limit_bytes"] is None:
        fix = Fix("Lift the limit before the launcher starts.", "ulimit -l unlimited")
    else:
        fix = Fix(
            "Lift the hard limit where the job is started.",
            "docker run --ulimit memlock=-1 ...\n# Slurm: LimitMEMLOCK=infinity for slurmd, and srun --propagate=NONE",
        )
    fatal = limit <= _DEFAULT_MEMLOCK and found["has_gpu"]
    return Verdict(
        "fail" if fatal else "warn", f"{summary}, and RDMA must lock every buffer that it sends.", measured, [fix]
    )
