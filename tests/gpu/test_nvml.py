"""The NVML and CUDA calls against a real driver, with nvidia-smi as the witness. Needs an idle, healthy NVIDIA GPU."""

import shutil
import subprocess
import sys

import faultbook
import pytest
from faultbook.workers import devices, gpu
from support import unavailable


@pytest.fixture(scope="module")
def found():
    if not shutil.which("nvidia-smi"):
        unavailable("needs nvidia-smi")
    survey = gpu.read(False)
    health = {each["index"]: each for each in survey["health"]}
    return survey | {"gpus": [card | health.get(card["index"], {}) for card in survey["cards"]]}


def smi(field):
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [None if "N/A" in line or "Not Supported" in line else line.strip() for line in lines]


@pytest.mark.parametrize(
    ("key", "field"),
    [
        ("uuid", "uuid"),
        ("name", "name"),
        ("pcie_max_width", "pcie.link.width.max"),
        ("pcie_max_generation", "pcie.link.gen.max"),
        ("ecc_uncorrected", "ecc.errors.uncorrected.volatile.total"),
        ("ecc_uncorrected_lifetime", "ecc.errors.uncorrected.aggregate.total"),
    ],
)
def test_readings_agree_with_nvidia_smi(found, key, field):
    assert [None if card[key] is None else str(card[key]) for card in devices.permitted(found["gpus"])] == smi(field)


def test_the_driver_and_the_bus_ids_that_xids_use(found):
    assert found["driver"] == smi("driver_version")[0]
    for card, bus in zip(devices.permitted(found["gpus"]), smi("pci.bus_id"), strict=True):
        assert card["bus"] in bus.lower()


def test_active_nvlinks_agree_with_nvidia_smi(found):
    status = subprocess.run(["nvidia-smi", "nvlink", "--status"], capture_output=True, text=True).stdout
    assert sum(card["nvlinks_active"] for card in devices.permitted(found["gpus"])) == status.count("GB/s")


def test_ordinals_and_peer_access_agree_with_torch(found, monkeypatch):
    monkeypatch.undo()  # the machine's own numbering, not a list of UUIDs
    idle = devices.idle_gpus()["idle"]
    a, b = idle[0], idle[-1]
    script = (
        f"import torch; print(torch.cuda.get_device_properties({a['ordinal']}).uuid, "
        f"torch.cuda.can_device_access_peer({a['ordinal']}, {b['ordinal']}))"
    )
    uuid, access = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert uuid in a["uuid"]
    assert access == str(found["gpus"][a["index"]]["p2p"][b["index"]] == 0)


def test_the_whole_probe_passes_a_gate():
    result = faultbook.probe("gpu")
    assert result.objections(["gpu"]) == []
    (matmul,) = (check for check in result.checks if check.id == "gpu.matmul")
    assert all(1e11 < row["matmul"]["flops"] < 1e16 for row in matmul.measured["gpus"])


def test_a_gpu_in_use_is_seen_and_left_alone(busy_gpu):
    assert devices.idle_gpus()["idle"] == []
    checks = {check.id: check for name in ("memory", "gpu") for check in faultbook.probe(name).checks}
    assert checks["memory.gpu"].measured["gpus"][0]["used_bytes"] >= 1 << 30
    assert checks["gpu.matmul"].status == "not_measured"
