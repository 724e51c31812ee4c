"""Every result hands over its data and its plots."""

import io

import faultbook
import matplotlib.style
import pytest
from faultbook import FaultbookError
from support import ROOT

SAMPLES = ROOT / "tests/formats/schema-1"
FOUR_NODES = faultbook.load(ROOT / "data/results/preflight_four_nodes.json")


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_every_kind_has_rows(path):
    assert len(faultbook.load(path).to_frame()) > 0


def test_a_row_for_each_check_and_for_each_point():
    frame = FOUR_NODES.to_frame()
    assert list(zip(frame["id"], frame["status"], strict=True)) == [(c.id, c.status) for c in FOUR_NODES.checks]
    measured = [
        (c.host, p["bytes"]) for c in FOUR_NODES.checks if c.id == "shm.throughput" for p in c.measured["points"]
    ]
    assert FOUR_NODES.to_frame("shm.throughput")[["host", "bytes"]].to_records(index=False).tolist() == measured
    assert FOUR_NODES.to_frame("collective.links")["slow"].any()
    with pytest.raises(FaultbookError, match=r"no check 'shm'.*shm\.capacity"):
        FOUR_NODES.to_frame("shm")


def test_a_row_for_each_finding_and_sample():
    assert faultbook.triage(ROOT / "data/logs/healthy.log").to_frame()["cause"].tolist() == []
    diagnosis = faultbook.triage(SAMPLES / "watch")
    assert diagnosis.to_frame()["cause"][0] == "shm.exhausted"
    assert diagnosis.watched.to_frame()["at_s"].tolist() == [sample.at_s for sample in diagnosis.watched.samples]
    with pytest.raises(FaultbookError, match="has no checks"):
        diagnosis.to_frame("shm.capacity")


def test_figures_take_the_users_style_and_leave_it_alone():
    with matplotlib.style.context({"axes.facecolor": "#123456", "axes.axisbelow": False}):
        before = dict(matplotlib.rcParams)
        figure = faultbook.triage(ROOT / "data/logs/nccl_watchdog.log").figures()[0]
        assert dict(matplotlib.rcParams) == before
    assert matplotlib.colors.to_hex(figure.axes[0].get_facecolor()) == "#123456"
    assert figure.axes[0].get_axisbelow() is False
    figure.savefig(saved := io.BytesIO(), format="svg")
    assert b"#123456" in saved.getvalue()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_timelines_origin_keeps_its_fraction_of_a_second():
    diagnosis = faultbook.triage(ROOT / "data/logs/nccl_watchdog.log")
    for at, event in enumerate(diagnosis.events):
        event.time = 3600.75 + at / 10
    assert "after 01:00:00.750" in diagnosis.figures()[0].axes[0].get_xlabel()
