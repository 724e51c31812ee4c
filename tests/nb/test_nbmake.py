"""The notebooks as a user's CI runs them."""

import os
import subprocess
import sys

import msgspec
import pytest
from faultbook.classes import class_named
from faultbook.workbook import copy_workbook
from support import ROOT, with_shm

EXAMPLES = msgspec.toml.decode((ROOT / "data/examples.toml").read_bytes())["example"]


def nbmake(folder, *notebooks, prefix=(), **settings):
    copy_workbook(folder)
    environment = os.environ | {f"FAULTBOOK_{name.upper()}": str(value) for name, value in settings.items()}
    command = [*prefix, sys.executable, "-m", "pytest", "--nbmake", "--nbmake-timeout=300", *notebooks]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("size", "status"), [("64m", 1), ("8g", 0)])
def test_shared_memory_is_a_gate(tmp_path, size, status):
    done = nbmake(tmp_path, class_named("shm").notebook, prefix=with_shm(size), require="shm")
    assert done.returncode == status, done.stdout
    assert ("shm.capacity failed" in done.stdout) == bool(status)


def test_a_gpu_that_is_required_and_absent_fails_the_gate(tmp_path):
    done = nbmake(tmp_path, class_named("gpu").notebook, prefix=["env", "CUDA_VISIBLE_DEVICES="], require="gpu")
    assert done.returncode == 1
    assert "gpu is required, but" in done.stdout or "gpu.devices failed" in done.stdout


def test_preflight_fails_on_a_failed_check(tmp_path):
    done = nbmake(tmp_path, "08_preflight.ipynb", results=ROOT / "data/results/preflight_four_nodes.json")
    assert done.returncode == 1
    assert "collective.links failed on node2" in done.stdout


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e["founding"]], ids=lambda example: example["name"])
def test_a_founding_incident_goes_from_its_log_to_a_postmortem(tmp_path, example):
    first = nbmake(tmp_path, "00_triage.ipynb", logs=ROOT / "data" / example["path"])
    assert first.returncode == 0, first.stdout
    rest = nbmake(tmp_path, class_named(example["class"]).notebook, "09_postmortem.ipynb", postmortem="postmortem.html")
    assert rest.returncode == 0, rest.stdout
    page = (tmp_path / "postmortem.html").read_text()
    assert f"({example['cause']})" in page
    assert f"{example['class']} on " in page  # the probe
    assert "and the fix cured it" in page  # the drill
    assert "data:image/png" in page
