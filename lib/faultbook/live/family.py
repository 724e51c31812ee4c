"""A job's processes, from /proc, and which of them are its ranks."""

import os
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Who says a process's rank, most specific first: torchrun inherits the task number that srun gave it.
_RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
)
_NAMES = "|".join(["NODE_RANK", *(name for names in _RANK_VARIABLES for name in names)])
_NUMBERS = re.compile(rf"(?:^|\0)({_NAMES})=(\d{{1,9}})(?=\0)".encode())
_HELPERS = re.compile(rb"multiprocessing\.resource_tracker|compile_worker|wandb|debugpy|tensorboard")


def read(pid: int | str, name: str, most: int = 4096) -> bytes:
    """A file of /proc/PID, or nothing. Called many times a second, hence the bare calls."""
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, most)
        finally:
            os.close(fd)
    except OSError:
        return b""


class ProcessStatus(Struct):
    name: str
    parent: int
    started: int  # in ticks since boot; with the pid it tells a process from a later one
    rss_bytes: int


def status(pid: int) -> ProcessStatus | None:
    """None for a process that has ended."""
    front, _, rest = read(pid, "stat").rpartition(b") ")
    fields = rest.split()
    if len(fields) < 22 or fields[0] in b"ZX":
        return None
    name = front.partition(b"(")[2].decode(errors="replace")
    return ProcessStatus(name, int(fields[1]), int(fields[19]), int(fields[21]) * _PAGE_BYTES)


def _rss_bytes(pid: int) -> int:
    """Cheaper than `status`, which visits every thread. 0 for a process that has ended."""
    return int((read(pid, "statm").split() or [b"0", b"0"])[1]) * _PAGE_BYTES


def wakes(pid: int) -> int:
    """How often the main thread has gone to sleep. For one that is blocked, this stands still."""
    found = re.search(rb"\nvoluntary_ctxt_switches:\s+(\d+)", read(pid, f"task/{pid}/status", 1 << 16))
    return int(found[1]) if found else 0


def uses_gpu(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return any(b"/dev/nvidia" in line or b"/dev/kfd" in line for line in maps)
    except OSError:
        return False


def open_descriptors(pid: int) -> int | None:
    try:  # Linux 6.2 gives the count as the folder's size, which saves listing it
        return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return None


class Member(Struct, kw_only=True):
    """Of the command line and the environment, which may hold secrets, only these facts leave this module."""

    pid: int
    status: ProcessStatus
    python: bool
    program: int  # a hash of its arguments, which a fork shares
    helper: bool
    worker: bool  # of a DataLoader
    numbers: dict[str, int]  # the launcher's variables
    fd_limit: int | None
    traced_to: str  # the record's folder, under `watch --trace`


def _member(pid: int, now: ProcessStatus) -> Member:
    command = read(pid, "cmdline")
    try:
        executable = os.readlink(f"/proc/{pid}/exe")
    except OSError:
        executable = os.fsdecode(command.partition(b"\0")[0])
    limit = re.search(rb"Max open files +(\d+)", read(pid, "limits"))
    environment = read(pid, "environ", 1 << 20)
    traced = re.search(rb"(?:^|\0)FAULTBOOK_TRACE=([^\0]+)", environment)
    return Member(
        pid=pid,
        status=now,
        python="python" in os.path.basename(executable).lower(),
        program=hash(os.path.basename(b"".join(command.split(b"\0")[1:2]))),
        helper=any(_HELPERS.search(word) for word in command.split(b"\0")[:3]),
        worker=now.name == "pt_data_worker",
        numbers={key.decode(): int(value) for key, value in _NUMBERS.findall(environment)},
        fd_limit=int(limit[1]) if limit else None,
        traced_to=os.fsdecode(traced[1]) if traced else "",
    )


class Family:
    """A process and its descendants. One that has been seen stays a member when its parent dies."""

    def __init__(self, root: int) -> None:
        self.root = root
        self.members: dict[int, Member] = {}  # parents before their children
        self._strangers: set[str] = set()
        self._due: dict[int, tuple[int, int]] = {}
        self._round = 0

    def _newcomers(self) -> Iterator[tuple[int, ProcessStatus]]:
        names = set(os.listdir("/proc"))
        pids = (int(name) for name in names - self._strangers if name.isdigit())
        found = [(pid, now) for pid in pids if pid not in self.members and (now := status(pid))]
        self._strangers = names
        return iter(sorted(found, key=lambda pair: (pair[1].started, pair[0])))

    def adopt(self, members: Mapping[int, Member]) -> None:
        self.members |= members
        self._due |= dict.fromkeys(members, (0, 1))

    def refresh(self, everything: bool = False) -> bool:
        """Update `members`, and say whether anything but their sizes may have changed."""
        self._round += 1
        changed = False
        for pid, member in list(self.members.items()):
            due, wait = self._due[pid]
            if self._round < due and not everything and (rss_bytes := _rss_bytes(pid)):
                member.status.rss_bytes = rss_bytes
                continue
            changed, now = True, status(pid)
            if now and now.started == member.status.started:
                # An exec or a new limit comes mostly soon after the start, so look again ever more rarely.
                fresh, self._due[pid] = _member(pid, now), (self._round + wait, min(2 * wait, 64))
                if member.numbers and not fresh.numbers:  # it is exiting, or `setproctitle` wrote over its environment
                    fresh.numbers, fresh.python, fresh.program = member.numbers, member.python, member.program
                self.members[pid] = fresh
            else:
                del self.members[pid], self._due[pid]
        for pid, now in self._newcomers():
            if now.parent in self.members or (pid == self.root and self._round == 1):
                self.members[pid], self._due[pid] = _member(pid, now), (self._round + 1, 2)
                changed = True
        return changed


def ancestors(members: Mapping[int, Member], pid: int) -> Iterator[Member]:
    while (pid := members[pid].status.parent) in members:
        yield members[pid]


def _told(members: Mapping[int, Member], rank: str, local: str) -> dict[int, int]:
    """The processes that a launcher gave a rank. What they start inherits it, and is no rank."""
    told: dict[int, int] = {}
    for pid, member in members.items():
        said = (member.numbers.get(rank), member.numbers.get(local))
        if not member.python or member.helper or said == (None, None):
            continue
        if not any(a.python and (a.numbers.get(rank), a.numbers.get(local)) == said for a in ancestors(members, pid)):
            told[pid] = said[0] if said[0] is not None else said[1] or 0
    return told


def _lightning(members: Mapping[int, Member], ranks: dict[int, int]) -> dict[int, int]:
    """Lightning's first rank starts its script again for each of the others, and sets LOCAL_RANK but not RANK."""
    parents = {members[pid].status.parent for pid in ranks if members[pid].numbers.get("LOCAL_RANK")}
    first = members.get(parents.pop()) if len(parents) == 1 else None
    others = [members[pid] for pid in ranks if first and pid != first.pid]
    if not first or any(m.program != first.program or not m.numbers.get("LOCAL_RANK") for m in others):
        return {}
    offset = others[0].numbers.get("NODE_RANK", 0) * (len(others) + 1)
    return {first.pid: offset} | {member.pid: offset + member.numbers["LOCAL_RANK"] for member in others}


def ranks_of(members: Mapping[int, Member]) -> tuple[dict[int, int], int | None]:
    """Each rank's number by its pid, and the world size, as far as the environment tells. `mp.spawn` sets neither."""
    for rank, local, size in _RANK_VARIABLES:
        told = _told(members, rank, local)
        launchers = {ancestor.pid for pid in told for ancestor in ancestors(members, pid)}
        ranks = _lightning(members, told) or {pid: number for pid, number in told.items() if pid not in launchers}
        if ranks:
            return ranks, max(members[pid].numbers.get(size, 0) for pid in ranks) or None
    return {}, None
