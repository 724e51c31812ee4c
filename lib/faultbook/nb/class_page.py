"""The notebook of one class of failure."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from msgspec import structs

from faultbook import probes
from faultbook.case import Case
from faultbook.causes.catalogue import load_catalogue
from faultbook.children import Progress
from faultbook.classes import class_named
from faultbook.cluster.merging import open_saved
from faultbook.drills import registry
from faultbook.drills.runner import drill
from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.inputs.nccl_tests import read_nccl_tests
from faultbook.nb import incident, parameters, sliders
from faultbook.nb.activity import Activity, row, show_controls
from faultbook.nb.measuring import MeasuringPage
from faultbook.options import Option, Values, resolve
from faultbook.records.checks import Checks
from faultbook.records.diagnosis import Diagnosis
from faultbook.views import class_pages, drills, pages
from faultbook.views.blocks import Banner, Block


class Investigation(MeasuringPage):
    """One class: shm, fds, collectives, storage, memory, network or gpu.

    `logs` as for `Triage`. `results` (FAULTBOOK_RESULTS) opens what `faultbook probe --json` saved, in place of
    probing. `python`, `launcher` and `options` are those of `faultbook.probe`.
    """

    def __init__(
        self,
        name: str,
        *,
        logs: parameters.Paths = None,
        results: PathLike | None = None,
        python: PathLike | None = None,
        launcher: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(Case(), results)
        self._name, self._module = name, class_named(name).probe()
        self._python, self._launcher = python, launcher
        self._incident = incident.opened(self._case, logs, name)
        facts = {} if self._incident.example else self.diagnosis.facts
        self._values = parameters.chosen(self._module.OPTIONS, options, facts)
        self._measured: Checks | None = None
        self._drill_view: list[Block] = []

    @property
    def diagnosis(self) -> Diagnosis:
        return self._incident.diagnosis

    def verdict(self) -> None:
        """What the log says about this class."""
        self._show("verdict", lambda: [*self._incident.origin(), *class_pages.verdict(self._name, self.diagnosis)])

    def evidence(self) -> None:
        """The reasoning, and the pictures that the log, its dumps and a watched run give."""
        self._show("evidence", lambda: class_pages.evidence(self._name, self.diagnosis))

    def _open_saved(self, path: str) -> Checks:
        saved = open_saved(path, of_class=self._name)
        checks = saved.of_class(self._name)
        if not checks:
            raise FaultbookError(f"{path} holds no {self._name} check: it is a result of {saved.probe}")
        known = {option.name for option in self._module.OPTIONS} if saved.probe == self._name else set()
        options = {name: value for name, value in saved.options.items() if name in known}
        return structs.replace(saved, checks=checks, probe=self._name, options=options)

    def _probe(self, progress: Progress) -> None:
        self._saved = None
        self._take(
            probes.probe(self._name, python=self._python, launcher=self._launcher, progress=progress, **self._values)
        )

    def _take(self, measured: Checks) -> None:
        super()._take(measured)
        self._measured = measured

    def _reconsider(self) -> None:
        assert self._measured
        sliding = {o.name: self._values.get(o.name) for o in self._module.OPTIONS if o.slider}
        values = resolve(self._module.OPTIONS, self._measured.options | sliding)
        by_host: dict[str, list[Any]] = {}
        for check in self._measured.checks:
            by_host.setdefault(check.host, []).append(check)
        checks = [check for checks in by_host.values() for check in self._module.reconsider(checks, values)]
        self._checks = structs.replace(self._measured, checks=checks, options=values)
        self._redraw("measure", "summary")

    def measure(self, **options: Any) -> None:
        """Run the probe, or open the saved results. Sliders judge the same measurements for another job."""
        known: Sequence[Option] = self._module.OPTIONS
        resolve(known, options)
        self._values |= {o.name: o.parse(options[o.name]) for o in known if options.get(o.name) is not None}
        if self._saved:
            saved = self._open_saved(self._saved)
            self._take(saved)
            self._values = saved.options | options

        def again(progress: Progress) -> None:
            self._probe(progress)
            self._redraw("measure", "summary")

        def changed(option: Option, value: Any) -> None:
            self._values[option.name] = value
            if option.slider and self._measured:
                activity.attempt(self._reconsider)

        def view() -> list[Block]:
            if not self._checks:
                return []
            page = class_pages.measured(self._checks, self.diagnosis, bool(self._incident.example), self._saved)
            return self._unsaved_note() + page

        activity = Activity("Measure again", again)
        current: Values = resolve(known, self._values)
        controls = [sliders.control(option, current[option.name], changed) for option in known]
        show_controls(row(*controls), activity.buttons, activity.status)
        if self._saved:
            self._show("measure", view)
            if options and any(option.slider for option in known):
                self._reconsider()
        else:
            self._show_after("measure", "Measuring", self._probe, view)

    def compare(self, nccl_tests: parameters.Paths = None) -> None:
        """For collectives: plot the output of nccl-tests (FAULTBOOK_NCCL_TESTS) beside the sweep."""
        others = [check for path in parameters.paths(nccl_tests, "NCCL_TESTS") for check in read_nccl_tests(path)]
        self._show("compare", lambda: class_pages.beside_nccl_tests(self._checks, self.diagnosis, others))

    def reproduce(self, name: str | None = None) -> None:
        """Run a drill of this class (FAULTBOOK_DRILL): by default the one with the incident's cause."""
        offered = registry.summaries(self._name)
        causes = [finding.cause for finding in self.diagnosis.findings]
        fitting = min(offered, key=lambda spec: causes.index(spec.cause) if spec.cause in causes else len(causes))
        first = registry.plan_of(parameters.setting(name, "DRILL") or fitting.name)

        def run(chosen: str, progress: Progress) -> None:
            # A launcher's interpreter is on another machine, and a drill runs on this one.
            python = "" if parameters.setting(self._launcher, "LAUNCHER") else self._python
            try:
                result = drill(chosen, python=python, progress=progress)
            except FaultbookError as error:  # no torch here, say: the fixes below are still worth reading
                self._drill_view = [Banner("neutral", "not run", chosen, str(error))]
            else:
                self._drill_view = drills.blocks(result)
                self._keep(result, "drill")

        def again(progress: Progress) -> None:
            run(menu.value, progress)
            self._redraw("reproduce")

        plans = [registry.plan_of(spec.name) for spec in offered] + [first]
        choices = {f"{plan.name}: {plan.description}".replace("`", ""): plan.name for plan in plans}
        menu = widgets.Dropdown(options=choices, value=first.name, layout={"flex": "1 1 300px", "width": "auto"})
        activity = Activity("Run this drill", again)
        show_controls(row(menu, activity.buttons), activity.status)
        self._show_after("reproduce", "Running the drill", lambda p: run(first.name, p), lambda: self._drill_view)

    def fixes(self) -> None:
        """The fixes for the incident's cause, those that do not work, and the class's other causes."""
        notebook = class_named(self._name).notebook
        kinds = [c.finding("possible", "") for c in load_catalogue().cause if c.notebook == notebook]
        self._show("fixes", lambda: class_pages.fixes(self._name, self.diagnosis, self._checks, kinds))

    def summary(self) -> None:
        self._show("summary", lambda: pages.summary(self.diagnosis, self._checks, bool(self._incident.example)))

    def gate(self, require: str | Sequence[str] | None = None) -> None:
        """Fail if the example is misread, or if this class is in `require` (FAULTBOOK_REQUIRE) and did not pass."""
        if self._incident.example:
            self._incident.example.verify()
        if self._name in parameters.required(require):
            self._insist([self._name])
