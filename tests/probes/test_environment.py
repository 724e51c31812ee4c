"""The environment probe on real folders, programs, limits and variables."""

import subprocess
import sys

import faultbook
import pytest
from faultbook.classes.environment import checks
from faultbook.views import figures, results
from faultbook.views.blocks import Picture
from support import checks_of, cli, confined


@pytest.fixture
def job(tmp_path, monkeypatch):
    """An interpreter of its own, with a torch that says it is for CUDA 12.4."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "torch").mkdir()
    (site / "torch/__init__.py").write_text("raise ImportError('the probe must not import torch')")
    (site / "torch/version.py").write_text("__version__ = '2.5.1+cu124'\ncuda: Optional[str] = '12.4'\n")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))

    class Job:
        def install(self, name, version, *requires):
            (site / f"{name}-{version}.dist-info").mkdir()
            lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
            (site / f"{name}-{version}.dist-info/METADATA").write_text("\n".join(lines))

        def probe(self, **options):
            self.result = faultbook.probe("environment", python=tmp_path / "env/bin/python", **options)
            return {check.id.removeprefix("environment."): check for check in self.result.checks}

    Job().install("torch", "2.5.1+cu124")
    return Job()


def program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def test_requirements_are_judged_for_the_jobs_interpreter(job):
    job.install("torchaudio", "2.5.1", "torch==2.5.1", "colorama; sys_platform == 'win32'", "pytest; extra == 'test'")
    assert job.probe()["packages"].status == "pass"
    job.install("datasets", "3.0", "fsspec (>=2023)")
    assert job.probe()["packages"].status == "warn"
    job.install("torchvision", "0.19.0", "torch (==2.4.0)")
    found = job.probe()["packages"]
    assert found.status == "fail"
    assert found.summary.startswith("torchvision 0.19.0 needs torch==2.4.0, but 2.5.1+cu124 is installed.")
    assert found.fixes[0].code == "python -m pip install --upgrade torchvision torch==2.5.1+cu124"
    assert job.probe(lenient=True)["packages"].status == "warn"


@pytest.mark.parametrize(("version", "status"), [("12.4", "pass"), ("12.1", "warn"), ("11.8", "fail")])
def test_nvcc_against_torch(job, tmp_path, version, status):
    program(tmp_path / "CUDA_HOME/bin/nvcc", f"Cuda compilation tools, release {version}, V{version}.89")
    assert job.probe()["nvcc"].status == status


def test_a_missing_nvcc_is_no_pass_and_matters_to_deepspeed(job):
    assert job.probe()["nvcc"].status == "not_measured"
    job.install("deepspeed", "0.15.0")
    assert job.probe()["nvcc"].status == "warn"


@pytest.mark.parametrize(("gcc", "words"), [(14, "none after 13"), (7, "need 9"), (None, "does not run")])
def test_the_compiler_against_nvcc_and_torch(job, tmp_path, monkeypatch, gcc, words):
    header = tmp_path / "CUDA_HOME/include/crt/host_config.h"
    header.parent.mkdir(parents=True)
    header.write_text("#error -- unsupported GNU version! gcc versions later than 13 are not supported!")
    if gcc:
        program(tmp_path / "g++", f"#define __GNUC__ {gcc}")
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    found = job.probe()["compiler"]
    assert (found.status, words in found.summary) == ("fail", True)


def test_a_lock_is_stale_only_once_its_builder_has_gone(job, tmp_path):
    lock = tmp_path / "TORCH_EXTENSIONS_DIR/py311_cu124/fused_adam/lock"
    lock.parent.mkdir(parents=True)
    with lock.open("x"):  # as torch's FileBaton holds it
        assert job.probe()["locks"].status == "pass"
    found = job.probe()["locks"]
    assert (found.status, found.fixes[0].code) == ("fail", f"rm {lock}")
    assert lock.exists()


@pytest.mark.parametrize(("age_s", "status"), [(60, "warn"), (7200, "fail")])
def test_caches_on_a_network_mount(age_s, status):
    mountinfo = "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:50 / /home rw - nfs4 server:/home rw\n"
    path, lock = "/home/me/ext", {"path": "/home/me/ext/op/lock", "age_s": age_s, "held": False}
    cache = {"variable": "TORCH_EXTENSIONS_DIR", "path": path, "real_path": path, "problem": "", "writable": True}
    found = checks._caches([cache | {"locks": [lock]}], mountinfo)
    assert (found["environment.caches"].status, found["environment.locks"].status) == ("warn", status)
    assert found["environment.caches"].fixes[0].code.startswith("export TORCH_EXTENSIONS_DIR=/tmp/")


def test_a_cache_on_a_read_only_mount_fails(tmp_path):
    prefix = confined(f"mount -t tmpfs -o ro none {tmp_path}")
    done = cli("probe", "environment", "--json", prefix=prefix, env={"TRITON_CACHE_DIR": tmp_path / "triton"})
    assert (done.returncode, checks_of(done)["environment.caches"]["status"]) == (1, "fail")


def test_the_limit_on_threads_is_held_against_ranks_and_workers(job):
    limited = job.probe(launcher="prlimit --nproc=4000", ranks=64, workers=64)["threads"]
    assert limited.status == ("fail" if limited.measured["binds"] else "warn")
    assert (limited.measured["limit"], limited.measured["least"]) == (4000, 64 * 129)
    (picture,) = (block for block in results.blocks(job.result) if isinstance(block, Picture))
    assert figures.png(picture).startswith(b"\x89PNG")
    limited.measured |= {"used": 0, "binds": True}
    assert checks.reconsider([limited], {"ranks": 64, "workers": 64})[0].status == "fail"
    assert checks.reconsider([limited], {"ranks": 2, "workers": 2})[0].status == "pass"


SOUND = "RANK=9 LOCAL_RANK=1 WORLD_SIZE=16 MASTER_ADDR=node1 MASTER_PORT=29500 "
TORCHRUN = SOUND + "TORCHELASTIC_RUN_ID=x LOCAL_WORLD_SIZE=8 GROUP_WORLD_SIZE=2 SLURM_STEP_NUM_NODES=2 "


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ("", "not_measured", "No launcher"),
        (SOUND + "SLURM_NTASKS=16 SLURM_NNODES=2 SLURM_PROCID=9", "pass", "agree"),
        (SOUND + "SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_PROCID=1 MASTER_ADDR=fe80::1", "pass", "agree"),
        (TORCHRUN + "SLURM_STEP_NUM_TASKS=2", "pass", "agree"),
        (TORCHRUN + "SLURM_STEP_NUM_TASKS=16", "fail", "torchrun 16 times on 2 nodes"),
        (TORCHRUN + "MASTER_ADDR=127.0.0.1", "fail", "cannot reach"),
        (TORCHRUN + "CUDA_VISIBLE_DEVICES=0,1", "warn", "2 GPUs to 8"),
        (SOUND + "WORLD_SIZE=2", "fail", "RANK is 9, but WORLD_SIZE is only 2"),
        (SOUND + "MASTER_ADDR=node[1-2]", "fail", "not one host"),
        (SOUND + "MASTER_ADDR=$(hostname)", "fail", "not one host"),
        (SOUND + "MASTER_ADDR=$MASTER", "fail", "not one host"),
        ("WORLD_SIZE=0", "fail", "WORLD_SIZE is 0"),
        (SOUND + "MASTER_PORT=tcp://10.0.0.1:80", "fail", "not a number"),
        (SOUND + "SLURM_NTASKS=8 SLURM_NNODES=2", "fail", "Slurm starts 8 tasks"),
        (SOUND + "SLURM_NTASKS=16 SLURM_PROCID=3", "fail", "RANK is 9 in Slurm's task 3"),
        ("RANK=0 WORLD_SIZE=2", "fail", "not MASTER_ADDR or MASTER_PORT"),
    ],
)
def test_launcher_variables(variables, status, words):
    found = checks._launch(dict(pair.split("=", 1) for pair in variables.split()))
    assert (found.status, words in found.summary) == (status, True), found.summary


def test_the_variables_are_those_behind_the_launcher_and_no_others(job):
    found = job.probe(launcher="env RANK=4 WORLD_SIZE=4 HF_TOKEN=hf_secret")
    assert found["launch"].status == "fail"
    assert "hf_secret" not in job.result.to_json()


def test_a_requirement_that_cannot_be_read_is_not_called_met(job):
    job.install("extras", "1.0", "tqdm>=4.*; extra == 'bars'")
    assert job.probe()["packages"].status == "pass"
    job.install("old", "1.0", "torch>=1.9.*,<2")
    found = job.probe()["packages"]
    assert (found.status, "old needs torch>=1.9.*,<2" in found.summary) == ("not_measured", True)
