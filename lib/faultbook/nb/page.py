"""What every notebook has in common: it shows one incident of the case, and follows the case as that changes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import ipywidgets as widgets
import msgspec
from IPython.core.getipython import get_ipython
from msgspec import Struct

from faultbook.case import Case, Contents, IncidentCard, Logs
from faultbook.children import Progress
from faultbook.diagnosis.pipeline import triage
from faultbook.errors import FaultbookError
from faultbook.files import bundled
from faultbook.nb import parameters
from faultbook.nb.activity import Activity, Work, attempt, error_line, with_progress
from faultbook.nb.outputs import Controls, Panel, Request, page_header
from faultbook.records.base import Result
from faultbook.records.diagnosis import Diagnosis
from faultbook.views import pages, results
from faultbook.views.blocks import Banner, Block, Text

View = Callable[[], list[Block]]
_POLL_S = 0.5


class Example(Struct):
    name: str
    path: str
    cause: str
    origin: str
    of_class: str = msgspec.field(name="class")
    ranks: list[int] = []

    def diagnose(self) -> Diagnosis:
        diagnosis = triage(bundled("data") / self.path)
        # Cite the example by its own name, not by where the package happens to be installed.
        text = diagnosis.to_json().replace(f"{bundled('data')}/", "")
        return msgspec.json.decode(text, type=Diagnosis)

    def verify(self) -> None:
        findings = self.diagnose().findings
        found = (findings[0].cause, findings[0].ranks) if findings else ("none", [])
        if found != (self.cause, self.ranks):
            raise FaultbookError(f"the example {self.name} reads as {found}, not as {(self.cause, self.ranks)}")


def examples(of_class: str | None = None) -> list[Example]:
    listed = msgspec.toml.decode((bundled("data") / "examples.toml").read_bytes(), type=dict[str, list[Example]])
    return [example for example in listed["example"] if of_class in (None, example.of_class)]


class _Output(Struct):
    panel: Panel
    draw: Callable[[Panel], None]
    busy: bool = False  # its cell is running, and shows progress in it


_pages: list["Page"] = []  # those that a browser's cells made, so that running such a cell again can retire them


class Page:
    """A notebook's `book`. Each public method is one cell.

    An output is a view: a function from the page's state to blocks. Code that changes the state does so inside
    `with self._changing():`, after which every view is drawn again. A change that another notebook makes to the case
    arrives the same way.
    """

    def __init__(self) -> None:
        self._request, self._case = Request.now(), Case()
        self._lock, self._depth, self._retired = threading.RLock(), 0, threading.Event()
        self._outputs: list[_Output] = []
        self._activities: list[Activity] = []
        self._held = Contents(
            card=IncidentCard(id="")
        )  # the incident on the screen. Its id is empty if it is not in the case
        self._revision: object = None
        self._follows, self._pinned = False, ""  # `_pinned` is an incident that stays, whichever is open
        self._unsaved = ""
        for earlier in [page for page in _pages if self._request.repeats(page._request)]:
            earlier._retire()
        _pages.extend([self] if self._request.cell else [])
        self._control_boxes = [page_header(self._after_reload)] if self._request.cell else []

    # The state

    def _follow_case(self) -> None:
        """Call this last in `__init__`."""
        self._start_following()
        self._sync()

    def _start_following(self) -> None:
        if not self._follows and hasattr(get_ipython(), "kernel"):
            threading.Thread(target=self._poll, daemon=True).start()
        self._follows = True

    def _poll(self) -> None:
        seen = None
        while not self._retired.wait(_POLL_S):
            with contextlib.suppress(FaultbookError, OSError):  # a folder that is away now may be back next time
                before, seen = seen, self._case.revision(self._pinned)
                if seen == before != self._revision:  # it has changed, and whoever was typing has paused
                    self._sync()

    def _load(self) -> None:
        if not self._follows or (revision := self._case.revision(self._pinned)) == self._revision:
            return
        try:
            self._revision, held = revision, self._case.read(self._pinned)
        except FaultbookError as error:
            held = Contents(card=IncidentCard(id=""), damaged=[str(error)])
        self._hold(held)

    def _hold(self, held: Contents) -> None:
        before, self._held = self._held, held
        if held.card.id != before.card.id:
            self._clear_messages()
        self._case_changed(before)

    def _case_changed(self, before: Contents) -> None:
        """For a subclass to bring its own state and its controls into line with `self._held`."""

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Catch up with the case, change the state, and draw every output again. Keep slow work outside it."""
        with self._lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._load()
                yield
            finally:
                try:
                    if self._depth == 1 and not self._retired.is_set():
                        self._load()
                        for output in self._outputs:
                            if not output.busy:
                                output.draw(output.panel)
                finally:
                    self._depth -= 1

    def _sync(self) -> None:
        with self._lock:
            if self._follows and not self._depth and self._case.revision(self._pinned) != self._revision:
                with self._changing():
                    pass

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """A read-only folder must not withhold the answer."""
        try:
            yield
            self._unsaved = ""
        except FaultbookError as error:
            self._unsaved = f"Not saved to the case: {error}."

    def _keep(self, result: Result, name: str, incident: str, file: str = "") -> str:
        """Save under the incident that was on the screen when the work began. Returns the file's name."""
        if incident:
            with self._saving():
                return self._case.save_result(incident, result, name, file)
        return ""

    def _diagnose(self, logs: Logs, progress: Progress, *, into: str | None = None, pin: bool = False) -> Diagnosis:
        """Triage these logs and open their incident, here and in every notebook that follows the case."""
        diagnosis = triage(*logs.paths, text=logs.text or None, progress=progress, hung=logs.hung)
        with self._changing():
            try:
                incident = self._case.file(diagnosis, logs, into=into)
            except FaultbookError as error:
                self._follows, self._unsaved = False, f"Not saved to the case: {error}."
                self._hold(Contents(card=IncidentCard(id=""), diagnosis=diagnosis))
            else:
                self._follows, self._pinned, self._revision, self._unsaved = True, incident * pin, None, ""
        return diagnosis

    # The outputs

    def _data(self) -> object:
        """All that a function given to `show` may depend on."""
        return self._held.diagnosis

    def _add_output(self, draw: Callable[[Panel], None], busy: bool = False) -> _Output:
        with self._changing():
            self._forget_cell()
            output = _Output(Panel(), draw, busy)
            self._outputs.append(output)
        return output

    def _show(self, view: View, data: Callable[[], object] | None = None, busy: bool = False) -> _Output:
        """Add an output. Its pictures are drawn again when `data` changes, which by default is the diagnosis."""
        return self._add_output(lambda panel: panel.replace(view(), data() if data else self._held.diagnosis), busy)

    def _show_after(
        self, doing: str, work: Callable[[Progress], object], view: View, data: Callable[[], object] | None = None
    ) -> None:
        """Do slow work in the cell, then add an output. In a browser the view must show the error, if one is raised."""
        output = self._show(view, data, busy=True)
        try:
            with_progress(doing, work, output.panel)
        except FaultbookError:
            if not self._request.cell:
                raise
        finally:
            with self._changing():
                output.busy = False

    def _show_gate(self, passed: Callable[[], list[Block]]) -> None:
        """`passed` says why the gate is open, or raises. The cell fails if it raises now, and the output follows it."""
        error = None

        def draw(panel: Panel) -> None:
            try:
                blocks = passed()
            except FaultbookError as now:
                if str(now) == str(error) and not panel.hides_error:
                    return  # the cell's own error says so
                blocks = [Banner("bad", "gate", "The gate fails", str(now))]
            panel.hides_error = error is not None
            panel.replace(blocks)

        with self._changing():
            try:
                passed()
            except FaultbookError as raised:
                error = raised
            self._add_output(draw)
        if error:
            raise error

    def show(self, function: Callable[[], object]) -> None:
        """Show what `function` returns (a DataFrame, a figure, a result, or a list of them), and keep it current.

        It is called again whenever the page changes. It can be used as a decorator.
        """
        if not callable(function):
            raise FaultbookError("show takes a function, as in `book.show(lambda: book.diagnosis.to_frame())`")
        drawn_for: list[object] = []

        def draw(panel: Panel) -> None:
            if drawn_for == [self._data()]:
                return
            is_first, drawn_for[:] = not drawn_for, [self._data()]
            try:
                panel.replace_bundle(results.values_as_output(function()))
            except FaultbookError as error:
                panel.replace([Text(f"Nothing to show: {error}.", muted=True)])
            except Exception as error:
                if is_first:  # the cell is running, and its author wants the traceback
                    raise
                panel.replace([Text(f"This cell does not fit the new data. {type(error).__name__}: {error}")])

        self._add_output(draw)

    def _controls(self, *rows: widgets.Widget) -> None:
        with self._lock:
            self._forget_cell()
            self._control_boxes.append(Controls(rows))

    def _activity(self, label: str, work: Work, *, takes_over: bool = False, subject: str = "") -> Activity:
        key = (type(self).__name__, subject, label)
        activity = Activity(label, work, key, takes_over=takes_over, on_start=self._clear_messages)
        self._activities.append(activity)
        return activity

    def _at_once(self, activity: Activity, work: Callable[[], list[Block] | None]) -> None:
        """Quick work in a widget's callback. What goes wrong is said beside the activity's button."""
        self._clear_messages()
        if said := attempt(work):
            activity.say(said)

    def _clear_messages(self) -> None:
        for activity in self._activities:
            if not activity.busy:
                activity.say([])

    def _forget_cell(self) -> None:
        """Retire what an earlier run of the running cell showed."""
        now = Request.now()
        for output in [output for output in self._outputs if now.repeats(output.panel.request)]:
            self._outputs.remove(output)
            output.panel.retire()
        for box in [box for box in self._control_boxes if now.repeats(box.request)]:
            self._control_boxes.remove(box)
            box.retire()

    def _after_reload(self) -> None:
        for output in list(self._outputs):
            output.panel.mirror()

    def _retire(self) -> None:
        _pages.remove(self)
        self._retired.set()
        for activity in self._activities:
            if not activity.takes_over:
                activity.end()
        with self._lock:
            for output in self._outputs:
                output.panel.retire()
            for box in self._control_boxes:
                box.retire()
            self._outputs.clear()

    def _case_notes(self) -> list[Block]:
        """What the reader must know about the case: what was not saved, and what could not be read."""
        damaged = [Text(f"Left out, from `{self._case.name}`: {sentence}.") for sentence in self._held.damaged]
        return [*([Text(self._unsaved)] if self._unsaved else []), *damaged]


class IncidentPage(Page):
    """A page about a diagnosis: that of the logs that it was given, or else the open incident's, or else an example."""

    def __init__(self, of_class: str | None = None) -> None:
        super().__init__()
        self._sample = examples(of_class)[0]
        self._sample_diagnosis: Diagnosis | None = None
        self._refused: FaultbookError | None = None

    def _open(self, logs: parameters.Paths, hung: bool | None = None) -> None:
        """Call this last in `__init__`. A page that was given logs stays on their incident."""
        paths, stuck = parameters.paths(logs, "LOGS"), parameters.flag(hung, "HUNG")
        self._follow_case()
        if paths or stuck:
            named = Logs(paths, hung=stuck) if paths else self._with_earlier_logs(Logs(hung=True))
            with_progress("Reading the logs", lambda progress: self._diagnose(named, progress, pin=bool(paths)))

    def _with_earlier_logs(self, more: Logs) -> Logs:
        held = self._case.logs(self._held.card.id) if self._held.card.id and self._held.diagnosis else Logs()
        if not held.paths and not held.text:
            raise FaultbookError("the open incident has no logs to read again: give all of the job's logs")
        text = dict(held.text)
        for name, content in more.text.items():
            if content not in held.text.values():
                text[f"{len(text)}/{name}" if name in text else name] = content
        return Logs([*held.paths, *more.paths], text, more.hung)

    @property
    def _example(self) -> Example | None:
        return None if self._held.diagnosis else self._sample

    @property
    def diagnosis(self) -> Diagnosis:
        """The one on the screen."""
        self._sync()
        if self._refused:
            raise self._refused
        if self._held.diagnosis:
            return self._held.diagnosis
        self._sample_diagnosis = self._sample_diagnosis or self._sample.diagnose()
        return self._sample_diagnosis

    def _data(self) -> object:
        return self._held.diagnosis, self._refused

    def _show_diagnosis(self, view: Callable[[Diagnosis], Sequence[Block]]) -> None:
        self._show(lambda: [] if self._refused else list(view(self.diagnosis)))

    def _origin(self) -> list[Block]:
        """Whose verdict this is."""
        if self._refused:
            return [error_line(self._refused)]
        page = pages.origin(self.diagnosis, self._example.origin if self._example else None, self._held.card.name)
        if not self._held.is_open:
            text = "This notebook stays on the logs that it was given, and saves under their incident."
            page.append(Banner("warn", "not open", "The case has another incident open now", text))
        return page + self._case_notes()
