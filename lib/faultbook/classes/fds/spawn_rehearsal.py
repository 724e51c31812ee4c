"""Pickle arguments as spawn would, but stop short of sharing anything, and note what would have been shared."""

import copyreg
import gc
import os
import pickle
import sys
import types
import warnings
from collections import OrderedDict
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

from msgspec import Struct

from faultbook.classes.fds.spawn_paths import Reduction, own_dict, paths_to

_NOTHING = (int, ())  # stands in for an object that is not looked into; the pickle is never loaded


class Handle(Struct, kw_only=True):
    """A storage, a socket or a connection: something that reaches the child as a descriptor."""

    identity: tuple[str, int]  # equal for two that would hand over the same descriptor
    paths: list[str] = []
    storage: bool = False
    new_bytes: int = 0  # that would move to shared memory
    invalid: bool = False
    temporary: bool = False  # freed when pickling ends, before the child starts
    collectable: bool = False  # a temporary that lasts until the garbage collector runs


class Refusal(Struct):
    paths: list[str]
    error: str


class Rehearsal(Struct):
    handles: list[Handle]
    refusals: list[Refusal]
    from_main: dict[str, list[str]]  # the paths to each class and function of __main__, by its name
    strategy: str


def _is_open(fd: int) -> bool:
    try:
        os.fstat(fd)
    except OSError:
        return False
    return True


def _shared_fd(storage: Any) -> int | None:
    """-1 for a mapped file, which torch takes for shared memory although it kept no descriptor."""
    try:
        return int(storage._get_shared_fd()) if storage.is_shared() else None
    except RuntimeError:  # shared by name
        return None


def _reduced_intact(obj: Any) -> Any:
    """A `__getstate__` that forgets to copy `__dict__` deletes from the object itself. That is put back."""
    attributes = own_dict(obj)
    before = attributes.copy()
    reduced = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if isinstance(reduced, tuple) and len(reduced) > 2 and reduced[2] is attributes and before.keys() - attributes:
        reduced = (*reduced[:2], attributes.copy(), *reduced[3:])
        attributes.update(before | attributes)
    return reduced


def _try_blank(kind: type) -> None:
    """The child asks an object for `__setstate__` before it has any attribute, which breaks many a `__getattr__`."""
    if hasattr(kind, "__getattr__") and not any(
        name in vars(base) for base in kind.__mro__[:-1] for name in ("__new__", "__setstate__", "__del__")
    ):
        try:
            hasattr(object.__new__(kind), "__setstate__")
        except RecursionError:
            raise RecursionError("its __getattr__ calls itself while the child unpickles it") from None


class _Pickler(pickle.Pickler):
    """Pickle's own traversal and memo decide what is visited, so the rule of each torch version follows by itself.

    Up to torch 2.1 every view of a storage brings a new Python object for it, which is pickled, and sent, again.
    It also stands in for the process being spawned, which queues and locks ask for when they are pickled.
    """

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len))
        self.torch: Any = sys.modules.get("torch")
        self.strategy = self.torch.multiprocessing.get_sharing_strategy() if self.torch else "file_descriptor"
        self.reducers = copyreg.dispatch_table | ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        self.reductions: dict[int, Reduction] = {}  # these four by the object's id
        self.errors: dict[int, str] = {}
        self.from_main: dict[int, str] = {}
        self.handles: list[tuple[int, Handle, Any]] = []  # with a weak reference, for a storage
        self.current = 0

    def duplicate_for_child(self, fd: int) -> int:
        self.handles.append((self.current, Handle(identity=("fd", fd), invalid=not _is_open(fd)), None))
        return fd

    DupFd = int

    def _note_storage(self, storage: Any) -> None:
        if storage.device.type != "cpu":
            raise RuntimeError(f"a {storage.device.type} storage cannot be shared")
        if size := storage.nbytes():
            fd = _shared_fd(storage)
            by_name = self.strategy == "file_system"
            shared = storage.is_shared() and by_name == (fd is None)
            handle = Handle(identity=("storage", storage._cdata), storage=True, new_bytes=0 if shared else size)
            handle.invalid = fd == -1 and not by_name
            self.handles.append((id(storage), handle, self.torch.multiprocessing.reductions.StorageWeakRef(storage)))

    def _reduce(self, obj: Any) -> Any:
        kind, torch, numpy = type(obj), self.torch, sys.modules.get("numpy")
        reducer = self.reducers.get(kind)
        if torch and reducer:
            if kind is torch.UntypedStorage:
                self._note_storage(obj)
                return _NOTHING
            # CUDA's handles need no descriptor, and making one would pin the memory. A non-leaf is refused before that.
            if kind is torch.cuda.Event or (issubclass(kind, torch.Tensor) and obj.is_cuda and obj.is_leaf):
                return _NOTHING
        if numpy and kind in (numpy.ndarray, numpy.memmap) and not obj.dtype.hasobject:
            return _NOTHING  # pickling it would copy it
        if reducer:
            return reducer(obj)
        by_name = kind is types.FunctionType or issubclass(kind, type)
        reduced = obj.__qualname__ if by_name else _reduced_intact(obj)
        if isinstance(reduced, str):
            pickle.dumps(obj)
            if getattr(obj, "__module__", None) == "__main__":
                self.from_main[id(obj)] = reduced.partition(".")[0]
            return NotImplemented
        return reduced

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is OrderedDict and not obj and not vars(obj):
            return _NOTHING  # every module has a dozen of these, for its hooks
        self.current = id(obj)
        self.reductions[id(obj)] = Reduction(obj)  # which also keeps its id from being used again
        try:
            reduced = self._reduce(obj)
            if not isinstance(reduced, tuple) or reduced is _NOTHING:
                return reduced
            make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
            items, pairs = list(items or ()), list(pairs or ())
            if state is not None and make is copyreg.__newobj__:  # type: ignore[attr-defined]
                _try_blank(type(obj))
        except Exception as error:
            self.errors[id(obj)] = f"{type(error).__name__}: {error}"
            return _NOTHING
        self.reductions[id(obj)] = Reduction(obj, (make, arguments), state, items, pairs)
        return make, arguments, state, iter(items), iter(pairs), setter


def _pickled(args: object) -> tuple[Rehearsal, list[Any]]:
    """All that pickling made is freed on return, as it is in a real spawn."""
    pickler, before = _Pickler(), context.get_spawning_popen()
    refusals = []
    context.set_spawning_popen(pickler)  # type: ignore[arg-type]
    try:
        pickler.dump(args)
    except Exception as error:
        refusals.append(Refusal(["args"], f"{type(error).__name__}: {error}"))
    finally:
        context.set_spawning_popen(before)
    wanted = {*pickler.errors, *pickler.from_main, *(key for key, _, _ in pickler.handles)}
    paths = paths_to(wanted, args, pickler.reductions)
    for key, handle, _ in pickler.handles:
        handle.paths = paths[key]
    refusals += [Refusal(paths[key], error) for key, error in pickler.errors.items()]
    from_main = {name: paths[key] for key, name in pickler.from_main.items()}
    rehearsal = Rehearsal([handle for _, handle, _ in pickler.handles], refusals, from_main, pickler.strategy)
    return rehearsal, [reference for _, _, reference in pickler.handles]


def rehearse(args: object) -> Rehearsal:
    def gone(handle: Handle, reference: Any) -> bool:
        return not handle.invalid and bool(reference.expired() if handle.storage else not _is_open(handle.identity[1]))

    collecting = gc.isenabled()
    gc.disable()  # so that all that is made here is in the youngest generation, which is cheap to collect
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rehearsal, references = _pickled(args)
        for handle, reference in zip(rehearsal.handles, references, strict=True):
            handle.temporary = gone(handle, reference)
        gc.collect(0)
        for handle, reference in zip(rehearsal.handles, references, strict=True):
            handle.collectable = gone(handle, reference) and not handle.temporary
    finally:
        if collecting:
            gc.enable()
    return rehearsal
