"""Measurements as evidence: what `watch` recorded confirms, weakens or adds to what the log says."""

import re
import signal
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import structs

from faultbook.causes.catalogue import load_catalogue
from faultbook.classes.shm import estimates
from faultbook.diagnosis.hung import with_hang
from faultbook.errors import FaultbookError
from faultbook.inputs.watch_record import JOURNAL
from faultbook.records.diagnosis import LEAST_SURE_FIRST, Confidence, Evidence, Finding, JobFacts
from faultbook.records.live import ENDING_S, Sample, Watched
from faultbook.units import GIB, MIB, duration_text, size_text

_VAGUE = ("unknown", "collective.timeout")
# By Linux's numbers: the record may be read on a Mac.
_BUS, _KILL = 7, 9
_HINTS = {
    6: "SIGABRT",
    13: "SIGPIPE: it wrote to a pipe that nobody read any more, as after `| head`",
    24: "SIGXCPU: it passed its limit of CPU time (`ulimit -t`)",
    25: "SIGXFSZ: it wrote past its limit on the size of a file (`ulimit -f`)",
}
_CRASHES = {4: "SIGILL", 8: "SIGFPE", 11: "SIGSEGV"}
_STOPS = {1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 15: "SIGTERM"}
_NAMES_MEMORY = re.compile(r"(?i)MemoryError|alloc|\boom|(out of|low on) memory")
_MORE_THAN_A_SPIKE = 4 * GIB  # of /dev/shm, which is looked at every 75 ms


def _strength(finding: Finding) -> float:
    """A timeout, however certain, says less than a likely reason for it."""
    return 0.5 if finding.cause == "collective.timeout" else LEAST_SURE_FIRST.index(finding.confidence)


class _Weighing:
    """The findings while they are weighed, best first."""

    def __init__(self, findings: Sequence[Finding], watched: Watched, facts: JobFacts) -> None:
        self.findings, self.watched, self.facts = list(findings), watched, facts
        samples = [] if watched.elsewhere else watched.samples
        self.ending = [sample for sample in samples if sample.at_s >= watched.duration_s - ENDING_S]
        # A shell reports signal n as 128+n, and DeepSpeed's launcher as 256-n.
        status = watched.status or 0
        self.signal = status - 128 if 128 < status < 160 else 256 - status if status in (245, 247, 249) else None

    def of(self, cause: str) -> Finding | None:
        """The finding of this cause, unless the log places it on another host."""
        host = self.watched.host.split(".")[0]
        here = (f for f in self.findings if not f.hosts or host in (name.split(".")[0] for name in f.hosts))
        return next((finding for finding in here if finding.cause == cause), None)

    def unexplained(self) -> bool:
        return all(f.cause in _VAGUE or f.confidence == "possible" for f in self.findings)

    def put(self, cause: str, confidence: Confidence, summary: str, measured: str) -> Finding:
        """Make or restate a finding, ahead of those that are no surer. What the log made certain stays certain."""
        old = self.of(cause)
        new = old or load_catalogue()[cause].finding(confidence, summary)
        evidence = [*new.evidence, Evidence(str(Path(self.watched.folder) / JOURNAL), None, measured)]
        if old and old.confidence == "certain":
            confidence, summary = old.confidence, old.summary
        hosts = new.hosts or ([] if cause in ("unknown", "job.killed") else [self.watched.host])
        new = structs.replace(new, confidence=confidence, summary=summary, evidence=evidence, hosts=hosts)
        others = [f for f in self.findings if f is not old and f.cause != "unknown"]
        at = max((at + 1 for at, other in enumerate(others) if _strength(other) > _strength(new)), default=0)
        if old and old is self.findings[0] and _strength(new) >= _strength(old):
            at = 0
        self.findings = [*others[:at], new, *others[at:]]
        return new

    def overturn(self, guess: Finding | None, cause: str, confidence: Confidence, summary: str, measured: str) -> None:
        """Replace the usual reading of a signal, which the measurements rule out. Its lines still stand."""
        if guess and self.watched.returncode is None:
            return  # the record may end before the signal came
        self.findings = [finding for finding in self.findings if finding is not guess]
        if self.unexplained():
            found = self.put(cause, confidence, summary, measured)
            if guess:
                found.evidence, found.ranks = [*guess.evidence, *found.evidence], guess.ranks

    def note(self, text: str) -> None:
        self.findings[0] = structs.replace(self.findings[0], notes=[*self.findings[0].notes, text])

    def when(self, sample: Sample) -> str:
        before_s = self.watched.duration_s - sample.at_s
        return "at the end" if before_s < 1 else f"{duration_text(before_s)} before the end"

    def ended(self) -> str:
        return f"the job ended with status {self.watched.status} after {duration_text(self.watched.duration_s)}"


def _nccl_need(job: _Weighing) -> tuple[int, int] | None:
    """The local ranks, and the least /dev/shm that NCCL starts them with. None unless the log shows NCCL."""
    seen = {process.rank for process in job.watched.processes if process.rank is not None}
    ranks = job.facts.get("local_ranks") or len(seen)
    if not ranks or not (job.facts.get("nccl_version") or job.facts.get("transport")):
        return None
    try:
        version = estimates.parse_nccl_version(str(job.facts.get("nccl_version") or "unknown"))
    except FaultbookError:
        version = None
    transport = str(job.facts.get("transport", "")).lower()
    need = estimates.shm_need(ranks=ranks, version=version, transport=transport, workers=0, prefetch=0, batch_bytes=0)
    return ranks, need.least


def _shared_memory(job: _Weighing) -> None:
    logged, bus = job.of("shm.exhausted"), job.signal == _BUS
    readings = [
        (s.shm_total_bytes - s.shm_bytes, s) for s in job.ending if s.shm_total_bytes and s.shm_bytes is not None
    ]
    if not readings:
        if bus and not logged:
            job.put("shm.exhausted", "likely", "The job died of SIGBUS, as from a full /dev/shm.", job.ended())
        return
    free, peak = min(reversed(readings), key=lambda reading: reading[0])
    total = peak.shm_total_bytes or 0
    measured = f"/dev/shm held {size_text(total - free)} of its {size_text(total)} {job.when(peak)}"
    # The step that fills it is the one that kills, and is seldom seen: it is enough that one more would have.
    climb = [room for room, sample in readings if sample.shm_total_bytes == total and sample.at_s <= peak.at_s]
    steps = [before - after for before, after in pairwise(climb[-8:]) if before > after]
    next_step = max(steps) if len(steps) > 1 else 0
    full = free <= min(total / 50, 64 * MIB) or free <= min(next_step, total / 4)
    if not (logged or bus):
        if free < MIB and job.unexplained():
            job.put("shm.exhausted", "possible", "/dev/shm was full when the job failed.", measured)
        return
    need = _nccl_need(job)
    room = max(room for room, sample in readings if sample.shm_total_bytes == total)
    if full:
        job.put("shm.exhausted", "certain", f"/dev/shm ran up to its limit of {size_text(total)}.", measured)
    elif need and need[1] > room:
        summary = (
            f"NCCL needs at least {size_text(need[1])} of /dev/shm for {need[0]} ranks, and {size_text(room)} was free."
        )
        job.put("shm.exhausted", "certain" if job.facts.get("transport") == "shm" else "likely", summary, measured)
    elif logged and logged.confidence == "certain":
        return
    elif free < _MORE_THAN_A_SPIKE:
        summary = f"A bus error, with a /dev/shm of {size_text(total)}. It was not seen full, but it can fill unseen."
        job.put("shm.exhausted", "likely", summary, measured)
    else:
        summary = (
            f"A bus error, though /dev/shm had {size_text(free)} free. Look for a mapped file (a memmap, "
            "an Arrow cache, a library) that was cut short or replaced, or whose disk filled or went away."
        )
        job.overturn(logged, "app.crash", "possible", summary, measured)


def _last_rise(job: _Weighing, counter: str) -> Sample | None:
    """The sample at which an OOM counter last went up, if that was near the end."""
    rise, highest = None, 0
    for sample in job.watched.samples:
        if (getattr(sample, counter) or 0) > highest:
            rise, highest = sample, getattr(sample, counter)
    return rise if rise in job.ending else None


def _rests_on_sigkill_alone(finding: Finding) -> bool:
    return finding.confidence != "certain" and not any(_NAMES_MEMORY.search(e.text) for e in finding.evidence)


def _is_guess_at_memory(finding: Finding) -> bool:
    return finding.cause == "memory.host_oom" and _rests_on_sigkill_alone(finding)


def _memory(job: _Weighing) -> None:
    logged, samples = job.of("memory.host_oom"), job.watched.samples
    killed = job.signal == _KILL or logged is not None
    own, host = _last_rise(job, "oom_kills"), _last_rise(job, "host_oom_kills")
    if not job.ending or (samples[-1].oom_kills is None and samples[-1].host_oom_kills is None):
        if killed and not logged:
            job.put("memory.host_oom", "possible", "The job died of SIGKILL, as from lack of memory.", job.ended())
        return
    # Before a job enters its cgroup, and once that is gone, the figure is the whole host's.
    limited = [sample for sample in job.ending if sample.memory_limit_bytes]
    peak = max(limited or job.ending, key=lambda sample: sample.memory_bytes or 0)
    limit = peak.memory_limit_bytes or job.watched.host_memory_bytes
    of_limit = (
        f"{'the cgroup' if peak.memory_limit_bytes else 'the host'}'s {size_text(limit)}" if limit else "its limit"
    )
    use = f"; memory was last seen at up to {size_text(peak.memory_bytes)} of {of_limit}" if peak.memory_bytes else ""
    near = bool(limit and (peak.memory_bytes or 0) > 0.9 * limit)
    counted = samples[-1].oom_kills is not None
    if own and (killed or job.unexplained()):
        summary = f"The kernel killed a process of the job when memory ran out, at {of_limit}."
        measured = f"the cgroup's count of OOM kills rose to {own.oom_kills} {job.when(own)}{use}"
        found = job.put("memory.host_oom", "certain" if killed else "likely", summary, measured)
        found.fixes = [fix for fix in found.fixes if fix.id != "check-oom-kill"]  # that check has been made
    elif host and killed:
        summary = "A SIGKILL, just as the kernel killed some process on this host for lack of memory."
        measured = f"the host's count of OOM kills rose to {host.host_oom_kills} {job.when(host)}{use}"
        job.put("memory.host_oom", "possible" if counted and not near else "likely", summary, measured)
    elif not killed or (logged and not _rests_on_sigkill_alone(logged)):
        return
    elif samples[-1].oom_kills:
        summary = "The job died of SIGKILL. The kernel had killed one of its processes for lack of memory earlier on."
        if not logged:
            job.put("memory.host_oom", "possible", summary, f"{samples[-1].oom_kills} OOM kills were counted{use}")
    elif near:
        summary = f"A SIGKILL close to {of_limit}. The kernel did not send it, but Kubernetes, Ray or Slurm may have."
        job.put("memory.host_oom", "likely", summary, f"no OOM kill was counted{use}")
    else:
        summary = "A SIGKILL that did not come from the kernel's OOM killer: a scheduler, a person or a script sent it."
        job.overturn(logged, "job.killed", "likely", summary, f"no OOM kill was counted{use}")


def _descriptors(job: _Weighing) -> None:
    limits = {str(p.pid): (p, p.fd_limit) for p in job.watched.processes if p.fd_limit}
    held = [
        (count / limits[pid][1], count, pid, s) for s in job.ending for pid, count in s.fds.items() if pid in limits
    ]
    share, count, pid, sample = max(held, key=lambda reading: reading[0], default=(0, 0, "", None))
    if share < 0.9 or sample is None:
        return
    process, limit = limits[pid]
    who = f"process {pid}" if process.rank is None or process.worker else f"rank {process.rank}"
    measured = f"{who} held {count:,} descriptors of its {limit:,} {job.when(sample)}"
    if job.of("fd.exhausted"):
        job.put("fd.exhausted", "certain", f"The limit of {limit:,} descriptors was reached by {who}.", measured)
    elif job.unexplained():
        job.put("fd.exhausted", "possible", f"The job failed with {who} close to its limit of descriptors.", measured)


def _disks(job: _Weighing) -> None:
    full = [(mount, s) for s in job.ending for mount, free in s.disk_free_bytes.items() if free < 64 << 10]
    if not full:
        return
    mount, sample = full[-1]
    measured = f"{mount} had {size_text(sample.disk_free_bytes[mount])} free {job.when(sample)}"
    if job.of("storage.full"):
        job.put("storage.full", "certain", f"The disk at {mount} was full.", measured)
    elif not job.findings or (job.unexplained() and job.signal != _KILL):
        job.put("storage.full", "possible", f"The disk at {mount} was full when the job failed.", measured)
    else:
        job.note(f"The disk at {mount} was full, so the log may lack lines.")


def _exit_status(job: _Weighing) -> None:
    stops = [s for s in job.watched.signals if s.at_s >= job.watched.duration_s - ENDING_S]
    stops = [s for s in stops if s.name in _STOPS.values() or getattr(signal, s.name, None) == job.signal]
    logged = job.of("job.killed")
    if stops and (logged or job.unexplained()):
        measured = f"{stops[0].name} arrived after {duration_text(stops[0].at_s)}, and {job.ended()}"
        if all(f.cause != "collective.timeout" for f in job.findings):
            job.put("job.killed", "certain", f"The job was stopped from outside, by {stops[0].name}.", measured)
    elif logged or not job.unexplained() or job.of("collective.timeout"):
        return
    elif job.signal in _STOPS:
        job.put("job.killed", "likely", f"The job was ended by {_STOPS[job.signal]}.", job.ended())
    elif job.signal in _CRASHES:
        job.put("app.crash", "likely", f"The job died of {_CRASHES[job.signal]}.", job.ended())


def _weigh_resources(findings: Sequence[Finding], watched: Watched, facts: JobFacts | None) -> list[Finding]:
    job = _Weighing(findings, watched, facts or {})
    if not findings and not watched.status:
        return []
    if watched.killed_at_s is not None:  # its signal and its status are our own doing
        return [finding for finding in findings if not _is_guess_at_memory(finding)]
    for rule in (_shared_memory, _memory, _descriptors, _exit_status, _disks):
        rule(job)
    if not job.findings:
        summary = f"The job ended with status {watched.status}, and neither its log nor the measurements say why."
        if job.signal in _HINTS:
            summary = f"The job died of {_HINTS[job.signal]}."
        job.put("unknown", "possible", summary, job.ended())
    return job.findings


def weigh(findings: Sequence[Finding], watched: Watched, facts: JobFacts | None = None) -> list[Finding]:
    """The findings, best first, in the light of one node's record."""
    return weigh_all(findings, [watched], facts)[0]


def weigh_all(
    findings: Sequence[Finding], records: Sequence[Watched], facts: JobFacts | None = None
) -> tuple[list[Finding], Watched]:
    """For one record of each node: the findings by the record that explains most, and that record."""

    def worth(weighed: tuple[list[Finding], Watched]) -> tuple[bool, int, bool, float]:
        found, watched = weighed
        if not found:
            return False, 0, False, 0
        measured = any(evidence.source.endswith(JOURNAL) for evidence in found[0].evidence)
        # When one node fails, the scheduler stops the others: their signal is a consequence.
        own = found[0].cause not in (*_VAGUE, "job.killed")
        return True, 3 * own + LEAST_SURE_FIRST.index(found[0].confidence), measured, -watched.duration_s

    best, watched = max(((_weigh_resources(findings, watched, facts), watched) for watched in records), key=worth)
    best = with_hang(best, records, (facts or {}).get("world_size", 0))
    if not best and watched.killed_at_s is not None:
        best = [
            load_catalogue()["job.stalled"].finding("possible", "The job fell silent, and `--kill-after` ended it.")
        ]
    if best and best[0].hosts and watched.host not in best[0].hosts:
        watched = next((other for other in records if other.host in best[0].hosts), watched)
    return best, watched
