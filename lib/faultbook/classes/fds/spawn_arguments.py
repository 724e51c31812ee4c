"""Say before a spawn whether its arguments will make it fail, and which ones."""

import ast
import contextlib
import mmap
import os
import re
import resource
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from faultbook.classes.fds.spawn_rehearsal import Handle, Rehearsal, rehearse
from faultbook.records.base import Fix
from faultbook.records.checks import Check, Checks, Status
from faultbook.units import counted, listed, size_text

_PIPES = 7  # that a spawn opens for its first child and the resource tracker
_HEADROOM = 64  # for its further children, and what they open themselves
_KEEP = "`bad value(s) in fds_to_keep`"

_INSIDE = Fix(
    "Build it inside the worker and pass only its settings, or launch with `torchrun` "
    '(in Lightning, `strategy="ddp"`), which pickles nothing.'
)
_BY_NAME = Fix(
    "Or share tensors by name, before the spawn.", 'torch.multiprocessing.set_sharing_strategy("file_system")'
)
_AS_BYTES = Fix("Or pass `pickle.dumps(model)`, and call `pickle.loads` in the worker. Each worker then has a copy.")
_OPEN_THERE = Fix("Open files, locks and connections in the worker, or leave them out in `__getstate__`.")
# By words of the error.
_PICKLING_FIXES = {
    "non-leaf": Fix("Pass `tensor.detach()`."),
    "fork context": Fix('Make queues and locks with `torch.multiprocessing.get_context("spawn")`.'),
    "__getattr__ calls": Fix("In `__getattr__`, raise AttributeError for names that start with two underscores."),
    "Can't": Fix("Define functions and classes at the top of a module. For a lambda, use `functools.partial`."),
}


class _Problem(Struct):
    cause: str
    culprits: list[str]
    text: str
    fixes: list[Fix]
    status: Status = "fail"


class _Room(Struct):
    open_descriptors: int
    limit: int | None
    shm_free_bytes: int | None


def _room() -> _Room:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        held = len(os.listdir("/dev/fd")) - 1
    except OSError:  # not even one is left
        held = limit
    free = None
    with contextlib.suppress(OSError):
        space = os.statvfs("/dev/shm")
        free = space.f_bavail * space.f_frsize if space.f_blocks else None
    return _Room(held, None if limit == resource.RLIM_INFINITY else limit, free)


def _paths(handles: Iterable[Handle]) -> list[str]:
    return list(dict.fromkeys(path for handle in handles for path in handle.paths))


def _listed(paths: Sequence[str]) -> str:
    return listed((f"`{path}`" for path in paths), 3)


def _descriptor_problems(handles: Sequence[Handle]) -> Iterator[_Problem]:
    def problem(guilty: Sequence[Handle], text: str, status: Status = "fail") -> Iterator[_Problem]:
        if guilty:
            tensors = all(handle.storage for handle in guilty)
            fixes = (
                [_INSIDE, _BY_NAME, _AS_BYTES] if tensors else [Fix("Pass each connection once, and open."), _INSIDE]
            )
            yield _Problem("fd.duplicate", _paths(guilty), f"{_listed(_paths(guilty))}: {text}", fixes, status)

    temporaries = [handle for handle in handles if handle.temporary]
    # The first descriptor that is freed becomes the parent's end of a pipe, and the second the child's.
    error = _KEEP if len(temporaries) > 1 else f"`unable to resize file` in the child, or {_KEEP}"
    made = "pickling makes a temporary whose descriptor is closed before the child starts"
    yield from problem(temporaries, f"{made}. Expect {error}.")
    lingering = "pickling makes a temporary that the garbage collector may close before the child starts."
    yield from problem([handle for handle in handles if handle.collectable], lingering, "warn")
    yield from problem([h for h in handles if h.invalid and not h.storage], f"closed already. Expect {_KEEP}.")
    mapped = "a mapped file, for which torch keeps no descriptor. Expect `Bad file descriptor`."
    yield from problem([h for h in handles if h.invalid and h.storage], mapped)
    counts = Counter(handle.identity for handle in handles if not handle.invalid)
    repeated = [handle for handle in handles if counts[handle.identity] > 1]
    aliases = f"tensors that share a storage, which torch before 2.2 sends once for each. Expect {_KEEP}."
    yield from problem([handle for handle in repeated if handle.storage], aliases)
    yield from problem([h for h in repeated if not h.storage], f"one descriptor, sent twice. Expect {_KEEP}.")


def _heaviest(weights: Iterable[tuple[Handle, int]]) -> list[str]:
    """The arguments that hold a tenth or more of something, or else all of them together."""
    by_argument: Counter[str] = Counter()
    for handle, weight in weights:
        by_argument[re.match(r"args(\[[^]]*\]|\.\w+)?", handle.paths[0])[0]] += weight  # type: ignore[index]
    return [path for path, weight in by_argument.most_common() if 10 * weight >= by_argument.total()] or ["args"]


def _pages(handle: Handle) -> int:
    return -(-handle.new_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _capacity_problems(new: Sequence[Handle], descriptors: int, room: _Room) -> Iterator[_Problem]:
    if room.limit is not None and descriptors + _HEADROOM > room.limit and descriptors > room.open_descriptors + _PIPES:
        culprits, fails = _heaviest((handle, 1) for handle in new), descriptors > room.limit
        text = (
            f"{_listed(culprits)}: {len(new):,} storages take a descriptor each, so the spawn needs {descriptors:,} "
            f"and the limit is {room.limit:,}.{' Expect `Too many open files`.' * fails}"
        )
        more = Fix(
            "Raise the limit in the shell that starts the job.", f"ulimit -n {1 << (2 * descriptors).bit_length()}"
        )
        yield _Problem("fd.exhausted", culprits, text, [_INSIDE, more, _BY_NAME], "fail" if fails else "warn")
    needed = sum(map(_pages, new))
    if room.shm_free_bytes is not None and needed > 0.9 * room.shm_free_bytes:
        culprits, fails = _heaviest((handle, _pages(handle)) for handle in new), needed > room.shm_free_bytes
        text = (
            f"{_listed(culprits)}: the spawn moves {size_text(needed)} of tensors to /dev/shm, "
            f"which has {size_text(room.shm_free_bytes)} free.{' Expect `No space left on device` or SIGBUS.' * fails}"
        )
        more = Fix("Give the container more shared memory.", f"docker run --shm-size={(2 * needed >> 30) + 1}g ...")
        yield _Problem("shm.exhausted", culprits, text, [_INSIDE, more, _AS_BYTES], "fail" if fails else "warn")


def _hidden_from_child(names: Iterable[str]) -> set[str]:
    """Of these names in __main__, those that the child will not have once it has imported the script."""
    main = sys.modules["__main__"]
    module, file = getattr(main.__spec__, "name", ""), getattr(main, "__file__", None)
    if module.rpartition(".")[2] == "__main__" or not (module or (file and os.path.exists(file))):
        return set(names)  # a notebook, `python -c` or a package's __main__.py, none of which the child imports
    try:
        body = ast.parse(Path(file or "").read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return set()

    def defined(nodes: Iterable[ast.stmt]) -> set[str]:
        return {n.name for top in nodes for n in ast.walk(top) if isinstance(n, ast.ClassDef | ast.FunctionDef)}

    guards = [n for n in body if isinstance(n, ast.If) and ast.unparse(n.test) == "__name__ == '__main__'"]
    guarded = defined(node for guard in guards for node in guard.body)
    return set(names) & guarded - defined(node for node in body if node not in guards)


def _pickling_problems(rehearsal: Rehearsal) -> Iterator[_Problem]:
    by_error: dict[str, list[str]] = defaultdict(list)
    for refusal in rehearsal.refusals:
        error = re.sub(r" at 0x[0-9a-f]+", "", " ".join(refusal.error.split()))
        by_error[error[:200].replace("`", "'")] += refusal.paths
    for error, repeated in by_error.items():
        paths, closed = list(dict.fromkeys(repeated)), "is closed" in error
        first = next((fix for words, fix in _PICKLING_FIXES.items() if words in error), _OPEN_THERE)
        text = f"{_listed(paths)}: {'closed already' if closed else 'cannot be pickled'} ({error})."
        yield _Problem("spawn.unpicklable", paths, text, [first, _INSIDE])
    if hidden := sorted(_hidden_from_child(rehearsal.from_main) if rehearsal.from_main else ()):
        paths = [path for name in hidden for path in rehearsal.from_main[name]]
        text = f"{_listed(paths)}: the child cannot import {_listed(hidden)}. Expect `Can't get attribute`."
        fix = Fix("Move the definition out of the notebook or the `__main__` block, to the top of a module.")
        yield _Problem("spawn.main_guard", paths, text, [fix])


def check_spawn(args: object) -> Checks:
    """Predict whether `mp.spawn(fn, args=args)` fails, and name each guilty object by its path from `args`.

    Under Lightning's `ddp_spawn`, pass the trainer and all that `fit` is given: `(trainer, model, datamodule)`.
    Nothing is moved to shared memory and no process is started, but `__getstate__` and `__reduce__` do run.
    """
    room, rehearsal = _room(), rehearse(args)
    by_descriptor = [h for h in rehearsal.handles if not h.storage or rehearsal.strategy == "file_descriptor"]
    storages = {handle.identity: handle for handle in rehearsal.handles if handle.storage}
    new = [handle for handle in storages.values() if handle.new_bytes]
    descriptors = room.open_descriptors + _PIPES + (len(new) if rehearsal.strategy == "file_descriptor" else 0)
    problems = [
        *_pickling_problems(rehearsal),
        *_descriptor_problems(by_descriptor),
        *_capacity_problems(new, descriptors, room),
    ]
    problems.sort(key=lambda problem: problem.status != "fail")
    needed_bytes = sum(map(_pages, new))
    if problems:
        verdict = "The spawn will fail." if problems[0].status == "fail" else "The spawn may fail."
        more = [f"{len(problems) - 5} more problems are in `measured`."] if len(problems) > 5 else []
        summary = " ".join([verdict, *(problem.text for problem in problems[:5]), *more])
    else:
        summary = (
            f"Nothing in the arguments stops a spawn. They hold {counted(len(storages), 'storage')}, "
            f"and it will move {size_text(needed_bytes)} to shared memory."
        )
    check = Check(
        id="spawn.arguments",
        host=socket.gethostname(),
        status=problems[0].status if problems else "pass",
        summary=summary,
        measured={
            "culprits": list(dict.fromkeys(path for problem in problems for path in problem.culprits)),
            "problems": [{"cause": p.cause, "culprits": p.culprits, "summary": p.text} for p in problems],
            "storages": len(storages),
            "descriptors": descriptors,
            "limit": room.limit,
            "needed_bytes": needed_bytes,
            "free_bytes": room.shm_free_bytes,
            "sharing_strategy": rehearsal.strategy,
        },
        fixes=list({fix.text: fix for problem in problems for fix in problem.fixes}.values()),
    )
    result = Checks(checks=[check], probe="spawn")
    if torch := sys.modules.get("torch"):
        result.versions["torch"] = str(torch.__version__)
    return result
