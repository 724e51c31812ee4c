"""Take secrets and names out of data, before anything is drawn from it.

What was recognised anywhere, in the data or in the logs behind it, is removed everywhere.
"""

import base64
import html
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from msgspec import Struct, structs

from faultbook import sensitive
from faultbook.cluster import hostlists
from faultbook.errors import FaultbookError
from faultbook.search import ID_BITS, ID_MASK, Search, literal, one_byte_each
from faultbook.units import natural
from faultbook.views.blocks import printable

Data = TypeVar("Data")

# Fields that hold our own vocabulary, which a host called `gpu` or `pass` must not change.
_OURS = {
    "action",
    "cause",
    "confidence",
    "fidelity",
    "id",
    "kind",
    "notebook",
    "outcome",
    "probe",
    "role",
    "signature",
    "status",
}
_GONE = "[REDACTED]"
_HOST_KEYS = {
    *("host", "hosts", "hostname", "master", "first_node"),
    *("HOSTNAME", "MASTER_ADDR", "SLURMD_NODENAME", "SLURM_JOB_NODELIST"),
}
_USER_KEYS = {"USER", "LOGNAME", "USERNAME", "SLURM_JOB_USER", "HOME"}
_ALIAS = re.compile(r"host-\d+|address-\d+|localhost(?:\.localdomain)?|None")
_SHORTEST_ECHO = 6  # a shorter secret is removed where it is named, but not hunted through the rest of the text
_PIECE = 8  # so many characters from either end of a secret tell that an excerpt cut it
_SHORT_FLAGS = {"login": ("-p",), "sshpass": ("-p",), "curl": ("-u", "--user")}  # those that take a password
_OVERLAP = 16_384  # of a log's chunk is searched again with the next, since a secret may lie across both
_MOST_LEARNT = 20_000  # values of one kind

# Names that are words of a training log too. They go only where a user's name is expected, so `--max-steps` stays.
_ALSO_WORDS = re.compile(
    "adam|agent|all|amp|art|bart|bert|can|chip|cpu|eval|fan|gemma|grad|lamb|lion|llama|long|loss|mark|max|may|mean|min"
    "|net|nan|new|non|num|page|pip|rank|red|rich|sam|set|step|sum|sun|sys|tan|the|time|van|vit|will|win"
)
_WORD_START = re.compile(sensitive.WORD_START)
_BEFORE_USER = re.compile(r"(?i)(?:[/\\~]|(?:home|of|inductor)[_-]|(?:user|name|entity|owner|account|as)\W{1,4})\Z")
_DOMAIN = re.compile(r"(?:(?:\.[a-z][\w-]*){1,6}\.(?:com|org|net|edu|gov|io|ai|cloud|(?!gz|xz|py|pt|sh)[a-z]{2})\b)?")


class Learnt(Struct):
    """The sensitive values that some text holds."""

    secrets: dict[str, str] = {}  # value: kind. Only those that are hunted wherever they stand
    users: dict[str, bool] = {}  # name: whether it surely is one
    hosts: set[str] = set()
    addresses: set[str] = set()
    host_lists: set[str] = set()
    world_infos: set[str] = set()

    def add(self, other: "Learnt") -> None:
        self.secrets |= other.secrets
        self._add_users(other.users.items())
        for name in ("hosts", "addresses", "host_lists", "world_infos"):
            getattr(self, name).update(getattr(other, name))

    def _add_users(self, users: Iterable[tuple[str, bool]]) -> None:
        for name, sure in users:
            if len(self.users) < _MOST_LEARNT:
                self.users[name] = sure or self.users.get(name, False)

    def read(self, text: str, key: str = "", *, hosts: bool) -> list[sensitive.Secret]:
        """Learn from a text that stands under the name `key`. Returns the secrets in it."""
        found = list(sensitive.secrets(text))
        if sensitive.is_secret(key, text):
            found.append(sensitive.Secret("named secret", 0, len(text), sensitive.is_surely_secret(key)))
        for secret in found:
            if (
                _is_hunted(value := text[secret.start : secret.end], secret.certain)
                and len(self.secrets) < _MOST_LEARNT
            ):
                self.secrets.setdefault(value, secret.kind)
        self._add_users(sensitive.users(f"{key}={text}" if key in _USER_KEYS else text))
        if hosts:
            sets = {"host": self.hosts, "address": self.addresses, "host list": self.host_lists}
            for kind, value in sensitive.places(text):
                sets.get(kind, self.world_infos).add(value)
            if key in _HOST_KEYS:
                self.hosts.add(text.rsplit(":", 1)[0])
        return found

    def listener(self, *, hosts: bool) -> Callable[[bytes], None]:
        """A function that learns from logs, as they are read chunk by chunk."""
        held = b""

        def listen(chunk: bytes) -> None:
            nonlocal held
            held += chunk
            if end := held.rfind(b"\n") + 1 or held.rfind(b"\r") + 1 or held.rfind(b" ") + 1:
                self.read(held[:end].decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n"), hosts=hosts)
            held = held[held.find(b"\n", max(0, end - _OVERLAP), end) + 1 or end :][-4 * _OVERLAP :]

        return listen


def _is_hunted(value: str, certain: bool) -> bool:
    """A plain word after "password:" is as likely prose, and removing it everywhere would shred the text."""
    return len(value) >= _SHORTEST_ECHO and (certain or not re.fullmatch(r"[A-Za-z][a-z]{0,11}(?: [a-z]+)*", value))


def _names(items: Sequence[Any], key: str) -> list[str]:
    """In a command, the name of a value is the flag before it. In a pair, it is the first item."""
    if len(items) == 2 and isinstance(items[0], str) and items[0].isupper() and not str(items[1]).isupper():
        return [key, key if key in _HOST_KEYS else items[0]]
    short = [flag for program, flags in _SHORT_FLAGS.items() if program in items for flag in flags]
    return [
        "password" if b in short else b[2:] if isinstance(b, str) and re.fullmatch(r"--[\w.-]+", b) else key
        for b in [None, *items]
    ]


def _walk(value: Any, change: Callable[[str, str], str], key: str = "", hosts: Set[str] = frozenset()) -> Any:
    """Rebuild records, lists and dictionaries with `change(text, the name it stands under)` on each string."""
    if isinstance(value, str):
        return change(value, key)
    if isinstance(value, Struct):
        names = [name for name in value.__struct_fields__ if name not in _OURS]
        return structs.replace(value, **{name: _walk(getattr(value, name), change, name, hosts) for name in names})
    if isinstance(value, dict):
        # A plain word as a key is ours, unlike a path or `node7`, unless every key is a host.
        by_host = value.keys() <= hosts
        keys = [k if not by_host and re.fullmatch(r"[a-z_]+", str(k)) else _walk(k, change) for k in value]
        names = [str(value.get("name", k) if k == "value" else k) for k in value]  # as Kubernetes lists variables
        return {k: _walk(item, change, name, hosts) for k, name, item in zip(keys, names, value.values(), strict=True)}
    if isinstance(value, list | tuple):
        return type(value)(_walk(v, change, name, hosts) for v, name in zip(value, _names(value, key), strict=False))
    return value


class _Mention(NamedTuple):
    """Where a sensitive value stands in a text."""

    start: int
    end: int
    kind: str  # a secret's kind, or one of `_NAME_KINDS`
    value: str
    counts: bool = True


_NAME_KINDS = ("user name", "host", "address", "host list", "world info")


def _members(host_list: str) -> list[str]:
    try:
        return hostlists.expand(host_list.lower())
    except FaultbookError:
        return []


def _hosts(learnt: Learnt) -> set[str]:
    """In lower case. A list such as `node[1-4]` names hosts if one of them is known as a host."""
    named = {name for host in learnt.hosts for name in (_members(host) if "[" in host else [host.lower()])}
    short = {host.split(".")[0] for host in named}
    named.update(name for names in map(_members, learnt.host_lists) if not short.isdisjoint(names) for name in names)
    named = {host for host in named if re.fullmatch(r"(?![\d.]+$)[a-z0-9][\w.-]*", host) and host != "none"}
    return {name for host in named if not _ALIAS.fullmatch(host) for name in (host, host.split(".")[0])}


def _is_user(text: str, start: int, end: int, name: str, sure: bool) -> bool:
    after = text[end : end + 2]
    if sure and len(name) > 2 and not _ALSO_WORDS.fullmatch(name.lower()):
        # Anywhere but inside another word: `sft_ada`, `ada2` and `runAda` go, and `adapter` stays.
        begins = _WORD_START.match(text, start) or text[start - 1].isdigit()
        begins = begins or (text[start].isupper() and text[start - 1].islower())
        ends = not after[:1].isalpha() or (after[0].isupper() and text[end - 1].islower())
        in_hex = re.fullmatch(r"[\da-f]+", text[max(0, start - 1) : end + 1]) and len(name) < 6
        return len(name) >= 8 or bool(begins and ends and not in_hex)
    if text[start:end] != name or re.match(r"[^\W_]|\.\w", after):
        return False
    return bool(
        _BEFORE_USER.search(text[max(0, start - 16) : start]) or (after[:1] == "@" and _WORD_START.match(text, start))
    )


def _is_host(text: str, start: int, end: int, name: str) -> bool:
    """`gpu` as a host must leave `gpu.hardware` and `GPU` alone, but `node7` must go from `err-node7_0.log`."""
    if not name.isalpha():
        return bool(_WORD_START.match(text, start)) and not re.match(r"[A-Za-z0-9]", text[end : end + 1])
    before, after = "" if text.endswith("slurmstepd-", 0, start) else text[start - 1 : start], text[end : end + 5]
    return text[start:end] == name and not re.match(r"[\w.-]", before) and not re.match(r"[\w-]|\.[a-z]{4}", after)


class _Hunt:
    """Finds every learnt value in one pass over a text."""

    def __init__(self, learnt: Learnt) -> None:
        self._users, self.hosts = learnt.users, _hosts(learnt)
        lists = (name for name in learnt.host_lists if (members := _members(name)) and self.hosts.issuperset(members))
        sought = [
            *(("user name", name, name) for name in learnt.users),
            *(("host", name, name) for name in self.hosts),
            *(("address", name.lower(), name) for name in learnt.addresses),
            *(("host list", name, name) for name in lists),
            *(("world info", encoded, encoded) for encoded in learnt.world_infos),
        ]
        for value, kind in learnt.secrets.items():
            spellings = {value, html.escape(value), quote(value, safe="", errors="replace"), json.dumps(value)[1:-1]}
            sought += [(kind, value, spelling) for spelling in spellings]
            if len(value) > _PIECE and sensitive.looks_random(value):
                sought.append((kind, value, value[-_PIECE:]))
        self._by_start = defaultdict[str, list[tuple[str, str, str]]](list)
        for kind, value, spelling in sought:
            self._by_start[
                one_byte_each(spelling[: _PIECE if kind not in _NAME_KINDS else 64]).decode().lower()
            ].append((kind, value, spelling))
        self._starts = list(self._by_start)
        self._search = Search([literal(start) for start in self._starts])

    def mentions(self, text: str) -> Iterator[_Mention]:
        for hit in self._search.hits(one_byte_each(text)):
            first = self._starts[hit & ID_MASK]
            start = (hit >> ID_BITS) - len(first)
            for kind, value, spelling in self._by_start[first]:
                if span := self._span(text, start, kind, value, spelling):
                    yield _Mention(*span, kind, value)

    def _span(self, text: str, start: int, kind: str, value: str, spelling: str) -> tuple[int, int] | None:
        end = start + len(spelling)
        if kind not in _NAME_KINDS:
            return _secret_span(text, start, value, spelling)
        if text[start:end].lower() != spelling.lower():
            return None
        if kind == "user name":
            return (start, end) if _is_user(text, start, end, value, self._users[value]) else None
        if kind == "host":
            return (start, _DOMAIN.match(text, end).end()) if _is_host(text, start, end, value) else None  # type: ignore[union-attr]
        return (start, end) if _is_host(text, start, end, value) else None


def _secret_span(text: str, start: int, value: str, spelling: str) -> tuple[int, int] | None:
    """The whole secret; or its start where that ends a word, or its end where that starts the text."""
    end = start + len(spelling)
    if not text.startswith(spelling, start):
        end = next(start + at for at, character in enumerate(spelling) if not text.startswith(character, start + at))
    if spelling == value[-_PIECE:] != value:
        return (0, end) if end == start + _PIECE and end <= len(value) and value.endswith(text[:end]) else None
    if end == start + len(spelling):
        inside_a_word = value.isalpha() and len(value) < 12 and (text[start - 1 : start] + text[end : end + 1]).strip()
        return None if inside_a_word and re.search("[A-Za-z]", inside_a_word) else (start, end)
    is_cut = end - start >= _PIECE and (end == len(text) or text[end].isspace() or text.startswith(("…", "..."), end))
    return (start, end) if is_cut and sensitive.looks_random(value) else None


def _apart(mentions: Iterable[_Mention]) -> list[_Mention]:
    """In order. Of two that overlap, a secret swallows the other, and otherwise the first and longest wins."""
    kept: list[_Mention] = []
    for mention in sorted(mentions, key=lambda m: (m.start, m.kind in _NAME_KINDS, -m.end, m.counts)):
        if not kept or mention.start >= kept[-1].end:
            kept.append(mention)
        elif kept[-1].kind not in _NAME_KINDS:
            kept[-1] = kept[-1]._replace(end=max(kept[-1].end, mention.end))
        elif mention.kind not in _NAME_KINDS:
            kept[-1] = mention._replace(start=kept[-1].start, end=max(kept[-1].end, mention.end))
    return kept


def _aliases(mentions: Iterable[_Mention], taken: Set[str]) -> dict[str, str]:
    """Numbered in the order of the names, and one for both `node7` and `node7.example.org`."""
    names = defaultdict[str, set[str]](set)
    for mention in mentions:
        if mention.kind == "host list":
            names["host"].update(_members(mention.value))
        elif mention.kind == "world info":
            for host in map(str.lower, _world(mention.value) or ()):
                if sensitive.is_address(host) or not re.fullmatch(rf"[\d.]+|{_ALIAS.pattern}", host):
                    names["address" if sensitive.is_address(host) else "host"].add(host)
        else:
            names[mention.kind].add(mention.value)

    def numbered(kind: str, values: set[str]) -> dict[str, str]:
        free = (alias for number in count(1) if (alias := f"{kind}-{number}") not in taken)
        return dict(zip(sorted(values, key=natural), free, strict=False))

    short = numbered("host", {host.split(".")[0] for host in names["host"]})
    return {host: short[host.split(".")[0]] for host in names["host"]} | numbered("address", names["address"])


def _world(encoded: str) -> dict[str, object] | None:
    """The GPUs of each host. None if the line was cut."""
    try:
        world = json.loads(sensitive.world_info(encoded))
    except (ValueError, RecursionError):
        return None
    return world if isinstance(world, dict) else None


def _replacement(mention: _Mention, aliases: dict[str, str]) -> str:
    if mention.kind in ("host", "address"):
        return aliases[mention.value]
    if mention.kind == "host list":
        return hostlists.compress(aliases[name] for name in _members(mention.value))
    if mention.kind == "world info" and (world := _world(mention.value)):
        aliased = {aliases.get(host.lower(), host): gpus for host, gpus in world.items()}
        return base64.urlsafe_b64encode(json.dumps(aliased).encode()).decode()
    return "USER" if mention.kind == "user name" else _GONE


def _own_environment() -> Learnt:
    """Whoever shares an account is likely to be the one whose job it was."""
    learnt = Learnt()
    learnt.secrets = {
        v: "named secret" for k, v in os.environ.items() if sensitive.is_secret(k, v) and _is_hunted(v, False)
    }
    learnt.users = {name: True for key in ("USER", "LOGNAME") if sensitive.is_person(name := os.environ.get(key, ""))}
    return learnt


def redacted(
    data: Data, *, alias_hosts: bool = False, known: Learnt | None = None, tick: Callable[[int], None] | None = None
) -> tuple[Data, dict[str, int]]:
    """A copy without secrets and user names, and how many distinct values of each kind were removed.

    `known` is what the logs behind the data hold. `tick` is told of each text that was searched, by its length.
    """
    learnt = _own_environment()
    if known:
        learnt.add(known if alias_hosts else Learnt(known.secrets, known.users))
    found: dict[tuple[str, str], list[_Mention]] = {}

    @cache
    def learn(text: str, key: str) -> str:
        text = printable(text)  # colour codes can sit between a name and its value
        secrets = learnt.read(text, key, hosts=alias_hosts)
        found[text, key] = [_Mention(s.start, s.end, s.kind, text[s.start : s.end], not s.continued) for s in secrets]
        if tick:
            tick(len(text))
        return text

    cleaned = _walk(data, learn)
    hunt = _Hunt(learnt)

    @cache
    def mentions(text: str, key: str) -> list[_Mention]:
        return _apart([*found.get((text, key), ()), *hunt.mentions(text)])

    every: list[_Mention] = []

    def note(text: str, key: str) -> str:
        every.extend(mentions(text, key))
        return text

    _walk(cleaned, cache(note), hosts=learnt.hosts)
    taken = {alias for text, _ in found for alias in _ALIAS.findall(text)} if alias_hosts else set()
    aliases = _aliases(every, taken)  # an earlier account's aliases go to no other host

    def remove(text: str, key: str) -> str:
        parts, done = [], 0
        for mention in mentions(text, key):
            parts += [text[done : mention.start], _replacement(mention, aliases)]
            done = mention.end
        return "".join([*parts, text[done:]])

    later_lines = {mention.value for mention in every if not mention.counts}
    counted = {m.value: m.kind for m in every if m.kind not in _NAME_KINDS[1:] and m.value not in later_lines}
    counts = Counter(counted.values()) + Counter(alias.split("-")[0] for alias in set(aliases.values()))
    return _walk(cleaned, remove, hosts=learnt.hosts), dict(sorted(counts.items()))
