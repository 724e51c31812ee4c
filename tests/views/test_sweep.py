import pytest
from faultbook.classes.collectives import plots
from faultbook.classes.collectives.checks import bandwidth
from faultbook.records.hangs import Hang
from faultbook.views import figures
from faultbook.views.blocks import Picture


def constructed(backend="gloo", ranks=2, rate=1e9):
    points = [
        {"op": op, "bytes": 1 << power, "seconds": 1e-5 + (1 << power) / rate, "wrong": 0}
        for op in ("all_reduce", "all_gather")
        for power in range(10, 27, 2)
    ]
    readings = {"backend": backend, "world_size": ranks, "points": points, "limited_by": "", "unsupported": []}
    return bandwidth(readings, "a", "here")


def drawn(*arguments):
    pictures = [block for block in plots.sweep_pictures(*arguments) if isinstance(block, Picture)]
    assert all(figures.png(picture).startswith(b"\x89PNG") for picture in pictures)
    return pictures


@pytest.mark.parametrize(("rate", "words"), [(1e9, "1,200 times slower"), (1e5, "would miss the timeout")])
def test_the_title_says_whether_bandwidth_could_explain_the_timeout(rate, words):
    hang = Hang(op="all_gather", timeout_s=600, bytes_low=250_000_000, bytes_high=500_000_000)
    times, _ = drawn([constructed(rate=rate)], hang)
    assert words in times.title
    assert "Gloo, 2 ranks" in times.title
    assert "not of the job's link" in times.caption


def test_nccl_tests_output_is_preferred_to_gloo():
    other = constructed("nccl", 8, 1e11)
    other.measured["backend"] = "nccl-tests"
    times, rates = drawn([constructed()], Hang(timeout_s=600), [other])
    assert "nccl-tests, 8 ranks" in times.title
    assert "Gloo" in rates.title and "nccl-tests" in rates.title


def test_one_rank_has_no_bandwidth_and_no_sweep_has_no_picture():
    (times,) = drawn([constructed("nccl", 1)], Hang(timeout_s=600, bytes_high=4))
    assert "measures no link" in times.title
    assert plots.sweep_pictures([], None) == []
