"""On constructed cards: see constructed_gpus.py."""

import os
from unittest import mock

import pynvml
import pytest
from constructed_gpus import GIB, LOST, NO_PERMISSION, card, installed
from faultbook.workers import devices


@pytest.fixture(autouse=True)
def every_gpu_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


def idle(cards):
    with installed(cards):
        found = devices.idle_gpus()
    return [(gpu["ordinal"], gpu["index"]) for gpu in found["idle"]], found["why"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, ([0, 1, 2], "")),
        ("", ([], "")),
        ("2, 0", ([2, 0], "")),
        ("0,7,1", ([0], "7")),
        ("0,-1,1", ([0], "-1")),
        ("1,1", ([], "1")),
        ("GPU-c,GPU-aa", ([2, 0], "")),
        ("GPU-a", ([], "GPU-a")),
    ],
)
def test_cuda_visible_devices(setting, expected):
    gpus = [{"index": index, "uuid": uuid, "error": None} for index, uuid in enumerate(("GPU-aa", "GPU-ab", "GPU-cc"))]
    assert devices.visible(gpus, setting) == expected


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (card(processes=[(7, GIB)]), "GPU 0 is in use by process 7"),
        (card(used=GIB), "GPU 0 has 1,024 MiB in use"),
        (card(MigMode=(1, 1)), "GPU 0 is split by MIG"),
        (card(ComputeMode=2), "GPU 0 is in the compute mode Prohibited"),
    ],
)
def test_a_gpu_in_use_is_left_out_with_the_reason(other, why):
    assert idle([other, card()]) == ([(1, 1)], why)


def test_ordinals_follow_the_setting(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    assert idle([card(used=GIB), card(), card()]) == ([(0, 2), (1, 1)], "")


@pytest.mark.parametrize("setting", [None, "0,1,2", "GPU-00000000,GPU-10000000,GPU-20000000"])
@pytest.mark.parametrize("lost", [card(error=LOST), card(error=999), card(fails={"Temperature": LOST})])
def test_the_cards_beside_a_lost_one_are_offered_and_it_is_hidden_from_cuda(setting, lost):
    with (
        mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": setting} if setting else {}),
        installed([card(), lost, card()]),
    ):
        found = devices.use_idle_gpus()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-00000000,GPU-20000000"
    assert [(gpu["ordinal"], gpu["index"]) for gpu in found["idle"]] == [(0, 0), (1, 2)]
    assert found["why"].startswith("GPU 1 is lost")


def test_no_ordinal_is_offered_that_could_be_a_busy_card(monkeypatch):
    other = card(Name=b"Another", used=GIB)
    assert idle([card(), other])[0] == []
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert idle([card(), other])[0] == [(0, 0)]


def test_a_card_that_the_job_may_not_open_has_no_ordinal():
    assert idle([card(error=NO_PERMISSION), card()]) == ([(0, 1)], "")


def test_bindings_that_are_too_old_are_named(monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlMemory_v2")
    assert "old `pynvml`" in idle([card()])[1]


def test_a_driver_that_does_not_start_is_a_reason_and_no_exception():
    with installed([], start=18):
        assert "mismatch" in devices.idle_gpus()["why"]
