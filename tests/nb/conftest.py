import ipywidgets
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from watching import until


class Screen:
    """What a notebook would show: each output as it now stands, and the real widgets among them."""

    def __init__(self, messages):
        self._messages = messages

    @property
    def widgets(self):
        def within(widget):
            return [widget, *(inner for child in getattr(widget, "children", ()) for inner in within(child))]

        views = [message["data"].get("application/vnd.jupyter.widget-view+json") for message in self._messages]
        made = ipywidgets.widgets.widget._instances
        return [widget for view in views if view for widget in within(made[view["model_id"]])]

    def _shown(self, kind):
        latest = {(m["transient"] or {}).get("display_id", at): m["data"] for at, m in enumerate(list(self._messages))}
        return " ".join(" ".join(data.get(kind, "") for data in latest.values()).split())

    @property
    def text(self):
        return self._shown("text/plain")

    @property
    def html(self):
        return self._shown("text/html")

    @property
    def status(self):
        return "".join(widget.value for widget in self.widgets if isinstance(widget, ipywidgets.HTML))

    def clear(self):
        """As when another notebook is looked at, or this one is run again."""
        self._messages.clear()

    def control(self, words):
        labels = ("description", "placeholder")
        return next(w for w in self.widgets if any(getattr(w, label, "").startswith(words) for label in labels))

    def press(self, label):
        button = self.control(label)
        button.click()
        until(lambda: not button.disabled)


@pytest.fixture
def screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    shell = InteractiveShell.instance()
    try:
        with capture_output(stdout=False, stderr=False):
            yield Screen(shell.display_pub.outputs)
    finally:
        InteractiveShell.clear_instance()
