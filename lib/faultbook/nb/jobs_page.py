"""The notebook of many jobs at once."""

from typing import Any

import ipywidgets as widgets

from faultbook.case import Contents, Logs
from faultbook.children import Progress
from faultbook.errors import FaultbookError
from faultbook.files import bundled
from faultbook.many_jobs.survey import jobs
from faultbook.nb import parameters
from faultbook.nb.activity import error_line
from faultbook.nb.outputs import row, text_box
from faultbook.nb.page import Page, View
from faultbook.records.jobs import JobRow, Jobs
from faultbook.units import listed, moment
from faultbook.views import jobs as jobs_view
from faultbook.views import pages
from faultbook.views.blocks import Block, Link, Text

_EXAMPLE = "THIS IS A CONSTRUCTED EXAMPLE, until you name a folder of logs. No such cluster exists."
_BAD_HOSTS_OF_THE_EXAMPLE = ["gpu07", "gpu08"]


class ManyJobs(Page):
    """The jobs in `paths` (FAULTBOOK_JOBS), as `faultbook.jobs` reads them, or else a constructed example."""

    def __init__(self, paths: parameters.Paths = None) -> None:
        super().__init__()
        self._paths = parameters.paths(paths, "JOBS")
        self._result: Jobs | FaultbookError = FaultbookError("no job has been read: run the cell that calls `verdict`")
        self._choosers: list[Any] = []
        self._opened = ("", "")  # the job that was last opened from here, and its incident
        self._follow_case()

    @property
    def result(self) -> Jobs:
        """What is on the screen. It raises if the logs could not be read."""
        if isinstance(self._result, FaultbookError):
            raise self._result
        return self._result

    def _data(self) -> object:
        return self._result

    def _read(self, paths: list[str], progress: Progress) -> None:
        found: Jobs | FaultbookError
        try:
            found = jobs(*paths or [str(bundled("data") / "jobs/constructed")], progress=progress)
        except FaultbookError as error:
            found = error
        with self._changing():
            self._paths, self._result = paths, found
            for chooser in self._choosers:
                self._fill(chooser)
        if isinstance(found, FaultbookError) and not self._request.cell:
            raise found

    def _show_result(self, view: View) -> None:
        self._show(lambda: view() if isinstance(self._result, Jobs) else [], self._data)

    def verdict(self) -> None:
        """Read the jobs, and show how many failed and which hosts are suspect."""

        def view() -> list[Block]:
            if isinstance(self._result, FaultbookError):
                return [error_line(self._result)]
            read = Text(f"Read {listed(self._paths)} at {moment(self._result.created)}.", muted=True)
            origin = read if self._paths else Text(_EXAMPLE)
            return [origin, *jobs_view.verdict(self._result), *jobs_view.suspects(self._result)]

        box = text_box("A folder with one file or subfolder for each job", ":".join(self._paths))
        activity = self._activity("Read the jobs", lambda progress: self._read(parameters.paths(box.value), progress))
        self._controls(row(box, activity.buttons), activity.status)
        self._show_after("Reading the jobs", lambda progress: self._read(self._paths, progress), view, self._data)

    def faults(self) -> None:
        """The faults that recur, and causes over time."""
        none = Text("No failure was found in what could be read.", muted=True)
        self._show_result(lambda: jobs_view.faults(self.result) or [none])

    def table(self) -> None:
        """A row for each job."""
        self._show_result(lambda: jobs_view.table(self.result))

    def _open_row(self, job: JobRow, progress: Progress) -> None:
        self._diagnose(Logs(job.paths), progress)
        with self._changing():
            self._opened = job.name, self._held.card.id

    def open(self, name: str) -> None:
        """Make one job the case's incident. The other notebooks follow."""
        job = next((job for job in self.result.jobs if job.name == name), None)
        if job is None:
            raise FaultbookError(f"there is no job {name!r}: choose from {listed(j.name for j in self.result.jobs)}")
        self._open_row(job, lambda _: None)

    def _fill(self, chooser: Any) -> None:
        rows = self._result.jobs if isinstance(self._result, Jobs) else []
        chooser.value = None
        chooser.options = [(jobs_view.label(job), job.name) for job in sorted(rows, key=lambda job: not job.cause)]
        chooser.value = None

    def _case_changed(self, before: Contents) -> None:
        if before.card.id == self._opened[1] != self._held.card.id:  # so that the same row can be chosen again
            for chooser in self._choosers:
                chooser.value = None if chooser.value == self._opened[0] else chooser.value

    def choose(self) -> None:
        """A list of the jobs, the failed ones first. Choosing one opens it as the incident."""

        def view() -> list[Block]:
            name, incident = self._opened
            if not name or incident != self._held.card.id or not self._held.diagnosis:
                return self._case_notes()
            link = Link("Its evidence and fixes: 00_triage.ipynb", "00_triage.ipynb")
            opened = Text(f"`{name}` is the open incident now.")
            return [opened, *self._case_notes(), *pages.verdict(self._held.diagnosis), link]

        def opened(_: Progress) -> None:
            if name := chooser.value:
                self.open(name)

        chooser = widgets.Select(rows=8, layout={"width": "auto"})
        with self._changing():
            self._fill(chooser)
            self._choosers.append(chooser)
        activity = self._activity("Open it again", opened)
        chooser.observe(lambda change: activity.start_or_repeat() if change.new else None, "value")
        self._controls(chooser, activity.status)
        self._show(view, lambda: self._held.diagnosis)

    def gate(self) -> None:
        """Fail if the logs could not be read, or if the example's bad hosts are not found."""

        def passed() -> list[Block]:
            if all(job.tells_nothing for job in self.result.jobs):
                raise FaultbookError("no job could be read")
            suspects = [suspect.host for suspect in self.result.suspect_hosts]
            if self._paths:
                return [Text("This gate checks only that the logs can be read.", muted=True)]
            if suspects != _BAD_HOSTS_OF_THE_EXAMPLE:
                raise FaultbookError(f"the example's suspects read as {suspects}, not as {_BAD_HOSTS_OF_THE_EXAMPLE}")
            return [Text("The gate passes: the example's bad hosts are found.", muted=True)]

        self._show_gate(passed)
