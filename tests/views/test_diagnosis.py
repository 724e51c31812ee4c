import faultbook
import pytest
from faultbook.views import diagnosis as view
from faultbook.views import figures, text, timeline
from logs import JOB, LOST_PEER, OOM, raised, steps, timeout


def test_verdict_comes_first_and_is_short():
    lines = text.render(view.verdict(faultbook.triage(text=JOB))).splitlines()
    assert lines[0].startswith("CERTAIN") and "rank 2 of node-a" in lines[0]
    assert len(lines) < 8 and any(line.startswith("  <text>:15:") for line in lines)


def test_log_text_is_escaped():
    page = faultbook.triage(text=raised(0, "KeyError: <script>alert(1)</script>"))._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_no_failure_says_what_was_not_read():
    page = repr(faultbook.triage(text={"a.log": steps(3).encode(), "b.log": b""}))
    assert "NO END" in page and "b.log: it is empty" in page
    assert timeline.pictures(faultbook.triage(text=steps(3))) == []


@pytest.mark.parametrize(
    ("log", "ending"),
    [
        (JOB, "rank 2; rank 0 noticed"),
        (raised(700, OOM) + "".join(f"[rank{rank}]: {LOST_PEER}\n" for rank in range(600)), "600 ranks noticed"),
        ("world_size=4\n" + timeout(0) + timeout(1, "10:10:03") + timeout(3), "rank 2; ranks 0-1, 3 waited"),
    ],
    ids=range(3),
)
def test_picture_states_the_finding(log, ending):
    (picture,) = timeline.pictures(faultbook.triage(text=log))
    assert picture.title.endswith(ending)
    assert figures.png(picture).startswith(b"\x89PNG")


def test_events_frame():
    frame = timeline.events_frame(faultbook.triage(text=JOB))
    assert frame.query("role == 'cause'")[["rank", "line", "host"]].values.tolist() == [[2, 15, "node-a"]]
    assert str(frame["time"].max()) == "2025-03-01 10:00:09.500000"
    assert timeline.events_frame(faultbook.triage(text=steps(1))).empty
