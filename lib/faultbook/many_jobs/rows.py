"""Triage each job into a row, on all cores. Run as a module, it is the process that does a share of them."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from subprocess import PIPE, Popen

import msgspec

from faultbook.cluster.hostlists import expand
from faultbook.diagnosis.pipeline import triage
from faultbook.errors import FaultbookError
from faultbook.inputs.decoding import text_lines
from faultbook.inputs.lines import split
from faultbook.many_jobs.grouping import Files
from faultbook.records.diagnosis import Diagnosis, Finding
from faultbook.records.jobs import JobRow

_JOBS_FOR_A_PROCESS = 20  # fewer are done sooner than a new process starts
_OPENING_LINES = 3000  # of each file, searched for nodes; a job names them as it starts
_NODE_LIST = re.compile(r"(?i)\b(?:SLURM_(?:JOB_|STEP_)?)?NODE_?LIST\b[\"']?\s*[=:]\s*[\"']?([\w.,\[\]-]+)")
_SRUN = re.compile(r"srun: (?:error: )?(?:Node )?([\w.,\[\]-]+)(?:: tasks? \d|, \d+ tasks started)")
_JOB_ID = re.compile(r"\*\*\* (?:JOB|STEP) (\d+)|SLURM_JOB_?ID[\"']?\s*[=:]\s*[\"']?(\d+)")
_PARTICULARS = re.compile(r"(?:/[\w.@+-]+){2,}|0x[0-9a-f]+|\d+(?:\.\d+)?")


def short(host: str) -> str:
    """gpu07.cluster.example and gpu07 are one host. An address stays whole."""
    return host.partition(".")[0] if host[:1].isalpha() else host


def _openings(diagnosis: Diagnosis) -> list[str]:
    lines: list[str] = []
    for source in diagnosis.sources:
        if os.path.isfile(source.name):
            with suppress(FaultbookError):
                lines += islice(text_lines(source.name), _OPENING_LINES)
    return lines


def _nodes(lines: Sequence[str]) -> set[str]:
    # Taking a line apart is slow, so only one line is taken apart for each distinct beginning.
    samples = {line.partition(" ")[0].partition(":")[0]: line for line in lines}
    samples |= {line.partition(" [")[0][-64:]: line for line in lines if " NCCL " in line}
    nodes = {part.host for line in samples.values() for part in split(line[:300].encode()) if part.host}
    for line in lines:
        if "srun: " in line or "LIST" in line or "list" in line or "List" in line:
            for names in _SRUN.findall(line) + _NODE_LIST.findall(line):
                with suppress(FaultbookError):
                    nodes.update(expand(names))
    return nodes


def _fault(finding: Finding, diagnosis: Diagnosis) -> str:
    """Equal for the same message from the same function, whatever the ranks, hosts, sizes and paths."""
    decisive = [(line.source, line.line) for line in finding.evidence[:1]]
    signature = next((event.signature for event in diagnosis.events if (event.source, event.line) in decisive), "")
    parts = [finding.cause, finding.details.get("reason") or signature]
    if "exception" in finding.details:
        parts += [finding.details["exception"], _PARTICULARS.sub("#", str(finding.details.get("message", "")))[:120]]
    if finding.action == "fix_first":
        parts += [f"{Path(line.file).name}:{line.function}" for line in finding.code[:1]]
    return " ".join(map(str, parts))


def row_of(files: Files) -> JobRow:
    row = JobRow(name=files.name, paths=files.paths, job_id=files.job_id, action="investigate")
    try:
        if not all(os.path.isfile(path) or os.path.isdir(path) for path in files.paths):
            raise FaultbookError("it is not a regular file or a folder")
        diagnosis = triage(*files.paths)
    except FaultbookError as error:
        row.unread = row.summary = " ".join(str(error).split())
        return row
    lines = _openings(diagnosis)
    row.outcome, row.summary = diagnosis.outcome, diagnosis.outcome_reason
    row.nodes = sorted({short(host) for host in (*diagnosis.hosts, *_nodes(lines))} - {"localhost", "127.0.0.1"})
    said = (
        _JOB_ID.search(text)
        for text in (*(e.text for e in diagnosis.events), *lines)
        if "JOB" in text or "STEP" in text
    )
    row.job_id = row.job_id or next((found[1] or found[2] for found in said if found), "")
    row.time = diagnosis.last_time or max(map(os.path.getmtime, files.paths))
    row.time_is_of_file = diagnosis.last_time is None
    row.warnings = list(dict.fromkeys(warning.cause for warning in diagnosis.warnings))
    if diagnosis.outcome == "finished":
        row.action = None
    for best in diagnosis.findings[:1]:
        row.cause, row.confidence, row.action, row.summary = best.cause, best.confidence, best.action, best.summary
        row.ranks, row.hosts, row.fault = best.ranks, best.hosts, _fault(best, diagnosis)
        row.reason = best.details.get("reason") if best.cause == "job.killed" else None
    return row


def rows_of(jobs: Sequence[Files]) -> Iterator[JobRow]:
    """In order. multiprocessing would run an unguarded script's top level again, or fork a kernel's threads."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = min(cores, len(jobs) // _JOBS_FOR_A_PROCESS)
    if count < 2:
        yield from map(row_of, jobs)
        return
    idle: SimpleQueue[Popen[bytes]] = SimpleQueue()

    def ask(files: Files) -> JobRow:
        child = idle.get()
        assert child.stdin and child.stdout
        try:
            child.stdin.write(msgspec.json.encode(files) + b"\n")
            child.stdin.flush()
            return msgspec.json.decode(child.stdout.readline(), type=JobRow)
        except (OSError, ValueError) as error:
            raise FaultbookError(f"the process that read {files.name} ended without an answer") from error
        finally:
            idle.put(child)

    with ExitStack() as stack:
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        for _ in range(count):
            # Its own session keeps Ctrl-C from printing a traceback for each process.
            child = Popen([sys.executable, "-m", __name__], stdin=PIPE, stdout=PIPE, start_new_session=True)
            stack.enter_context(child)
            stack.callback(child.kill)
            idle.put(child)
        yield from pool.map(ask, jobs)


if __name__ == "__main__":
    for request in sys.stdin.buffer:
        sys.stdout.buffer.write(msgspec.json.encode(row_of(msgspec.json.decode(request, type=Files))) + b"\n")
        sys.stdout.buffer.flush()
