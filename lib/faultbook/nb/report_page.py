"""The postmortem notebook."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from faultbook.case import Case, Contents, Logs
from faultbook.children import Progress
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.nb import parameters
from faultbook.nb.activity import with_progress
from faultbook.nb.outputs import row, text_box, tick_box
from faultbook.nb.page import IncidentPage
from faultbook.records import account as records
from faultbook.records.account import Notes
from faultbook.records.diagnosis import Diagnosis
from faultbook.records.stored import is_result
from faultbook.reports.account import as_notes, assemble, export
from faultbook.reports.gathering import LogsBehind, Material, gather
from faultbook.views import account
from faultbook.views.blocks import Block, Link, Text


def _as_typed(notes: Notes) -> dict[str, str]:
    return {"title": notes.title, "text": notes.text, "actions": "\n".join(notes.actions)}


class Postmortem(IncidentPage):
    """An account of `paths` (FAULTBOOK_LOGS), or else of the open incident. The rest is as for `faultbook.postmortem`.

    Notes are saved in the case as they are typed, under the incident that they are about.
    """

    def __init__(
        self,
        paths: parameters.Paths = None,
        *,
        title: str = "",
        notes: str = "",
        actions: Sequence[str] = (),
        redact: bool = True,
        alias_hosts: bool = False,
    ) -> None:
        super().__init__()
        self._redact, self._alias_hosts = redact, alias_hosts
        self._named = Logs(parameters.paths(paths))
        self._gathered: Material | None = None  # from `paths`
        self._behind: tuple[Diagnosis | None, LogsBehind] = None, LogsBehind()  # searched once for each diagnosis
        self._assembled: tuple[object, records.Postmortem] | None = None
        self._written: tuple[records.Postmortem, list[Block]] | None = None
        # Typing must not wait for the page to be drawn, so the notes have a lock of their own.
        self._notes_lock, self._notes, self._notes_of = threading.RLock(), Notes(), ""
        self._boxes: list[tuple[str, Any]] = []
        saved = parameters.paths(None, "LOGS")
        if not self._named.paths and saved and all(is_result(Path(path)) for path in saved):
            self._named = Logs(saved)  # an exported postmortem, opened again
        if len(self._named.paths) == 1 and Case(self._named.paths[0]).exists():
            self._case, self._named = Case(self._named.paths[0]), Logs()
            self._follow_case()
        elif self._named.paths:
            with_progress("Reading", self._gather)
        else:
            self._open(None)
        given = as_notes(title, notes, actions)
        with self._changing():
            self._note(**{name: value for name, value in structs.asdict(given).items() if value})
            self._assemble()

    def _gather(self, progress: Progress) -> None:
        self._gathered = gather(self._named.paths, progress)
        self._notes = self._gathered.notes
        if incident := self._case.find(self._gathered.diagnosis, self._named):
            self._pinned = incident
            self._follow_case()

    def _case_changed(self, before: Contents) -> None:
        with self._notes_lock:
            # Read again, since a key may have been pressed after `_held` was read.
            incident = self._held.card.id
            stored = self._case.notes(incident) if incident else None
            is_other = incident != self._notes_of
            if is_other or (stored and stored != self._notes and not self._unsaved):
                self._notes_of, self._written = incident, None if is_other else self._written
                self._notes = stored or (self._gathered.notes if self._gathered else Notes())
                for name, box in self._boxes:
                    box.value = _as_typed(self._notes)[name]

    def _note(self, **changed: Any) -> None:
        """Save under the incident whose notes are in the boxes, whichever is open by now."""
        with self._notes_lock:
            notes = structs.replace(self._notes, **changed)
            if notes == self._notes:
                return
            self._notes = notes
            with self._saving():
                if self._gathered and not self._notes_of:  # listed among the earlier incidents, but not opened
                    self._pinned = self._notes_of = self._case.file(
                        self._gathered.diagnosis, self._named, opening=False
                    )
                    self._case.save_notes(self._notes_of, **structs.asdict(notes))
                    self._start_following()
                elif self._notes_of:
                    self._case.save_notes(self._notes_of, **changed)

    def _logs_behind(self, diagnosis: Diagnosis) -> LogsBehind:
        if self._behind[0] != diagnosis:
            self._behind = diagnosis, LogsBehind()
            if not self._example and self._held.card.id:
                self._behind[1].add_pasted(self._case, self._held.card.id)
        return self._behind[1]

    def _assemble(self) -> records.Postmortem:
        if self._gathered:
            material = structs.replace(self._gathered, notes=Notes())
        else:
            material = Material([self.diagnosis, *self._held.results.values()], damaged=self._held.damaged)
            material.logs = self._logs_behind(self.diagnosis)
            material.notes.title = "An example postmortem" if self._example else ""
        inputs = material, self._notes, self._alias_hosts
        if not self._assembled or self._assembled[0] != inputs:
            self._assembled = (
                inputs,
                assemble(material, self._notes, redact=self._redact, alias_hosts=self._alias_hosts),
            )
        return self._assembled[1]

    @property
    def report(self) -> records.Postmortem:
        """The account on the screen."""
        with self._changing():
            return self._assemble()

    def _data(self) -> object:
        return self._assemble()

    def account(self) -> None:
        """The page as it will be exported."""

        def view() -> list[Block]:
            is_usual = self._gathered or (self._held.is_open and not self._example)
            return [*(self._case_notes() if is_usual else self._origin()), *account.blocks(self._assemble())]

        self._show(view, self._data)

    def _write(self, out: str, force: bool) -> None:
        with self._changing():
            self._written, report = None, self._assemble()
            path = export(report, out, force)
            said = f"Wrote {path.resolve()}, with the title “{account.title(report)}”."
            beside = os.path.relpath(path)
            link = [] if beside.startswith("..") else [Link(f"Open {beside}", beside)]
            self._written = report, [Text(f"{said} {account.removed_text(report.removed)}"), *link]

    def _written_view(self) -> list[Block]:
        if not self._written:
            return []
        report, said = self._written
        return said if report is self._assemble() else [*said, Text("The account has changed since: export it again.")]

    def export(self, out: PathLike | None = None, force: bool = False) -> None:
        """Write `out` (FAULTBOOK_POSTMORTEM). Without one, show boxes for notes and a button that writes."""
        if target := parameters.setting(out, "POSTMORTEM"):
            if not isinstance(target, str | os.PathLike):
                raise FaultbookError(f"out must be a path, not {target!r}")
            self._write(parameters.unquoted(os.fspath(target)), force)
            self._show(self._written_view)
            return

        def typed(field: str, value: str) -> None:
            self._note(**{field: as_notes("", "", value).actions if field == "actions" else value})
            saving.say([Text(self._unsaved)] if self._unsaved else [])

        def take(_: object) -> list[Block]:
            with self._changing():
                self._alias_hosts = alias.value
                try:
                    self._assemble()
                except FaultbookError:
                    alias.value = self._alias_hosts = False
                    raise
            return [Text(self._unsaved or "The notes are in the case. They are saved as you type.", muted=True)]

        def write(_: Progress) -> None:
            out = parameters.unquoted(name.value) or "postmortem.html"
            if not replace.value and os.path.lexists(os.path.expanduser(out)):
                raise FaultbookError(f"{out} exists: choose another name, or tick “Replace the file”")
            self._write(out, replace.value)

        boxes = {
            "title": text_box("Title"),
            "text": text_box("Your notes: the impact, what you did, what you learnt", rows=3),
            "actions": text_box("Action items, one to a line", rows=2),
        }
        with self._changing(), self._notes_lock:
            for field, box in boxes.items():
                box.value = _as_typed(self._notes)[field]
                box.observe(lambda change, field=field: typed(field, change.new), "value")
            self._boxes += boxes.items()
        name = text_box("postmortem.html, .ipynb, .md or .json", "postmortem.html")
        alias, replace = tick_box("Alias hosts", bool(self._alias_hosts)), tick_box("Replace the file", bool(force))
        saving, writing = self._activity("Save notes", take), self._activity("Export", write)
        alias.observe(lambda _: self._at_once(saving, lambda: take(None)[:0]), "value")
        buttons = row(name, alias, replace, saving.buttons, writing.buttons)
        self._controls(row(boxes["title"]), boxes["text"], boxes["actions"], buttons, saving.status, writing.status)
        self._show(self._written_view)
