"""One incident, told whole: all that a postmortem draws on, so that it opens without the logs or the cluster."""

from msgspec import Struct, field

from faultbook.records.base import Result
from faultbook.records.checks import Checks
from faultbook.records.diagnosis import Diagnosis
from faultbook.records.drills import Drill
from faultbook.records.live import Stacks


class Notes(Struct, kw_only=True):
    """The author's own words."""

    title: str = ""
    text: str = ""
    actions: list[str] = []

    def over(self, earlier: "Notes") -> "Notes":
        """These, with what they leave empty taken from earlier ones."""
        return Notes(
            title=self.title or earlier.title, text=self.text or earlier.text, actions=self.actions or earlier.actions
        )


class Postmortem(Result, kw_only=True, tag="postmortem"):
    notes: Notes = field(default_factory=Notes)
    diagnosis: Diagnosis | None = None
    probes: list[Checks] = []  # oldest first
    drills: list[Drill] = []
    stacks: list[Stacks] = []
    ruled_out: list[str] = []
    not_measured: list[str] = []
    limits: dict[str, str] = {}
    removed: dict[str, int] | None = None  # distinct values that redaction took out, by kind; null if it was off

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from faultbook.views import results

        display(*results.as_outputs(results.blocks(self)), raw=True)
