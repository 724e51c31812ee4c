"""The sweep's pictures show what the checks decided."""

import pytest
from faultbook.classes.collectives import checks, plots
from faultbook.views import figures
from faultbook.views.blocks import Picture
from matplotlib.figure import Figure
from sweeps import constructed


def drawn(found):
    return [block for block in plots.from_probe(found, None) if isinstance(block, Picture)]


@pytest.mark.parametrize(("rate", "seconds"), [(1e9, 0.5), (1e5, 5000)])
def test_the_prediction_is_drawn_where_the_check_puts_it(rate, seconds):
    found = checks.reconsider([constructed(rate=rate)], {"timeout": 600, "message_bytes": 500_000_000})
    times, _ = drawn(found)
    assert times.title == found[-1].summary
    times.draw(figure := Figure())
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    assert list(lines["the timeout, 10 min"].get_ydata()) == [600, 600]
    assert lines["predicted for 477 MiB"].get_ydata()[0] == pytest.approx(seconds, rel=0.01)


def test_without_a_margin_the_title_only_states_a_measurement():
    times, rates = drawn([constructed(), constructed("nccl", 8, 1e11)])
    assert times.title == "all_reduce of 64 MiB takes 67.1 ms on Gloo, 2 ranks"
    assert "Gloo, 2 ranks" in rates.title and "NCCL, 8 ranks" in rates.title
    assert all(figures.png(picture).startswith(b"\x89PNG") for picture in (times, rates))


def test_one_rank_has_no_bandwidth_and_no_sweep_has_no_picture():
    (times,) = drawn([constructed("nccl", 1)])
    assert "measures no link" in times.title
    assert plots.from_probe([], None) == []
