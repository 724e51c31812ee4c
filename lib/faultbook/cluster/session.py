"""`faultbook.preflight`: alone, under srun, under torchrun, or through a launcher."""

import contextlib
import os
import re
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from faultbook.children import Launcher, Place, Progress, run, split_command
from faultbook.classes import all_classes, class_names
from faultbook.cluster import local, merging
from faultbook.cluster.hostlists import expand
from faultbook.cluster.local import OPTIONS as OPTIONS
from faultbook.cluster.nodes import NODE, Launch, Node, NodeFile, detect, read_folder
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.options import Values, resolve
from faultbook.probes import reconsider_each_host
from faultbook.records.checks import Checks
from faultbook.records.stored import from_json

DEADLINE_S = 3600  # the queue counts too
# Launchers may put a label before each line: `srun --label`, `torchrun --tee`.
_OPENING = re.compile(r'^(.*)\{\r?\n\1 "schema":', re.MULTILINE)


def command_for(place: Place, values: Values) -> list[str]:
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in values.items()
        if value is not None and value is not False
    ]
    words = split_command(place.launcher, "the launcher")
    if "preflight" in words:  # the user has written the whole command
        return [*words, *flags, "--json"]
    arguments = ["-m", "faultbook", "preflight", *flags, "--json"]
    if not any(Path(word).name in ("torchrun", "torch.distributed.run") for word in words):
        return place.command(*arguments)
    return [*words, *(map(shlex.quote, arguments) if Path(words[0]).name == "ssh" else arguments)]


def report_in(output: str) -> Checks | None:
    opening = _OPENING.search(output)
    if not opening:
        return None
    label, lines = opening[1], []
    for line in output[opening.start() :].splitlines():
        if line.startswith(label) and (text := line[len(label) :])[:1] in ("{", " ", "}"):
            lines.append(text)
            if text == "}":
                break
    result = from_json("\n".join(lines).encode(), "the launcher's output")
    return result if isinstance(result, Checks) else None


def through_launcher(place: Place, values: Values, progress: Progress) -> Checks:
    command = command_for(place, values)
    progress(shlex.join(command))

    def show(line: str) -> None:
        if re.match(r"(\S+: ?)?(Checking|Waiting|Testing|Timing|Rank \d+|srun:) ", line):
            progress(line)

    with tempfile.NamedTemporaryFile(prefix="faultbook-") as stdout:
        # Apart from stderr, where other ranks' lines could land in the middle of the report.
        wrapped = ["sh", "-c", 'exec "$@" >"$0"', stdout.name, *command]
        done = run(wrapped, deadline_s=DEADLINE_S, env={"FAULTBOOK_LAUNCHER": "", "FAULTBOOK_PYTHON": ""}, on_line=show)
        output = stdout.read().decode(errors="replace")
    if result := report_in(output):
        return result
    said = [line.strip() for line in (output + done.output).splitlines() if re.search(r"\w", line)]
    telling = [line for line in said if re.search(r"faultbook: |No module named|not found", line)]
    last = f": {(telling or said)[-1][:300]}" if said else ""
    how = f"did not end within {DEADLINE_S // 60} minutes" if done.timed_out else f"ended with status {done.returncode}"
    last += ". Install faultbook there" * last.endswith("No module named faultbook")
    kept = f". Open the folder {values['out']} for what the nodes saved" if values["out"] else ""
    raise FaultbookError(f"`{place.launcher}` {how}, and printed no report{last}{kept}")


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
    node, problems = _by_itself(launch, values, folder, progress if launch.rank == 0 else lambda _: None)
    if folder and launch.rank == 0:
        progress(f"Waiting for the other nodes' files in {folder}")
        others, stale = _await_files(launch, folder, values["timeout"])
        return merging.merge(
            [node, *others], expected or (expand(launch.hosts) if launch.hosts else []), stale, problems
        )
    if folder and not problems:
        return None
    note = f"This is one node of {launch.nodes:,}. With --out on a shared folder, one report has them all."
    result = merging.merge_apart(node, note, problems)
    for reason in result.objections() if launch.rank else ():  # no report will speak for this node
        progress(reason)
    return result


def _for_another_job(saved: Checks, values: Values, source: PathLike) -> Checks:
    """Judge saved measurements for other values, such as more workers. A value that needs measuring is refused."""
    used = {option.name: option for each in all_classes().values() for option in local.offered(each).values()}
    changed = {name: values[name] for name in used if values[name] not in (None, saved.options.get(name))}
    for name, value in changed.items():
        if not used[name].slider and any(check.id != NODE for check in saved.checks):
            was = f"with {saved.options[name]}" if saved.options.get(name) is not None else "without it"
            raise FaultbookError(f"{name}={value} needs a new measurement: {source} was measured {was}")
    replaced = dict.fromkeys(used[name].replaces for name, value in changed.items() if value and used[name].replaces)
    checks, options = saved.checks, saved.options | replaced | changed
    for each in all_classes().values():
        if changed.keys().isdisjoint(option.name for option in local.offered(each).values()):
            continue
        own = local.probe_values(each, options, merging.ranks_per_node(saved))
        checks = [check for check in checks if not check.id.startswith(each.check_prefix)]
        checks += reconsider_each_host(each.name, saved, own)
    return merging.with_exclusion(structs.replace(saved, checks=checks, options=options))


def reopen(source: PathLike, **options: Any) -> Checks:
    """A saved preflight or an `--out` folder, with the options of `preflight` applied to it."""
    values = resolve(OPTIONS, options)
    return _for_another_job(merging.open_saved(source, values["expect"]), values, source)


def _alone(launch: Launch, values: Values, folder: Path | None, expected: list[str], progress: Progress) -> Checks:
    if not (folder and expected):
        node, problems = _by_itself(launch, values, folder, progress)
        return merging.merge([node], expected, problems=problems)
    saved = read_folder(folder)[0] if folder.is_dir() else []
    is_expected = merging.unmatched(expected, [local.new_node(launch, values)]) != expected
    if is_expected or merging.unmatched(expected, saved) == expected:
        _by_itself(launch, values, folder, progress)
    else:
        progress(f"{launch.host} is not among the expected hosts: merging their files in {folder}")
    return _for_another_job(merging.merge_folder(folder, expected, launch.job), values, folder)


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
    launcher: Launcher | None = None,
    progress: Progress | None = None,
    report: Callable[[Checks], None] | None = None,
    **options: Any,
) -> Checks:
    """Check this node, or every node of the srun or torchrun that started this process.

    The options are those of `faultbook preflight --help`, which include every probe's, such as `ranks` and `workers`.
    Each defaults to its FAULTBOOK_ variable. `result.objections(require)` lists what shuts the gate.
    `launcher` (by default FAULTBOOK_LAUNCHER) is a command to start it under, such as `srun -N4` or `torchrun ...`.
    `report` is called with the result on global rank 0, before any other rank of torchrun returns.
    """
    hosts = expect if expect is None else ",".join(expand(expect))
    given = {"path": path, "max_bytes": max_bytes, "out": out, "expect": hosts, "timeout": timeout, **options}
    asked = local.with_variables(given)
    required, expected = class_names(require), expand(asked["expect"]) if asked["expect"] else []
    values: Values = asked | {"timeout": asked["timeout"] or local.TIMEOUT_S, "expect": None}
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
        merged = merging.merge_folder(folder, expected, launch.job if expected else "")
        return finish(_for_another_job(merged, asked, folder))
    if launch.by == "torchrun":
        with _recording(launch, values, folder) as file:
            from faultbook.cluster.torchrun import take_part  # after the first write, since torch loads slowly

            return take_part(launch, values, file, expected, finish, tell)
    if launch.by == "srun":
        result = _under_srun(launch, values, folder, expected, tell)
        return finish(result) if result else Checks(checks=[], probe="preflight")
    if place.launcher:
        return finish(through_launcher(place, asked, tell))
    return finish(_alone(launch, values, folder, expected, tell))
