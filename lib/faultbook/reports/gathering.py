"""Sort what a user named into logs, saved results and notes."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct, field, structs

from faultbook.case import Case
from faultbook.causes.catalogue import load_catalogue
from faultbook.children import Progress
from faultbook.diagnosis.pipeline import triage
from faultbook.errors import FaultbookError
from faultbook.files import PathLike, bundled
from faultbook.inputs.intake import take_in
from faultbook.inputs.sources import expand
from faultbook.records.account import Notes, Postmortem
from faultbook.records.base import Result
from faultbook.records.diagnosis import Diagnosis
from faultbook.records.stored import from_json, is_result, load
from faultbook.reports.redaction import Learnt

_NOTEBOOK_DATA = re.compile(r'^incident = faultbook\.load\(json\.loads\(r"""(.*)"""\)\)$', re.MULTILINE)
_WRITTEN = re.compile(rb"Written \d{4}-\d\d-\d\d [\d:]+ UTC\. (?:Removed: |Redaction )")


class LogsBehind(Struct):
    """An account quotes few lines of its logs, and the line that names a user or a secret is seldom among them."""

    text: dict[str, bytes] = {}  # pasted or uploaded, by name
    heard: set[str] = set()  # sources that were searched as they were diagnosed
    learnt: Learnt = field(default_factory=Learnt)
    searched: set[tuple[bool, tuple[str, ...]]] = set()

    def listener(self, hosts: bool = True) -> Callable[[bytes], None]:
        return self.learnt.listener(hosts=hosts)

    def add_pasted(self, case: Case, incident: str) -> None:
        with contextlib.suppress(FaultbookError, OSError):  # `search` then says that they were not at hand
            self.text |= case.logs(incident).text

    def search(self, diagnosis: Diagnosis | None, hosts: bool, progress: Progress | None) -> list[str]:
        """Learn from the whole of each log, once. Returns the names of those that are no longer at hand."""
        names = [source.name for source in diagnosis.sources if source.lines] if diagnosis else []
        files = {name: _file_of(name) for name in names if name not in self.heard and name not in self.text}
        paths = tuple(dict.fromkeys(filter(None, files.values())))
        if (paths or self.text) and self.searched.isdisjoint({(True, paths), (hosts, paths)}):
            with contextlib.suppress(FaultbookError):
                take_in(paths, self.text, load_catalogue(), progress, self.listener(hosts))
            self.searched.add((hosts, paths))
        return [name for name, file in files.items() if not file]


def _file_of(source: str) -> str | None:
    """The log of this name, the archive that holds it, or the bundled example."""
    places = (Path(source), *Path(source).parents, bundled("data") / source)
    return next((str(place) for place in places if os.path.isfile(place)), None)


class Material(Struct):
    results: list[Result] = []  # saved diagnoses among them
    notes: Notes = field(default_factory=Notes)
    removed: dict[str, int] = {}  # by the redaction of a postmortem that is being reused
    logs: LogsBehind = field(default_factory=LogsBehind)
    damaged: list[str] = []  # a sentence for each file of a case that could not be read

    @property
    def diagnosis(self) -> Diagnosis | None:
        return next((result for result in self.results if isinstance(result, Diagnosis)), None)

    def add(self, result: Result) -> None:
        if isinstance(result, Postmortem):
            self.results += filter(None, [result.diagnosis, *result.probes, *result.drills, *result.stacks])
            self.notes, self.removed = result.notes.over(self.notes), result.removed or self.removed
        else:
            self.results.append(result)

    def add_case(self, case: Case) -> None:
        held = case.read()
        self.results += filter(None, [held.diagnosis, *held.results.values()])
        self.notes, self.damaged = held.notes.over(self.notes), self.damaged + held.damaged
        self.logs.add_pasted(case, held.card.id)


def _export(path: Path) -> Result | None:
    """The data of an exported notebook. Read as a log, an account would give a verdict on its own words."""
    suffix = path.suffix.lower()
    try:
        content = path.read_bytes() if suffix in (".ipynb", ".html", ".md") and path.is_file() else b""
        cells = json.loads(content)["cells"] if suffix == ".ipynb" else []
        held = [data for cell in cells for data in _NOTEBOOK_DATA.findall("".join(cell["source"]))]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    if suffix != ".ipynb" and _WRITTEN.search(content[:4096]):
        raise FaultbookError(f"{path} is a postmortem without its data: give its .json or .ipynb, or the logs")
    return from_json(held[0].encode(), str(path)) if held else None


def _joined(diagnoses: Sequence[Diagnosis]) -> Diagnosis:
    """The first that shows a failure leads, and what the others add follows it."""
    lead, *others = sorted(diagnoses, key=lambda diagnosis: (not diagnosis.findings, diagnosis.outcome == "finished"))
    for other in others:
        known = [finding.identity for finding in lead.findings]
        lead = structs.replace(
            lead,
            findings=lead.findings + [finding for finding in other.findings if finding.identity not in known],
            warnings=lead.warnings + [warning for warning in other.warnings if warning not in lead.warnings],
            sources=lead.sources + [source for source in other.sources if source not in lead.sources],
            unread=lead.unread + [item for item in other.unread if item not in lead.unread],
            watched=lead.watched or other.watched,
        )
    return lead


def _add_folder(material: Material, folder: Path) -> bool:
    """Take its saved results. Returns whether it holds anything else."""
    from faultbook.cluster.merging import open_saved
    from faultbook.inputs.watch_record import is_record

    if is_record(folder):
        return True
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
    saved = [entry for entry in entries if entry.suffix == ".json" and is_result(entry)]
    results = [load(path) for path in saved]
    if any(getattr(result, "probe", "") == "preflight" for result in results):
        results = [open_saved(folder), *(r for r in results if getattr(r, "probe", "") != "preflight")]
    for result in results:
        if not isinstance(result, Postmortem) or len(entries) == 1:  # an earlier export beside the logs is no input
            material.add(result)
    return len(saved) < len(entries) or not entries


def gather(paths: Sequence[PathLike], progress: Progress | None) -> Material:
    if not paths:
        raise FaultbookError("there is nothing to write about: name a case, logs or saved results")
    material, logs = Material(), []
    for given in map(os.path.expanduser, paths):
        for name in expand(given):
            path = Path(name)
            if Case(path).exists():
                material.add_case(Case(path))
            elif is_result(path):
                material.add(load(path))
            elif exported := _export(path):
                material.add(exported)
            elif not os.path.isdir(path) or not os.access(path, os.R_OK) or _add_folder(material, path):
                logs.append(name)
    if logs:
        is_piped = any(name == "-" or Path(name).is_fifo() for name in logs)  # so it cannot be read again
        diagnosis = triage(*logs, progress=progress, tap=material.logs.listener() if is_piped else None)
        material.logs.heard.update(source.name for source in diagnosis.sources if is_piped)
        material.results.insert(0, diagnosis)
    if not material.results:
        raise FaultbookError(": ".join([f"{paths[0]} holds no diagnosis or result yet", *material.damaged[:1]]))
    if diagnoses := [result for result in material.results if isinstance(result, Diagnosis)]:
        material.results = [_joined(diagnoses), *(r for r in material.results if not isinstance(r, Diagnosis))]
    return material
