"""The messages are written in the formats of torch's allocators, with constructed figures."""

import re
import textwrap

import pytest
from faultbook.causes.catalogue import load_catalogue
from faultbook.classes.memory.gpu_oom import annotate, figures
from faultbook.records.base import Fix
from faultbook.records.diagnosis import Evidence
from hypothesis import given
from hypothesis import strategies as st

GIB = 1 << 30
PARTS = ("allocated", "unallocated", "other_processes", "overhead", "free")


def recent(asked="2.00", free="1.00", processes="", allocated="76.00", unallocated="0.50", allowed=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked} GiB. GPU 3 has a total capacity of "
        f"80.00 GiB of which {free} GiB is free. {processes}{allowed}Of the allocated memory {allocated} GiB is "
        f"allocated by PyTorch, and {unallocated} GiB is reserved by PyTorch but unallocated. If reserved but"
    )


OLD = (
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 3; 80.00 GiB total capacity; 60.00 GiB already allocated; "
    "1.00 GiB free; 78.00 GiB reserved in total by PyTorch) If reserved memory is >> allocated memory"
)
ASYNC = (
    "Allocation on device 3 would exceed allowed memory. (out of memory)\nCurrently allocated     : 78.00 GiB\n"
    "Requested               : 2.00 GiB\nDevice limit            : 80.00 GiB\nFree (according to CUDA): 0 bytes\n"
    "PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB"
)
OWN = "Including non-PyTorch memory, this process has 39.00 GiB memory in use. "
OTHER = "Process 7 has 40.00 GiB memory in use. "


def annotated(*lines):
    evidence = [Evidence("log", number, text) for number, text in enumerate(lines, 1)]
    finding = load_catalogue()["memory.gpu_oom"].finding("certain", "", evidence=evidence)
    annotate(finding)
    return finding


@pytest.mark.parametrize(
    ("message", "verdict", "fix"),
    [
        (recent(), "need", "batch"),
        (recent(asked="0.02", free="0.01", allocated="78.00", unallocated="0.90"), "need", "batch"),
        (recent(asked="30.00", allocated="66.00", unallocated="11.00"), "need", "batch"),
        (recent(allocated="60.00", unallocated="18.00"), "fragmentation", "expandable_segments:True"),
        (recent().replace("capacity", "capacty").replace("CUDA", "HIP"), "need", "batch"),
        (
            recent().replace(", and", ", with 9.00 GiB allocated in private pools (e.g., CUDA Graphs), and"),
            "need",
            "batch",
        ),
        (recent(processes=OTHER + OWN, allocated="37.00"), "outside", "nvidia-smi|other process|who else"),
        (recent(allocated="37.00"), "outside", "nvidia-smi|other process|who else"),
        (recent(asked="900.00"), "oversized", "shape"),
        (recent().replace("2.00 GiB", "more than 1EB memory"), "oversized", "shape"),
        (recent(free="39.00", allocated="39.00", allowed="40.00 GiB allowed; "), "capped", "memory_fraction"),
        (recent(free="39.00", allocated="39.00"), "unexplained", ""),
        (OLD, "fragmentation", "max_split_size_mb"),
        (
            OLD.replace("78.00 GiB reserved in total by PyTorch", "18.00 GiB cached"),
            "fragmentation",
            "max_split_size_mb",
        ),
        (ASYNC, "need", "batch"),
    ],
)
def test_each_wording_gets_its_verdict_and_fix(message, verdict, fix):
    finding = annotated(*message.splitlines())
    assert (finding.details["verdict"], finding.details["gpu"]) == (verdict, 3)
    assert sum(finding.details[f"{part}_bytes"] or 0 for part in PARTS) == pytest.approx(80 * GIB)
    assert re.search(fix, repr(finding.fixes[0]))
    assert finding.notes == [finding.details["reason"]]


def test_in_a_container_the_process_lists_itself_among_the_others():
    alone = figures(recent(processes="Process 9 has 79.00 GiB memory in use. "))
    shared = figures(recent(processes=f"{OTHER}Process 9 has 39.00 GiB memory in use. ", allocated="37.00"))
    assert (alone["other_processes_bytes"], shared["other_processes_bytes"]) == (0, 40 * GIB)


def test_a_wrapped_message_is_read_and_two_are_never_mixed():
    assert annotated(*textwrap.wrap(recent(), 70)).details == annotated(recent()).details
    cut = "CUDA out of memory. Tried to allocate 20.00 MiB. GPU "
    assert annotated(cut, recent()).details["requested_bytes"] == 2 * GIB
    assert annotated(cut).details == {}


def test_annotating_twice_changes_nothing():
    finding = annotated(OLD)
    annotate(finding)
    assert finding == annotated(OLD)


@given(st.lists(st.floats(0, 200).map("{:.2f}".format), min_size=4, max_size=4), st.integers(0, 400))
def test_any_figures_and_any_cut_give_no_negative_size(sizes, cut):
    details = annotated(recent(sizes[0], sizes[1], OTHER, sizes[2], sizes[3])[:cut]).details
    assert all((value or 0) >= 0 for key, value in details.items() if key.endswith("_bytes"))


def test_the_same_gigabytes_unused_are_fragmentation_on_any_card():
    message = recent(asked="0.50", free="0.10", allocated="132.00", unallocated="6.90").replace("80.00", "140.00")
    assert annotated(message).details["verdict"] == "fragmentation"


@given(st.floats(0.01, 20), st.floats(0, 20), st.floats(0, 30))
def test_nothing_that_the_figures_allow_is_ruled_out_and_neighbours_are_named(asked, unused, other):
    own = 79.9 - other
    processes = f"Process 7 has {other:.2f} GiB memory in use. {OWN.replace('39.00', f'{own:.2f}')}"
    details = annotated(recent(f"{asked:.2f}", "0.10", processes, f"{own - unused - 1:.2f}", f"{unused:.2f}")).details
    if details["unallocated_bytes"] >= details["requested_bytes"]:
        assert "not fragmentation" not in details["reason"]
    assert ("(process 7)" in details["reason"]) == bool(details["other_processes_bytes"])


def test_the_fix_is_found_by_its_id_whatever_its_words():
    finding = load_catalogue()["memory.gpu_oom"].finding(
        "certain", "", evidence=[Evidence("log", 1, recent(allocated="37.00"))]
    )
    finding.fixes = [Fix("Mentions nvidia-smi."), Fix("Ask the front desk.", id="other-processes")]
    annotate(finding)
    assert [fix.text for fix in finding.fixes] == ["Ask the front desk.", "Mentions nvidia-smi."]
