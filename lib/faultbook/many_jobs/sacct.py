"""Read saved `sacct --parsable2` output, and add what it knows to the jobs' rows."""

import csv
import re
from contextlib import suppress
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path

from faultbook.cluster.hostlists import expand
from faultbook.errors import FaultbookError
from faultbook.inputs.decoding import text_lines
from faultbook.records.diagnosis import Action
from faultbook.records.jobs import JobRow

Record = dict[str, str]  # by column, in lower case

# With the separator that `--delimiter` or a spreadsheet chose. The command itself may have been pasted above it.
_HEADER = re.compile(r'(?i)(?:[\w" ]+([|,;\t]))*[" ]*JobID(?:Raw)?[" ]*(?:([|,;\t])[\w" |,;\t]*|(?(1)|(?!)))$')
_LINES_BEFORE_HEADER = 8
_ELAPSED = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)(?:\.\d+)?")
_GPUS = re.compile(r"gres/gpu=(\d+)|gpu(?::[\w.-]+)?[:=](\d+)")
# What a state proves of a job whose log shows no cause: the cause, the reason of a kill, and the action.
_STATES: dict[str, tuple[str, str | None, Action]] = {
    "TIMEOUT": ("job.killed", "time_limit", "investigate"),
    "DEADLINE": ("job.killed", "time_limit", "investigate"),
    "PREEMPTED": ("job.killed", "preempted", "requeue"),
    "NODE_FAIL": ("job.killed", "node_failure", "requeue"),
    "BOOT_FAIL": ("job.killed", "node_failure", "requeue"),
    "CANCELLED": ("job.killed", "cancelled", "investigate"),
    "OUT_OF_MEMORY": ("memory.host_oom", None, "fix_first"),
    "FAILED": ("unknown", None, "investigate"),
}
_NO_FAILURE: tuple[None, None, Action] = (None, None, "investigate")


def records(path: Path) -> dict[str, Record] | None:
    """By job id, without the jobs' steps. None if the file is not sacct's."""
    if not path.is_file() or re.search(r"\d\.(?:out|err)$", path.name):
        return None
    try:
        lines = filter(None, text_lines(path))
        found = next(filter(None, map(_HEADER.match, islice(lines, _LINES_BEFORE_HEADER))), None)
        if not found:
            return None
        names, *table = csv.reader([found.string, *lines], delimiter=found[1] or found[2], skipinitialspace=True)
        rows = [dict(zip((name.strip().lower() for name in names), row, strict=False)) for row in table]
    except (FaultbookError, csv.Error):  # it becomes a row that says why it could not be read
        return None
    ids = ((row.get(column, "").strip(), row) for row in rows for column in ("jobidraw", "jobid"))
    return {job_id: row for job_id, row in ids if job_id and "." not in job_id}


def _seconds(record: Record) -> float | None:
    if record.get("elapsedraw", "").isdecimal():
        return float(record["elapsedraw"])
    found = _ELAPSED.fullmatch(record.get("elapsed", ""))
    if not found:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _hosts(text: str) -> list[str]:
    with suppress(FaultbookError):
        return [] if text.startswith("None") else expand(text)
    return []


def _state(text: str) -> str:
    """`CANCELLED by 1000` is CANCELLED. sacct marks with `+` a state that it cut to fit a column: `OUT_OF_ME+`."""
    word = text.partition(" ")[0].rstrip("+")
    return next((state for state in _STATES if word and text.endswith("+") and state.startswith(word)), word)


def add_to(row: JobRow, record: Record) -> None:
    allocated = _hosts(record.get("nodelist", ""))
    row.nodes = allocated or row.nodes
    row.state = _state(record.get("state", ""))
    gpus, seconds = _GPUS.search(record.get("alloctres") or record.get("allocgres", "")), _seconds(record)
    if gpus and seconds is not None:
        row.gpu_hours = round(int(gpus[1] or gpus[2]) * seconds / 3600, 3)
    with suppress(ValueError):
        row.time = datetime.fromisoformat(record.get("end", "")).replace(tzinfo=timezone.utc).timestamp()
        row.time_is_of_file = False
    cause, reason, action = _STATES.get(row.state, _NO_FAILURE)
    unexplained = row.cause is None or (row.cause, row.reason) in (("unknown", None), ("job.killed", "unknown"))
    if cause and unexplained and not (cause == "unknown" and row.cause):
        row.outcome, row.cause, row.reason, row.action, row.confidence = "failed", cause, reason, action, "likely"
        of_log = "could not be read" if row.unread else "shows no cause"
        row.summary, row.fault = f"The log {of_log}, and sacct says {row.state}.", f"{cause} {reason}"
        row.ranks, row.hosts = [], []
    elif row.state == "COMPLETED" and row.outcome == "no_end":
        row.outcome, row.action, row.summary = "finished", None, "sacct says COMPLETED."
    if row.cause == "gpu.hardware" and row.confidence != "possible" and len(allocated) == 1:
        row.hosts, row.action = allocated, "exclude_hosts"
    if row.reason == "node_failure" and (failed := _hosts(record.get("failednode", ""))):
        row.hosts, row.action = failed, "exclude_hosts"
