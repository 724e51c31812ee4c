"""The bundled logs: triage gives each its cause and ranks."""

import faultbook
import msgspec
import pytest
from faultbook.classes import all_classes
from faultbook.files import bundled

DATA = bundled("data")
EXAMPLES = msgspec.toml.decode((DATA / "examples.toml").read_bytes())["example"]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["name"])
def test_triage_finds_the_cause_and_its_ranks(example):
    diagnosis = faultbook.triage(DATA / example["path"])
    expected = [] if example["cause"] == "none" else [(example["cause"], example["ranks"])]
    assert [(finding.cause, finding.ranks) for finding in diagnosis.findings[:1]] == expected
    assert not diagnosis.unread


def test_every_log_is_listed_with_its_origin():
    assert sorted(DATA / example["path"] for example in EXAMPLES) == sorted((DATA / "logs").iterdir())
    assert all(example["origin"].startswith(("Captured from ", "Written in the format of ")) for example in EXAMPLES)


def test_every_class_and_founding_incident_has_an_example():
    assert {example["class"] for example in EXAMPLES} == {*all_classes(), "running", "none"}
    founding = [example["cause"] for example in EXAMPLES if example["founding"]]
    assert founding == ["shm.exhausted", "fd.duplicate", "fd.duplicate", "collective.absent_rank", "storage.io_error"]
