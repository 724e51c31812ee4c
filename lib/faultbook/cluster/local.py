"""The checks that each node runs by itself, and preflight's options, which include those of every probe."""

import os
import platform
import socket
import time
from collections.abc import Callable, Mapping

from msgspec import structs

from faultbook.children import Progress
from faultbook.classes import FailureClass, all_classes, collectives, gpu, storage
from faultbook.classes.shm.checks import ASSUMED_RANKS
from faultbook.cluster.nodes import Launch, Node
from faultbook.errors import FaultbookError
from faultbook.options import Option, Values, resolve
from faultbook.probes import probe
from faultbook.records.base import Fix
from faultbook.records.checks import Check
from faultbook.version import __version__

TIMEOUT_S = 60
_PATH = Option("path", "path", None, "The folder that the job writes to.", env="FAULTBOOK_STORAGE_PATH")
_LAUNCH_OPTIONS = (
    Option("out", "path", None, "A folder where each host keeps its own file as it goes."),
    Option("expect", "text", None, "The hosts that must report, such as a,b or node[01-04]."),
    Option("timeout", "seconds", None, f"How long to wait for another node. Default: {TIMEOUT_S}.", low=5, high=3600),
)


def _in_preflight(each: FailureClass, option: Option) -> Option:
    """A probe's option as preflight offers it. Its default is None, so that the probe applies its own."""
    if option.variable == _PATH.variable:
        return _PATH
    if option.default not in (None, False):
        option = structs.replace(option, help=f"{option.help} Default: {option.spelt(option.default)}.")
    return structs.replace(option, name=each.preflight_names.get(option.name, option.name), default=None)


def offered(each: FailureClass) -> dict[str, Option]:
    """Preflight's option for each of a probe's, by the probe's name for it."""
    return {o.name: _in_preflight(each, o) for o in each.probe().OPTIONS if o.name not in each.preflight_values}


def _all_options() -> tuple[Option, ...]:
    """Probes that have an option of one name, such as `ranks`, share it."""
    options = {option.name: option for option in (_PATH, *_LAUNCH_OPTIONS)}
    for each in all_classes().values():
        for option in offered(each).values():
            options.setdefault(option.name, option)
    return tuple(options.values())


OPTIONS = _all_options()


def with_variables(given: Mapping[str, object]) -> Values:
    """Every option's value: the one given, or else that of its FAULTBOOK_ variable, or else None."""
    values = resolve(OPTIONS, given)
    for option in OPTIONS:
        if values[option.name] is None and os.environ.get(option.variable):
            values[option.name] = option.parse(os.environ[option.variable], option.variable)
    return values


def probe_values(each: FailureClass, values: Mapping[str, object], launched_ranks: int = 1) -> Values:
    """The values for one probe, from preflight's."""
    given = {name: values.get(option.name) for name, option in offered(each).items()}
    for option in each.probe().OPTIONS:
        # Preflight is often launched with fewer ranks than the job, so the launch can only raise a probe's default.
        counts_ranks = option.fact == "local_ranks" and option.name in given
        if counts_ranks and given[option.name] is None and launched_ranks > (option.default or ASSUMED_RANKS):
            given[option.name] = launched_ranks
    return resolve(each.probe().OPTIONS, {**given, **each.preflight_values})


def new_node(launch: Launch, values: Values) -> Node:
    first = launch.rank - launch.local_rank
    return Node(
        host=launch.host,
        hostname=socket.gethostname(),
        launcher=launch.by,
        node_rank=launch.node_rank,
        nodes=launch.nodes,
        ranks=list(range(first, first + launch.local_size)) if launch.by == "torchrun" else [],
        job=launch.job,
        run=launch.run,
        started=time.time(),
        updated=time.time(),
        versions={"faultbook": __version__, "kernel": platform.release()},
        options=values,
    )


def _hidden_gpus(host: str) -> Check:
    summary = "Only some of this node's GPUs were tested: Slurm gave it more than the measuring task can see."
    text = "Give one task all of a node's GPUs, without --gpus-per-task."
    fix = Fix(text, "srun --ntasks-per-node=1 --gpus-per-node=8 faultbook preflight")
    return Check(id="gpu.coverage", host=host, status="not_measured", summary=summary, fixes=[fix])


def _measure_class(each: FailureClass, node: Node, launch: Launch, values: Values) -> list[Check]:
    if each is storage.CLASS and not values["path"]:
        summary = "Give --path, the folder that the job writes its checkpoints to."
        return [Check(id="storage.write", host=node.host, status="not_measured", summary=summary)]
    try:
        result = probe(each.name, python=launch.python, launcher="", **probe_values(each, values, launch.local_size))
    except FaultbookError as error:
        if not launch.by:
            raise
        # To leave now would make the launcher end every other node before the report.
        return [Check(id=f"{each.check_prefix}probe", host=node.host, status="fail", summary=str(error))]
    node.versions |= result.versions
    for check in result.checks:
        check.host = node.host
        if check.status == "pass":
            check.fixes = []  # nobody reads them, and 512 nodes would repeat them
    return result.checks + [_hidden_gpus(node.host)] * (each is gpu.CLASS and launch.hides_gpus)


def measure(node: Node, launch: Launch, values: Values, changed: Callable[[], None], progress: Progress) -> None:
    """Add each class's checks to `node`, and call `changed` as each begins."""
    for each in sorted(all_classes().values(), key=lambda each: each.preflight_order):
        if each is collectives.CLASS and launch.by == "torchrun":  # the sweep then runs over the job's own ranks
            continue
        node.stage = f"the {each.name} checks"
        changed()
        progress(f"Checking {each.name}")
        node.checks += _measure_class(each, node, launch, values)
