"""The preflight notebook."""

from collections.abc import Sequence
from typing import Any

from faultbook.case import Case
from faultbook.children import Progress
from faultbook.cluster import baseline as baselines
from faultbook.cluster.merging import open_saved
from faultbook.cluster.session import OPTIONS, preflight
from faultbook.files import PathLike, bundled
from faultbook.nb import parameters
from faultbook.nb.activity import Activity, row, show_controls, text_box
from faultbook.nb.measuring import MeasuringPage
from faultbook.records.checks import Checks
from faultbook.views import results as results_view
from faultbook.views.blocks import Block, Details, Text


def _example() -> Block:
    """One machine has no links and no outliers to show."""
    example = open_saved(bundled("data") / "results/preflight_four_nodes.json")
    return Details("An example with four nodes, one of them on a slow link", results_view.blocks(example))


class Preflight(MeasuringPage):
    """Every check, on this machine or through `launcher` (FAULTBOOK_LAUNCHER).

    `results` (FAULTBOOK_RESULTS) opens saved JSON or an `--out` folder instead. `options` are those of
    `faultbook.preflight`.
    """

    def __init__(
        self,
        *,
        results: PathLike | None = None,
        launcher: str | None = None,
        python: PathLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(Case(), results)
        self._launcher, self._python = parameters.setting(launcher, "LAUNCHER") or "", python
        self._values = parameters.chosen(OPTIONS, options, {})

    def _run(self, progress: Progress) -> None:
        self._saved = None
        self._take(preflight(launcher=self._launcher, python=self._python, progress=progress, **self._values))

    def measure(self) -> None:
        """Run it, or open the saved results: the verdict, nodes by checks, the links and the outliers."""

        def again(progress: Progress) -> None:
            self._launcher = box.value.strip()
            self._run(progress)
            self._redraw()

        def view() -> list[Block]:
            if not self._checks:
                return []
            page = [*self._unsaved_note(), *results_view.blocks(self._checks)]
            if self._saved:
                return [Text(f"Saved in {self._saved}.", muted=True), *page]
            return page if self._launcher else [*page, _example()]

        box = text_box("A launcher, such as: torchrun --nproc-per-node 8. Empty: this machine.", self._launcher)
        activity = Activity("Run again", again)
        show_controls(row(box, activity.buttons), activity.status)
        if self._saved:
            self._take(open_saved(self._saved, self._values.get("expect")))
            self._show("measure", view)
        else:
            self._show_after("measure", "Checking", self._run, view)

    def compare(self, baseline: PathLike | None = None) -> None:
        """What changed since a saved run (FAULTBOOK_BASELINE)."""
        named = parameters.setting(baseline, "BASELINE")
        before: Checks | None = open_saved(parameters.located(named)) if named else None

        def view() -> list[Block]:
            if before and self._checks:
                return results_view.blocks(baselines.compare(self._checks, before))
            return [Text("There is nothing to compare: name a baseline, and run the cell above.", muted=True)]

        self._show("compare", view)

    def gate(self, require: str | Sequence[str] | None = None) -> None:
        """Fail if a check failed, or if a class in `require` (FAULTBOOK_REQUIRE) was not measured."""
        self._insist(parameters.required(require))
