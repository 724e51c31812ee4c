"""`jobs`: from folders of logs to a row for each job, the faults that recur, and the suspect hosts."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from faultbook.causes.catalogue import load_catalogue
from faultbook.cluster.hostlists import compress
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.many_jobs import grouping, hosts, sacct
from faultbook.many_jobs.rows import rows_of
from faultbook.records.jobs import Fault, JobRow, Jobs
from faultbook.units import counted, listed

_PROGRESS_EVERY_S = 2


def jobs(*paths: PathLike, progress: Callable[[str], None] | None = None) -> Jobs:
    """Triage many jobs: what recurs, which host is bad, and what to do about each job.

    In a folder, each file or subfolder is a job, and files that share a scheduler's job id are one. Saved
    `sacct --parsable2` output among them adds nodes, states and GPU hours. `progress` is told how it is going.
    """
    catalogue = load_catalogue()
    entries, passed_over = grouping.entries(paths)
    accounts: dict[str, sacct.Record] = {}
    logs: list[Path] = []
    for entry in entries:
        records = sacct.records(entry)
        accounts |= records or {}
        logs += [entry] * (records is None)
    if not logs:
        raise FaultbookError(f"there is no job's log in {listed(paths)}")
    groups, how = grouping.grouped(logs, accounts)
    rows, said = [], time.monotonic()
    for row in rows_of(groups):
        rows.append(row)
        if row.job_id in accounts:
            sacct.add_to(row, accounts[row.job_id])
        if progress and time.monotonic() - said > _PROGRESS_EVERY_S:
            progress(f"Read {len(rows):,} of {counted(len(groups), 'job')}")
            said = time.monotonic()
    result = Jobs(jobs=rows, faults=_faults(rows), notes=[how, *_gaps(rows, accounts, passed_over)])
    result.host_counts, result.suspect_hosts = hosts.counts(rows, catalogue), hosts.suspects(rows, catalogue)
    result.preflight = _preflight(result)
    return result


def _faults(rows: Sequence[JobRow]) -> list[Fault]:
    alike = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.time or 0):
        if row.cause:
            alike[row.cause, row.fault].append(row)
    faults = []
    for (cause, _), own in alike.items():
        fault = Fault(cause=cause, summary=own[-1].summary, jobs=[row.name for row in own])
        fault.first_seen, fault.last_seen = own[0].time, own[-1].time
        if hours := [row.gpu_hours for row in own if row.gpu_hours is not None]:
            fault.gpu_hours = sum(hours)
        faults.append(fault)
    of_cause = Counter(row.cause for row in rows)
    return sorted(faults, key=lambda fault: (-len(fault.jobs), -of_cause[fault.cause], fault.cause))


def _gaps(rows: Sequence[JobRow], accounts: dict[str, sacct.Record], passed_over: Sequence[str]) -> list[str]:
    notes = [f"Passed over, as no logs: {listed(passed_over)}."] if passed_over else []
    if unplaced := sum(not row.nodes for row in rows):
        notes.append(
            f"No node is known for {counted(unplaced, 'job')}, which the hosts' counts leave out. "
            "Save `sacct --parsable2 -o JobID,State,NodeList,Elapsed,AllocTRES,End` beside the logs."
        )
    if undated := sum(row.time_is_of_file for row in rows if row.cause):
        notes.append(f"The log has no time for {counted(undated, 'failed job')}, so the time of the file stands in.")
    used = {id(accounts[row.job_id]) for row in rows if row.job_id in accounts}
    if unused := len(set(map(id, accounts.values())) - used):
        notes.append(f"sacct lists {counted(unused, 'job')} without a log here, which are left out.")
    return notes


def _preflight(result: Jobs) -> str:
    """A slow node shows only beside sound ones, so two of those take part."""
    suspects = [suspect.host for suspect in result.suspect_hosts]
    if not suspects:
        return ""
    others = [count for count in result.host_counts if count.host not in suspects]
    others.sort(key=lambda count: (count.failed / count.total, -count.total))
    nodes = [*suspects, *(count.host for count in others[:2])]
    return f"sbatch --nodes={len(nodes)} --nodelist='{compress(nodes)}' preflight.sbatch"
