"""What was measured on a job while it ran. `at_s` counts seconds from the job's start."""

from itertools import takewhile

from msgspec import Struct

from faultbook.records.base import Fix, Result

ENDING_S = 90  # torchrun gives the other ranks 30 s to end, and NCCL's watchdog waits 60 s for its dumps
KILLED_STATUS = 124  # as `timeout` has it


class Frame(Struct, frozen=True):
    name: str
    file: str
    line: int


class Stack(Struct, kw_only=True):
    """One process's main thread, innermost call first."""

    pid: int
    rank: int | None = None
    frames: list[Frame] = []
    problem: str = ""  # why there are no frames

    @property
    def fetching(self) -> list[Frame]:
        """A DataLoader worker's own calls, or none if it is idle. A forked one has its rank's calls beneath them."""
        own = list(takewhile(lambda frame: frame.name != "_worker_loop", self.frames))
        idle = len(own) < len(self.frames) and (not own or own[-1].file.endswith(("queues.py", "_utils/worker.py")))
        return [] if idle else own


class StackGroup(Struct, kw_only=True):
    """Ranks that are at the same place."""

    ranks: list[int]
    pids: list[int]
    frames: list[Frame]
    collective: str = ""  # the function of torch.distributed that they are in
    waiting: str = ""  # what else they wait for other ranks in, such as "backward()" or ".item()"
    odd: bool = False

    @property
    def call(self) -> str:
        """In which they wait for other ranks. Empty if they do not."""
        return self.collective or self.waiting


class Stacks(Result, kw_only=True, tag="stacks"):
    pid: int
    host: str = ""
    world_size: int | None = None  # as the launcher told its ranks
    groups: list[StackGroup] = []  # smallest first
    workers: list[Stack] = []  # DataLoader workers, each with the rank that it feeds
    unread: list[Stack] = []
    fixes: list[Fix] = []


class TracedPlace(Struct):
    frames: list[Frame]
    samples: int


class Trace(Struct, kw_only=True):
    """Where a process's main thread was seen from inside, by `watch --trace`."""

    pid: int
    host: str
    rank: int | None  # as torch.distributed has it
    world_size: int | None
    places: list[TracedPlace]  # the commonest
    samples: int  # at all places


class Process(Struct, kw_only=True, tag_field="kind", tag="process"):
    pid: int
    name: str
    rank: int | None = None
    worker: bool = False  # of a DataLoader
    fd_limit: int | None = None


class Sample(Struct, kw_only=True, omit_defaults=True, tag_field="kind", tag="sample"):
    """The worst of each figure since the sample before. A figure that could not be read is absent."""

    at_s: float
    fds: dict[str, int] = {}  # by pid
    rss_bytes: dict[str, int] = {}  # by pid
    shm_bytes: int | None = None
    shm_total_bytes: int | None = None
    memory_bytes: int | None = None  # without page cache: the cgroup's if it has a limit, else the host's
    memory_limit_bytes: int | None = None  # of the cgroup
    oom_kills: int | None = None  # in the job's cgroup, since the start
    host_oom_kills: int | None = None  # on the whole host, since the start
    disk_free_bytes: dict[str, int] = {}  # by mount point
    gpu_bytes: dict[str, int] = {}  # by nvidia-smi's index
    gpu_total_bytes: dict[str, int] = {}


class Stall(Struct, kw_only=True):
    since_s: float  # the last output
    at_s: float  # when the stacks were taken
    until_s: float | None = None  # when output came again
    file: str
    stacks: Stacks
    stuck: bool = False  # the latest look found that the ranks had not moved since the one before
    looks: int = 0  # 0 in a record of 0.1.0, where only ranks inside a collective counted as stuck
    recovered: bool = False  # once output came again, the ranks that had held the job up were seen to have moved on


class Signal(Struct):
    """One that was sent to the job from outside."""

    at_s: float
    name: str


class Watched(Result, kw_only=True, tag="watched"):
    """`created` is the job's start."""

    command: list[str]
    host: str
    folder: str = ""
    pid: int | None = None
    returncode: int | None = None  # negative for a signal; None while it runs, or if the watcher died first
    duration_s: float = 0
    elsewhere: bool = False  # the command only started the job, as srun or docker do: the figures are not the job's
    host_memory_bytes: int | None = None
    processes: list[Process] = []
    samples: list[Sample] = []
    stalls: list[Stall] = []
    signals: list[Signal] = []
    killed_at_s: float | None = None  # when `--kill-after` ended the job

    @property
    def final_stall(self) -> Stall | None:
        """The longest silence that lasted to near the end. A job that is being stopped falls silent once more."""
        spans = [((s.until_s or self.duration_s) - s.since_s, s) for s in self.stalls]
        late = [(span_s, s) for span_s, s in spans if s.since_s + span_s >= self.duration_s - ENDING_S]
        return max(late, key=lambda pair: (pair[1].stuck, pair[0]))[1] if late else None

    @property
    def status(self) -> int | None:
        """The exit status, as a shell gives it."""
        if self.killed_at_s is not None and self.returncode is not None:
            return KILLED_STATUS
        return self.returncode if self.returncode is None or self.returncode >= 0 else 128 - self.returncode
