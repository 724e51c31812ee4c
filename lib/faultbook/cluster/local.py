"""The checks that each node runs by itself."""

import platform
import socket
import time
from collections.abc import Callable
from typing import Any

from faultbook.children import Progress
from faultbook.classes import all_classes, class_named
from faultbook.classes.shm.checks import ASSUMED_RANKS
from faultbook.cluster.nodes import Launch, Node
from faultbook.errors import FaultbookError
from faultbook.options import Values
from faultbook.probes import probe
from faultbook.records.checks import Check
from faultbook.version import __version__

# These need a master or a model, which preflight is not given.
_NEVER_ASKED = ("network.resolve", "network.master", "memory.model_load")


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


def _probes(launch: Launch, values: Values) -> dict[str, dict[str, Any]]:
    """The options of each probe to run, in order."""
    together = launch.by == "torchrun"
    given: dict[str, dict[str, Any]] = {
        # Preflight is often launched with fewer ranks than the job, so never assume fewer than the probe does.
        "shm": {"ranks": launch.local_size if launch.local_size > ASSUMED_RANKS else None},
        "storage": {"path": values["path"]},
        "gpu": {"ranks": launch.local_size if together else None},
        "fds": {"children": 1},
        "collectives": {"max_bytes": values["max_bytes"]},
    }
    ordered = sorted(all_classes().values(), key=lambda each: each.preflight_order)
    probes = {each.name: given.get(each.name, {}) for each in ordered}
    if together:  # the sweep then runs over the job's own ranks
        del probes["collectives"]
    return probes


def measure(node: Node, launch: Launch, values: Values, changed: Callable[[], None], progress: Progress) -> None:
    """Add each class's checks to `node`, and call `changed` as each begins."""
    for name, options in _probes(launch, values).items():
        node.stage = f"the {name} checks"
        changed()
        if name == "storage" and not values["path"]:
            summary = "Give --path, the folder that the job writes its checkpoints to."
            node.checks += [Check(id="storage.write", host=node.host, status="not_measured", summary=summary)]
            continue
        progress(f"Checking {name}")
        try:
            result = probe(name, python=launch.python, launcher="", **options)
        except FaultbookError as error:
            if not launch.by:
                raise
            # To leave now would make the launcher end every other node before the report.
            node.checks += [
                Check(id=f"{class_named(name).check_prefix}probe", host=node.host, status="fail", summary=str(error))
            ]
            continue
        checks = [check for check in result.checks if check.id not in _NEVER_ASKED]
        for check in checks:
            check.host = node.host
            if check.status == "pass":
                check.fixes = []  # nobody reads them, and 512 nodes would repeat them
        node.checks += checks
        node.versions |= result.versions
