"""The folder that the notebooks share. It is their only state: a page draws what is here, and writes here.

The open incident's files lie at the top, and each other incident's in `earlier/ID/`. A writer names its incident by
id, under a lock, so what it saves reaches that incident even if another has been opened meanwhile.
"""

import contextlib
import fcntl
import hashlib
import io
import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct, field, structs

from faultbook.errors import FaultbookError
from faultbook.files import PathLike, write_atomically
from faultbook.records.account import Notes
from faultbook.records.base import Result
from faultbook.records.checks import Checks
from faultbook.records.diagnosis import Diagnosis
from faultbook.records.stored import load

_MARKER, _EARLIER, _BASELINES = ".faultbook-case", "earlier", "baselines"
_CARD, _DIAGNOSIS, _NOTES = "incident.json", "diagnosis.json", "notes.json"
_RESULTS, _PASTED, _REPLACED = "results", "pasted", "replaced"
_CONTENTS = (_RESULTS, _PASTED, _REPLACED, _NOTES, _DIAGNOSIS)
_HASHED_BYTES = 1 << 16  # at each end of a log

Choices = dict[str, str | int | float | bool | None]
Stored = TypeVar("Stored", bound=Struct)


class Logs(Struct, frozen=True):
    """What triage was given."""

    paths: Sequence[str] = ()
    text: Mapping[str, bytes] = {}  # pasted or uploaded, by name
    hung: bool = False


class Fingerprint(Struct):
    """Recognises a log when it is given again, even after it has grown."""

    name: str
    size: int
    digest: str
    quoted: bool = True  # the verdict rests on it


class IncidentCard(Struct, kw_only=True):
    """`incident.json`. Cases of the first release have none."""

    id: str
    name: str = ""  # the user's
    paths: list[str] = []
    pasted: dict[str, str] = {}  # a log's name, and its file in `pasted/`
    fingerprints: list[Fingerprint] = []
    choices: dict[str, Choices] = {}  # for each probe, the options that were set with its controls


class Contents(Struct, kw_only=True):
    """An incident as it was at one moment."""

    card: IncidentCard
    is_open: bool = True
    diagnosis: Diagnosis | None = None
    results: dict[str, Result] = {}  # by file name, oldest first
    notes: Notes = field(default_factory=Notes)
    damaged: list[str] = []  # a sentence for each file that could not be read


def _stamp() -> str:
    """Sorts by time, and differs between two calls."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{nanoseconds // 1000:06}"


def _write_json(path: Path, value: Struct) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)))


def _read_json(path: Path, kind: type[Stored]) -> Stored:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise FaultbookError(f"cannot read {path}: {error}") from error


def _move(source: Path, target: Path) -> None:
    """Folders are merged, so that a move which was cut short can be finished."""
    if source.is_dir() and target.is_dir():
        for entry in source.iterdir():
            entry.rename(target / entry.name)
        source.rmdir()
    elif source.exists():
        source.rename(target)


def _digest(file: BinaryIO, size: int) -> str:
    """Of the first `size` bytes, by their two ends."""
    head = file.read(min(size, _HASHED_BYTES))
    file.seek(max(0, size - _HASHED_BYTES))
    return hashlib.sha256(head + file.read(min(size, _HASHED_BYTES))).hexdigest()


def _of_content(name: str, logs: Logs, size: int | None = None) -> Fingerprint | None:
    """None for a log that is neither text nor a file here, such as a member of an archive."""
    if name in logs.text:
        size = len(logs.text[name]) if size is None else size
        return Fingerprint(name, size, _digest(io.BytesIO(logs.text[name]), size))
    if os.path.isfile(name):
        with contextlib.suppress(OSError), open(name, "rb") as file:
            size = os.path.getsize(name) if size is None else size
            return Fingerprint(os.path.realpath(name), size, _digest(file, size))
    return None


def _of_data(name: str, *data: object) -> Fingerprint:
    return Fingerprint(name, 0, hashlib.sha256(repr(data).encode()).hexdigest())


def _fingerprints(diagnosis: Diagnosis | None, logs: Logs) -> list[Fingerprint]:
    if diagnosis is None:  # saved results alone
        return [_of_content(path, logs) or _of_data(path, path) for path in logs.paths]
    if run := diagnosis.watched:  # two runs are two jobs, even if they print the same
        return [_of_data("a watched run", run.host, run.pid, run.command, run.samples[:1])]
    quoted = {line.source for finding in diagnosis.findings[:1] for line in finding.evidence[:1]}
    quoted &= {source.name for source in diagnosis.sources}
    errors: dict[str, list[tuple[int | None, str]]] = {}
    for event in diagnosis.events:
        errors.setdefault(event.source, []).append((event.line, event.text))
    return [
        structs.replace(
            _of_content(source.name, logs) or _of_data(source.name, source, errors.get(source.name, [])[:1]),
            quoted=source.name in quoted or not quoted,
        )
        for source in diagnosis.sources
    ]


def _same_job(before: Sequence[Fingerprint], now: Sequence[Fingerprint], logs: Logs) -> bool:
    """Whether the logs that one verdict rests on were read for the other too. An error line alone proves nothing."""
    by_name, by_digest = {new.name: new for new in now}, {new.digest: new for new in now}

    def again(old: Fingerprint) -> Fingerprint | None:
        if (new := by_name.get(old.name)) and new.size >= old.size:
            beginning = new if new.size == old.size else _of_content(new.name, logs, old.size)
            if beginning and beginning.digest == old.digest:
                return new
        new = by_digest.get(old.digest)
        two_files = new and all(os.path.isabs(name) and os.path.isfile(name) for name in (old.name, new.name))
        return None if two_files else new  # two jobs can leave the same bytes, but a log can also be moved or pasted

    found = [(old, again(old)) for old in before]
    names = {new.name for _, new in found if new}
    old_are_there = all(new for old, new in found if old.quoted)
    return bool(names) and (old_are_there or all(new.name in names for new in now if new.quoted))


class Case:
    def __init__(self, folder: PathLike | None = None) -> None:
        self.name = os.path.expanduser(folder or os.environ.get("FAULTBOOK_CASE") or "case")
        self.folder = Path(self.name).absolute()  # a cell may change the working folder

    def exists(self) -> bool:
        return os.path.exists(self.folder / _MARKER)

    @contextlib.contextmanager
    def _locked(self, writing: bool = False) -> Iterator[None]:
        """Against other kernels and threads. Where the file system has no locks, each file is still written whole."""
        try:
            if writing and not os.path.exists(self.folder):  # a case quotes logs unredacted, so keep it out of git
                write_atomically(self.folder / ".gitignore", "*\n")
            with contextlib.ExitStack() as stack:
                if writing or self.exists():
                    marker = stack.enter_context(open(self.folder / _MARKER, "a" if writing else "r"))
                    with contextlib.suppress(OSError):
                        fcntl.flock(marker, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
                        stack.callback(fcntl.flock, marker, fcntl.LOCK_UN)  # a forked child may share the descriptor
                yield
        except OSError as error:
            raise FaultbookError(f"cannot {'write' if writing else 'read'} {self.name}: {error.strerror}") from error

    def _open_id(self) -> str:
        with contextlib.suppress(FaultbookError):
            if re.fullmatch(r"[\w-]+", stored := _read_json(self.folder / _CARD, IncidentCard).id):
                return stored
        unused = (f"0-{number}" for number in itertools.count(1))
        return next(name for name in unused if not os.path.exists(self.folder / _EARLIER / name))

    def _ids(self) -> list[str]:
        """The open incident's, then the others', newest first."""
        earlier = sorted((path.name for path in (self.folder / _EARLIER).glob("*") if path.is_dir()), reverse=True)
        return list(dict.fromkeys([self._open_id(), *earlier]))

    def _home(self, incident: str) -> Path:
        return self.folder if incident == self._open_id() else self.folder / _EARLIER / incident

    def _prepared_home(self, incident: str) -> Path:
        home = self._home(incident)
        home.mkdir(parents=True, exist_ok=True)
        (home / _MARKER).touch()  # an earlier incident is a case of its own, for `faultbook postmortem`
        return home

    def _card(self, incident: str) -> IncidentCard:
        try:
            return structs.replace(_read_json(self._home(incident) / _CARD, IncidentCard), id=incident)
        except FaultbookError:
            return IncidentCard(id=incident)

    def _read(self, incident: str) -> Contents:
        home = self._home(incident)
        held = Contents(card=self._card(incident), is_open=home == self.folder)
        for path in (home / _DIAGNOSIS, home / _NOTES, *sorted((home / _RESULTS).glob("*.json"))):
            try:
                if not os.path.exists(path):
                    continue
                if path.parent != home:
                    held.results[path.name] = load(path)
                elif path.name == _NOTES:
                    held.notes = _read_json(path, Notes)
                elif isinstance(diagnosis := load(path), Diagnosis):
                    held.diagnosis = diagnosis
                else:
                    held.damaged.append(f"{path} holds a result of another kind than a diagnosis")
            except FaultbookError as error:
                held.damaged.append(str(error))
        held.damaged = [sentence.replace(f"{self.folder}{os.sep}", "") for sentence in held.damaged]
        return held

    def read(self, incident: str | None = None) -> Contents:
        """One incident, by default the open one. A damaged file is named and left out."""
        with self._locked():
            return self._read(incident or self._open_id())

    def incidents(self) -> list[Contents]:
        """All that hold anything: the open one, then the others, newest first."""
        with self._locked():
            every = map(self._read, self._ids())
            return [held for held in every if held.diagnosis or held.results or held.damaged or held.notes != Notes()]

    def notes(self, incident: str) -> Notes | None:
        """None if it has none that can be read."""
        with contextlib.suppress(FaultbookError), self._locked():
            return _read_json(self._home(incident) / _NOTES, Notes)
        return None

    def revision(self, incident: str | None = None) -> object:
        """Differs after any change to this incident, to which one is open, or to the baselines."""
        home = self._home(incident) if incident else self.folder
        files = [self.folder / _CARD, self.folder / _EARLIER, *(home / name for name in (_CARD, _DIAGNOSIS, _NOTES))]
        found = []
        for path in (*files, *(home / _RESULTS).glob("*.json"), *(self.folder / _BASELINES).glob("*.json")):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
        return sorted(found)

    def _find(self, diagnosis: Diagnosis | None, prints: list[Fingerprint], logs: Logs) -> str | None:
        cards = [self._card(incident) for incident in self._ids()]
        for card in sorted(cards, key=lambda card: card.fingerprints != prints):  # the very same logs come first
            incident = card.id
            if known := card.fingerprints:
                if _same_job(known, prints, logs):
                    return incident
            elif diagnosis and (held := self._read(incident).diagnosis):  # stored by the first release
                verdicts = [[finding.identity for finding in each.findings[:1]] for each in (held, diagnosis)]
                if verdicts[0] == verdicts[1] and all(source in diagnosis.sources for source in held.sources):
                    return incident
        return None

    def find(self, diagnosis: Diagnosis | None, logs: Logs) -> str | None:
        """The incident of the job that wrote these logs."""
        with self._locked():
            return self._find(diagnosis, _fingerprints(diagnosis, logs), logs)

    def file(self, diagnosis: Diagnosis | None, logs: Logs, *, into: str | None = None, opening: bool = True) -> str:
        """Save a diagnosis under its job's incident, or else a new one, and open that. Returns the incident's id."""
        prints = _fingerprints(diagnosis, logs)
        with self._locked(writing=True):
            incident = into or self._find(diagnosis, prints, logs) or _stamp()
            home, before = self._prepared_home(incident), self._read(incident)
            pasted = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in logs.text.items()}
            for name, file in pasted.items():
                write_atomically(home / _PASTED / file, logs.text[name])
            if diagnosis:
                is_repeat = before.diagnosis and before.diagnosis.sources == diagnosis.sources
                if (home / _DIAGNOSIS).exists() and not is_repeat:
                    write_atomically(home / _REPLACED / f"{_stamp()}-{_DIAGNOSIS}", (home / _DIAGNOSIS).read_bytes())
                write_atomically(home / _DIAGNOSIS, diagnosis.to_json())
            paths = [os.path.abspath(path) for path in logs.paths]
            _write_json(home / _CARD, structs.replace(before.card, paths=paths, pasted=pasted, fingerprints=prints))
            if opening:
                self._open(incident)
        return incident

    def _open(self, incident: str) -> None:
        """The card at the top says whose files are there, so it is replaced between the two moves."""
        if incident == (closing := self._open_id()):
            return
        card, source = self._card(incident), self._home(incident)
        if any((self.folder / name).exists() for name in _CONTENTS):
            aside = self.folder / _EARLIER / closing
            _write_json(aside / _CARD, self._card(closing))
            (aside / _MARKER).touch()
            for name in _CONTENTS:
                _move(self.folder / name, aside / name)
        _write_json(self.folder / _CARD, card)
        for name in _CONTENTS:
            _move(source / name, self.folder / name)
        if {entry.name for entry in source.iterdir()} <= {_CARD, _MARKER, ".gitignore"}:  # nothing of the user's
            for entry in source.iterdir():
                entry.unlink()
            source.rmdir()

    def reopen(self, wanted: str) -> str:
        """Open an incident by its id or its name, with all that it holds."""
        with self._locked(writing=True):
            cards = [self._card(incident) for incident in self._ids()]
            found = next((card.id for card in cards if wanted and wanted in (card.id, card.name)), None)
            if found is None:
                known = ", ".join(card.name or card.id for card in cards[:10])
                raise FaultbookError(f"the case has no incident {wanted!r}: choose from {known}")
            self._open(found)
        return found

    def logs(self, incident: str) -> Logs:
        """What was read for it, to read again with more."""
        with self._locked():
            card, folder = self._card(incident), self._home(incident) / _PASTED
            text = {name: (folder / Path(file).name).read_bytes() for name, file in card.pasted.items()}
            return Logs(card.paths, text)

    def rename(self, incident: str, name: str) -> None:
        with self._locked(writing=True):
            if name and any(self._card(other).name == name for other in self._ids() if other != incident):
                raise FaultbookError(f"another incident is called {name!r}: choose another name")
            _write_json(self._prepared_home(incident) / _CARD, structs.replace(self._card(incident), name=name))

    def save_choices(self, incident: str, probe: str, choices: Choices) -> None:
        with self._locked(writing=True):
            card = self._card(incident)
            card.choices[probe] = choices
            _write_json(self._prepared_home(incident) / _CARD, card)

    def save_notes(self, incident: str, **changed: object) -> None:
        """Only these fields of `Notes`, so that two writers do not undo each other."""
        with self._locked(writing=True):
            path = self._prepared_home(incident) / _NOTES
            try:
                notes = _read_json(path, Notes)
            except FaultbookError:
                notes = Notes()
                if path.exists():
                    write_atomically(path.parent / _REPLACED / f"{_stamp()}-{_NOTES}", path.read_bytes())
            _write_json(path, structs.replace(notes, **changed))

    def save_result(self, incident: str, result: Result, name: str, file: str = "") -> str:
        """Returns the file's name. Give that as `file` to replace the result."""
        file = file or f"{_stamp()}-{name}.json"
        with self._locked(writing=True):
            write_atomically(self._prepared_home(incident) / _RESULTS / file, result.to_json())
        return file

    def new_run_folder(self) -> Path:
        with self._locked(writing=True):
            return self.folder / "runs" / _stamp()

    def baselines(self) -> dict[str, Path]:
        """They belong to no incident."""
        return {path.stem: path for path in sorted((self.folder / _BASELINES).glob("*.json"))}

    def keep_baseline(self, name: str, result: Checks) -> None:
        """One of the same name moves to `baselines/replaced/`."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .+-]{0,79}", name):
            raise FaultbookError(
                f"a baseline's name is up to 80 letters, digits, spaces, dots and dashes, not {name!r}"
            )
        path = self.folder / _BASELINES / f"{name}.json"
        with self._locked(writing=True):
            if path.exists():
                write_atomically(path.parent / _REPLACED / f"{_stamp()}-{path.name}", path.read_bytes())
            write_atomically(path, result.to_json())
