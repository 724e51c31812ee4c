"""Host memory, the cgroup's limit, OOM kills, the cost of loading a model on every rank, and who holds the GPUs."""

import math
from typing import Any

from faultbook.children import Place, Progress, Reading, run_worker
from faultbook.options import Option, Values
from faultbook.probes import Verdict, as_checks, not_applicable, sentence, unmeasured
from faultbook.records.base import Fix
from faultbook.records.checks import Check
from faultbook.records.diagnosis import Diagnosis
from faultbook.units import GIB, counted, listed, size_text
from faultbook.workers.devices import IN_USE_BYTES

OPTIONS = (
    Option("ranks", "count", 1, "Ranks on this machine.", 1, 4096, fact="local_ranks", slider=(1, 2, 4, 8, 16, 32)),
    Option(
        "model_bytes",
        "size",
        0,
        "Size of the weights that each rank loads; 0 only tells how much would fit.",
        slider=(0, *(size * GIB for size in (1, 2, 4, 8, 14, 26, 64, 140, 280, 810))),
    ),
)
_IDS = ("memory.host", "memory.limit", "memory.oom_kills", "memory.model_load", "memory.gpu")
_SHORT_SHARE = 0.1  # less than this share left, and the next peak may not fit


def values_from_log(diagnosis: Diagnosis) -> Values:
    return {}


def read(values: Values, place: Place, progress: Progress | None) -> Reading[Any]:
    return run_worker("memory", {}, deadline_s=30, place=place, progress=progress, modules=["pynvml"])


def _raise_limit(wanted_bytes: float, purpose: str) -> Fix:
    gib = math.ceil(wanted_bytes / GIB)
    return Fix(
        f"Raise the job's memory limit{purpose}.",
        f"sbatch --mem={gib}G ...\ndocker run --memory={gib}g ...\n# Kubernetes: resources.limits.memory: {gib}Gi",
    )


def _doubled(limit: int | None, host_bytes: int) -> list[Fix]:
    if limit and 2 * limit <= host_bytes:
        return [_raise_limit(2 * limit, ": try twice as much")]
    return [Fix("Hold less on this machine: fewer ranks or DataLoader workers, or less prefetching.")]


def _host(host: dict[str, int]) -> Verdict:
    summary = f"{size_text(host['available_bytes'])} of the host's {size_text(host['total_bytes'])} is available."
    if host["available_bytes"] >= _SHORT_SHARE * host["total_bytes"]:
        return Verdict("pass", summary, host)
    fixes = [
        Fix(
            "Find what holds the memory: often the ranks of an earlier job.",
            "ps -eo pid,user,rss,comm --sort=-rss | head",
        )
    ]
    if host["shared_bytes"] > _SHORT_SHARE * host["total_bytes"]:
        held = size_text(host["shared_bytes"])
        fixes.append(Fix(f"Shared memory and tmpfs files hold {held}. Remove what ended jobs left.", "df -h -t tmpfs"))
    return Verdict("warn", f"Only {summary}", host, fixes)


def _limit(cgroup: dict[str, Any] | None, host_bytes: int) -> Verdict:
    if cgroup is None:
        return not_applicable("No memory cgroup is mounted here, so a limit, if there is one, cannot be seen.")
    limit, room = cgroup["limit_bytes"], cgroup["room_bytes"]
    for level in cgroup["levels"]:
        if level["high_bytes"] is not None and level["held_bytes"] > (1 - _SHORT_SHARE) * level["high_bytes"]:
            summary = (
                f"The cgroup `{level['path']}` holds {size_text(level['held_bytes'])}, and above its `memory.high` of "
                f"{size_text(level['high_bytes'])} the kernel slows it down."
            )
            return Verdict("warn", summary, cgroup, [Fix("Raise `memory.high` (`MemoryHigh=` under systemd).")])
    if limit is None:
        return Verdict("pass", f"No cgroup limits this process's memory (cgroup v{cgroup['version']}).", cgroup)
    summary = (
        f"The cgroup `{cgroup['path']}` limits memory to {size_text(limit)} of the host's {size_text(host_bytes)}, "
        f"and {size_text(room)} is left."
    )
    if room >= _SHORT_SHARE * limit:
        return Verdict("pass", summary, cgroup)
    if limit - cgroup["held_bytes"] > room:
        return Verdict(
            "warn", f"{summary} Other jobs fill a parent cgroup.", cgroup, [Fix("Wait for them, or take another node.")]
        )
    return Verdict("warn", summary, cgroup, _doubled(limit, host_bytes))


def _oom_kills(cgroup: dict[str, Any] | None, host_kills: int | None, host_bytes: int) -> Verdict:
    levels = cgroup["levels"] if cgroup else []
    # A parent above the limit belongs to other jobs too.
    ours = [level for level in levels if cgroup and (level is levels[0] or level["path"] == cgroup["path"])]
    kills = max((level["oom_kills"] for level in ours if level["oom_kills"] is not None), default=None)
    measured = {"cgroup_kills": kills, "host_kills": host_kills}
    if cgroup and kills:
        fixes = [
            Fix("See which process the kernel chose, and how large it was.", "dmesg -T | grep -i 'killed process'")
        ]
        fixes += _doubled(cgroup["limit_bytes"], host_bytes)
        return Verdict("warn", f"This cgroup has had {counted(kills, 'OOM kill')}.", measured, fixes)
    if host_kills:
        where = "none in this cgroup" if kills == 0 else "perhaps in other jobs"
        return Verdict(
            "pass", f"The host has had {counted(host_kills, 'OOM kill')} since it booted, {where}.", measured
        )
    if kills is None and host_kills is None:
        return not_applicable("This kernel does not count OOM kills.")
    return Verdict("pass", f"No OOM kill {'in this cgroup' if host_kills is None else 'since boot'}.", measured)


def _model_load(room: dict[str, Any], values: Values) -> Verdict:
    """One copy a rank is the floor. Building the model and then `torch.load` of its weights holds two."""
    ranks, model, left = values["ranks"], values["model_bytes"], room["room_bytes"]
    need = ranks * model
    measured = {**room, "ranks": ranks, "model_bytes": model, "needed_bytes": need, "peak_bytes": 2 * need}
    there = f"{size_text(left)} is left {'under the cgroup limit' if room['bound_by'] == 'cgroup' else 'on the host'}"
    if not model:
        most = f"enough for {counted(ranks, 'rank')} to load {size_text(left / ranks)}{' each' * (ranks > 1)}"
        return not_applicable(f"No model size was given (`--model-bytes`). {there}: {most}.", measured)
    summary = (
        f"Loading {size_text(model)} on {counted(ranks, 'rank')} takes {size_text(need)}, or {size_text(2 * need)} "
        f"with the checkpoint held beside the model; {there}."
    )
    if 2 * need <= left:
        return Verdict("pass", summary, measured)
    fixes = [
        Fix(
            "Build the model without weights and map the checkpoint, so that ranks share one copy (torch 2.1 on).",
            'with torch.device("meta"):\n    model = Model()\n'
            'model.load_state_dict(torch.load(path, map_location="cpu", mmap=True), assign=True)',
        )
    ]
    if ranks > 1 and (at_once := left // (2 * model)):
        fixes.append(Fix(f"Load on {counted(at_once, 'rank')} at a time, moving each copy to its GPU before the next."))
    elif ranks > 1 and model <= left:
        fixes.append(Fix("Load on rank 0 alone and broadcast: FSDP's `sync_module_states=True` does it."))
    wanted = 2 * need + room["held_bytes"]
    if room["bound_by"] == "cgroup" and wanted <= room["host_bytes"]:
        fixes.append(_raise_limit(wanted, " to hold every copy"))
    return Verdict("fail" if need > left else "warn", summary, measured, fixes)


def _room(host: dict[str, int], cgroup: dict[str, Any] | None) -> dict[str, Any]:
    room = {"room_bytes": host["available_bytes"], "bound_by": "host", "held_bytes": 0}
    if cgroup and cgroup["room_bytes"] is not None and cgroup["room_bytes"] < host["available_bytes"]:
        room = {"room_bytes": cgroup["room_bytes"], "bound_by": "cgroup", "held_bytes": cgroup["held_bytes"]}
    return {**room, "host_bytes": host["total_bytes"]}


def _holders(gpu: dict[str, Any]) -> str:
    names = (f"{process['name'] or 'process'} {process['pid']}" for process in gpu["processes"] or ())
    who = listed(names, 2) or "by no process that can be seen from here"
    return f"GPU {gpu['index']} has {size_text(gpu['used_bytes'])} in use ({who})"


def _gpu(cards: list[dict[str, Any]], no_gpu: str) -> Verdict:
    keys = ("index", "name", "total_bytes", "used_bytes", "processes")
    gpus = [{key: card[key] for key in keys} for card in cards if card.get("total_bytes")]
    if not gpus:
        return not_applicable(sentence("no GPU reports its memory" if cards else no_gpu))
    held = [gpu for gpu in gpus if gpu["processes"] or gpu["used_bytes"] > IN_USE_BYTES]
    if not held:
        return Verdict("pass", f"Nobody holds memory on the {counted(len(gpus), 'visible GPU')}.", {"gpus": gpus})
    pids = sorted({process["pid"] for gpu in held for process in gpu["processes"] or ()})
    fix = Fix(
        "See whose they are, and end those that an earlier job left behind.",
        f"ps -o pid,user,etime,comm -p {','.join(map(str, pids))}" if pids else "nvidia-smi  # on the host",
    )
    return Verdict("warn", f"{listed(map(_holders, held), 3, '; ')}.", {"gpus": gpus}, [fix])


def judge(reading: Reading[Any], values: Values) -> list[Check]:
    if reading.readings is None:
        return as_checks(reading.host, unmeasured(_IDS, reading.problem))
    found = reading.readings
    host, cgroup = found["host"], found["cgroup"]
    verdicts = (
        _host(host),
        _limit(cgroup, host["total_bytes"]),
        _oom_kills(cgroup, found["host_oom_kills"], host["total_bytes"]),
        _model_load(_room(host, cgroup), values),
        _gpu(found["gpus"], found["no_gpu"]),
    )
    return as_checks(reading.host, dict(zip(_IDS, verdicts, strict=True)))


def reconsider(checks: list[Check], values: Values) -> list[Check]:
    return [
        as_checks(check.host, {check.id: _model_load(check.measured, values)})[0]
        if check.id == "memory.model_load" and check.measured
        else check
        for check in checks
    ]
