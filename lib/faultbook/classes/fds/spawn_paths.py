"""Name the objects that pickling met, by the attributes and keys that lead to them."""

import contextlib
import functools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_ATOMS = {str, bytes, bytearray, int, float, bool, type(None)}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_LONGEST_PATH = 300

# The step to a child, such as `.rng` or `[0]`. None where no expression leads there: its owner's path stands for it.
Edge = tuple[str | None, Any]


class Reduction(NamedTuple):
    """An object, and the parts that its `__reduce__` gave."""

    owner: Any
    call: Any = None
    state: Any = None
    items: Sequence[Any] = ()
    pairs: Sequence[tuple[Any, Any]] = ()


def _attribute(name: str) -> str:
    return f".{name}" if name.isidentifier() else f"[{name}]" if name.isdigit() else f"[{name!r}]"


def _is_empty(value: Any) -> bool:
    return type(value) in (dict, list, set, OrderedDict) and not value and not getattr(value, "__dict__", None)


def _entries(items: Sequence[Any], pairs: Collection[tuple[Any, Any]]) -> Iterator[Edge]:
    yield from ((f"[{at}]", item) for at, item in enumerate(items) if type(item) not in _ATOMS)
    for key, value in pairs:
        if type(key) not in _ATOMS:
            yield None, key
        if type(value) not in _ATOMS:
            yield f"[{key!r}]" if type(key) in _ATOMS else "[...]", value


def _attributes(owner: Any, state: dict[Any, Any]) -> Iterator[Edge]:
    torch = sys.modules.get("torch")
    is_module = torch and issubclass(type(owner), torch.nn.Module)
    for name, value in state.items():
        if is_module and name in _MODULE_TABLES and isinstance(value, dict):
            yield from ((_attribute(key), child) for key, child in value.items())
        elif type(value) not in _ATOMS and not _is_empty(value):
            yield _attribute(name) if isinstance(name, str) else None, value


def own_dict(obj: Any) -> dict[str, Any]:
    """Its attributes, read without running a `__getattr__`."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _by_position(owner: Any, values: Sequence[Any]) -> Iterator[Edge]:
    """The attributes among values that were handed over without names, as a dataclass with slots does."""
    if not (handed := {id(value) for value in values if type(value) not in _ATOMS}):
        return
    attributes = dict(own_dict(owner))
    for base in type(owner).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError, TypeError):
                    attributes[name] = slot.__get__(owner)
    yield from _attributes(owner, {name: value for name, value in attributes.items() if id(value) in handed})


def _parts(reduction: Reduction) -> Iterator[Edge]:
    owner, state, kind = reduction.owner, reduction.state, type(reduction.owner)
    yield from _entries(reduction.items, reduction.pairs)
    if kind is functools.partial:
        yield from ((f".{name}", getattr(owner, name)) for name in ("func", "args", "keywords"))
        return
    if kind is types.MethodType:
        yield ".__self__", owner.__self__
        return
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from zip(map(_attribute, kind._fields), owner, strict=False)
        yield None, kind
        return
    arguments = reduction.call[1] if reduction.call and type(reduction.call[1]) is tuple else ()
    unnamed = state if type(state) in (list, tuple) else [] if type(state) is dict else [state]
    yield from _by_position(owner, [value for value in (*arguments, *unnamed) if value is not kind])
    yield None, reduction.call
    for part in state if type(state) is tuple else [state]:  # with __slots__ it is a pair of dictionaries
        yield from _attributes(owner, part) if type(part) is dict else [(None, part)]


def _children(obj: Any, reductions: Mapping[int, Reduction]) -> Iterator[Edge]:
    if type(obj) in (list, tuple):
        return _entries(obj, ())
    if type(obj) is dict:
        return _entries((), obj.items())
    if type(obj) in (set, frozenset):
        return ((None, item) for item in obj)
    return _parts(reductions[id(obj)]) if id(obj) in reductions else iter(())


def paths_to(wanted: Collection[int], args: object, reductions: Mapping[int, Reduction]) -> dict[int, list[str]]:
    """For each wanted id, a path through every object that holds it, shortest first."""
    found: dict[int, dict[str, None]] = {key: {} for key in wanted}
    named, unnamed = deque([("args", args)] if wanted else []), deque[tuple[str, Any]]()
    seen = set()
    while named or unnamed:
        exact = bool(named)
        path, obj = (named or unnamed).popleft()
        if id(obj) in found and (exact or not found[id(obj)] or issubclass(type(obj), type)):
            found[id(obj)][path] = None
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        for step, child in _children(obj, reductions):
            if type(child) in _ATOMS or (id(child) in seen and id(child) not in found):
                continue
            if exact and step and len(path) < _LONGEST_PATH:
                named.append((path + step, child))
            else:
                unnamed.append((path, child))
    return {key: list(paths) or ["args"] for key, paths in found.items()}
