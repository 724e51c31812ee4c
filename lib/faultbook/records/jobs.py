"""Many jobs at once: a row for each, the faults that recur, and the hosts that look bad."""

from msgspec import Struct

from faultbook.records.base import Result
from faultbook.records.diagnosis import Action, Confidence, Outcome


class JobRow(Struct, kw_only=True):
    name: str
    outcome: Outcome = "no_end"
    cause: str | None = None  # of the first finding, as the next four are
    confidence: Confidence | None = None
    ranks: list[int] = []
    hosts: list[str] = []  # at fault
    action: Action | None = None  # None for a job that finished
    nodes: list[str] = []  # all that it ran on, as far as its logs and sacct show
    summary: str = ""
    reason: str | None = None  # of a kill
    fault: str = ""  # equal for jobs that failed of the same fault
    paths: list[str] = []
    unread: str = ""  # why none of its files could be read
    job_id: str = ""
    time: float | None = None  # of its end, in seconds since 1970, reading the log's clock as UTC
    time_is_of_file: bool = False  # the log has no time, and copying its file may have changed this one
    warnings: list[str] = []  # the causes of what went wrong without ending it
    state: str = ""  # from sacct, as the next is
    gpu_hours: float | None = None

    @property
    def tells_nothing(self) -> bool:
        """Its log could not be read, and sacct did not say how it ended."""
        return bool(self.unread) and self.outcome == "no_end"


class Fault(Struct, kw_only=True):
    """Jobs that failed in the same way."""

    cause: str
    summary: str  # of the latest
    jobs: list[str]
    first_seen: float | None = None
    last_seen: float | None = None
    gpu_hours: float | None = None


class SuspectHost(Struct, kw_only=True):
    host: str
    failed: int  # its jobs that failed of a cause that a machine can produce
    total: int  # all its jobs
    named: int = 0  # the jobs in which a hardware fault names it
    failed_elsewhere: int = 0  # the same two counts, for the jobs that did not use it
    total_elsewhere: int = 0
    chance: float | None = None  # that luck alone makes some host look this bad; None where only `named` speaks
    why: str = ""


class HostCount(Struct):
    host: str
    failed: int  # of a cause that a machine can produce
    failed_otherwise: int
    total: int


class Jobs(Result, kw_only=True, tag="jobs"):
    jobs: list[JobRow]
    suspect_hosts: list[SuspectHost] = []
    faults: list[Fault] = []  # the most frequent first
    host_counts: list[HostCount] = []
    notes: list[str] = []  # how the files were grouped, and what the counts leave out
    preflight: str = ""  # the command that tests the suspects
