"""`faultbook.preflight`: alone, under srun, under torchrun, or through a launcher."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from faultbook.children import Place, Progress
from faultbook.classes import class_names
from faultbook.classes.collectives.checks import MAX_BYTES
from faultbook.cluster import local, merging, roll
from faultbook.cluster.hostlists import expand
from faultbook.cluster.launches import Launch, detect
from faultbook.cluster.nodes import Node, NodeFile, read_folder
from faultbook.cluster.remote import through_launcher
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.options import Option, Values, resolve
from faultbook.records.checks import Checks

TIMEOUT_S = 60
OPTIONS = (
    Option("path", "path", None, "The folder that the job writes to.", env="FAULTBOOK_STORAGE_PATH"),
    MAX_BYTES,
    Option("out", "path", None, "A folder where each host keeps its own file as it goes."),
    Option("expect", "text", None, "The hosts that must report, such as a,b or node[01-04]."),
    Option("timeout", "seconds", None, f"How long to wait for another node. Default: {TIMEOUT_S}.", low=5, high=3600),
)


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Launchers stop a rank with a signal. As an exception, it lets the node say so in its file and clean up."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # srun and torchrun may each send it
        sys.exit(128 + number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, stop) for n in numbers if signal.getsignal(n) == signal.SIG_DFL}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _recording(launch: Launch, values: Values, folder: Path | None) -> Iterator[NodeFile]:
    file = NodeFile(folder if launch.local_rank == 0 else None, local.new_node(launch, values))
    try:
        with _stoppable():
            file.wait_for_first()
            if file.problem and not launch.by:
                raise FaultbookError(file.problem)
            yield file
    finally:
        if file.node.state == "running":
            file.node.state = "stopped"
        file.close()


def _by_itself(launch: Launch, values: Values, folder: Path | None, progress: Progress) -> tuple[Node, list[str]]:
    """This node's record, and what kept it from its file."""
    with _recording(launch, values, folder) as file:
        local.measure(file.node, launch, values, file.save, progress)
        file.node.state = "finished"
    return file.node, [f"{file.problem}."] if file.problem else []


def _await_files(launch: Launch, folder: Path, timeout_s: float) -> tuple[list[Node], list[Node]]:
    """The other tasks' nodes, once each has finished or has let its file stand still; and earlier runs' nodes."""
    seen: dict[int, tuple[float, float]] = {}  # by node rank: its last update, and when that was first seen
    start = time.monotonic()
    while True:
        try:
            found = read_folder(folder)[0]
        except FaultbookError:
            return [], []
        now = time.monotonic()
        nodes = {node.node_rank: node for node in found if node.run == launch.run}
        for rank, node in nodes.items():
            if seen.get(rank, (None,))[0] != node.updated:
                seen[rank] = node.updated, now
        waiting = [rank for rank in range(launch.nodes) if rank not in nodes or nodes[rank].state == "running"]
        if all(now > seen.get(rank, (0, start))[1] + timeout_s for rank in waiting if rank != launch.node_rank):
            nodes.pop(launch.node_rank, None)
            return list(nodes.values()), [node for node in found if node.run != launch.run]
        time.sleep(0.5 + launch.nodes / 100)


def _under_srun(
    launch: Launch, values: Values, folder: Path | None, expected: list[str], progress: Progress
) -> Checks | None:
    """The tasks meet only in the folder. None for a task that leaves the verdict to task 0."""
    if launch.local_rank:
        return None
    node, doubts = _by_itself(launch, values, folder, progress if launch.rank == 0 else lambda _: None)
    if folder and launch.rank == 0:
        progress(f"Waiting for the other nodes' files in {folder}")
        others, stale = _await_files(launch, folder, values["timeout"])
        return merging.merge([node, *others], expected or (expand(launch.hosts) if launch.hosts else []), stale, doubts)
    if folder and not doubts:
        return None
    if launch.nodes > 1 and not folder:
        doubts.append(f"This is one node of {launch.nodes:,}. With --out on a shared folder, one report has them all.")
    node.nodes, node.node_rank = 1, 0
    result = merging.merge([node], doubts=doubts)
    for reason in result.objections() if launch.rank else ():  # no report will speak for this node
        progress(reason)
    return result


def _alone(launch: Launch, values: Values, folder: Path | None, expected: list[str], progress: Progress) -> Checks:
    if not (folder and expected):
        node, doubts = _by_itself(launch, values, folder, progress)
        return merging.merge([node], expected, doubts=doubts)
    saved = read_folder(folder)[0] if folder.is_dir() else []
    is_expected = roll.unmatched(expected, [local.new_node(launch, values)]) != expected
    if is_expected or roll.unmatched(expected, saved) == expected:
        _by_itself(launch, values, folder, progress)
    else:
        progress(f"{launch.host} is not among the expected hosts: merging their files in {folder}")
    return merging.merge_folder(folder, expected, launch.job)


def preflight(
    *,
    path: PathLike | None = None,
    require: str | Iterable[str] | None = None,
    max_bytes: int | str | None = None,
    out: PathLike | None = None,
    expect: str | Iterable[str] | None = None,
    timeout: float | str | None = None,
    merge: bool = False,
    python: PathLike | None = None,
    launcher: str | None = None,
    progress: Progress | None = None,
    report: Callable[[Checks], None] | None = None,
) -> Checks:
    """Check this node, or every node of the srun or torchrun that started this process.

    The options are those of `faultbook preflight --help`; `result.objections(require)` lists what shuts the gate.
    `launcher` (by default FAULTBOOK_LAUNCHER) is a command to start it under, such as `srun -N4` or `torchrun ...`.
    `report` is called with the result on global rank 0, before any other rank of torchrun returns.
    """
    required, expected = class_names(require), expand(expect) if expect is not None else []
    given = {"path": path, "max_bytes": max_bytes, "out": out, "expect": ",".join(expected) or None, "timeout": timeout}
    asked = resolve(OPTIONS, given)
    values: Values = asked | {"timeout": asked["timeout"] or TIMEOUT_S, "expect": None}
    folder = Path(values["out"]).expanduser() if values["out"] else None
    place, tell = Place.chosen(python, launcher), progress or (lambda _: None)
    launch = detect(os.environ, place.python)

    def finish(result: Checks) -> Checks:
        result.options |= {"require": required, "expect": asked["expect"]}
        if report and (launch.rank == 0 or merge):
            report(result)
        return result

    if merge:
        if folder is None:
            raise FaultbookError("--merge needs --out, the folder that holds the nodes' files")
        return finish(merging.merge_folder(folder, expected, launch.job if expected else ""))
    if launch.by == "torchrun":
        with _recording(launch, values, folder) as file:
            from faultbook.cluster.together import take_part  # after the first write, since torch loads slowly

            return take_part(launch, values, file, expected, finish, tell)
    if launch.by == "srun":
        result = _under_srun(launch, values, folder, expected, tell)
        return finish(result) if result else Checks(checks=[], probe="preflight")
    if place.launcher:
        return finish(through_launcher(place, asked, tell))
    return finish(_alone(launch, values, folder, expected, tell))
