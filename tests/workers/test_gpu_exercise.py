"""The test's arithmetic and its isolation, on the CPU."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

# In a child, since a fork of the test runner would carry its threads' locks.
SCRIPT = """
import json, os, sys, time
from unittest import mock
from faultbook.workers import gpu_exercise as g

at_import, emitted = [], []
sys.addaudithook(
    lambda event, args: event == "import" and args[0] == "torch" and at_import.append(os.getenv("CUDA_VISIBLE_DEVICES"))
)
g.emit = lambda **message: emitted.append(message)
g.read([(0, "GPU-x"), (1, "GPU-y")], 60)

import torch

def fail(message):
    raise RuntimeError(message)

def outcomes(acts, patience_s):
    said = []
    g._exercise, g.emit = lambda _, index, uuid, say: acts[index](say), lambda **message: said.append(message)
    with mock.patch.object(torch.version, "cuda", "12.8"):
        g.read([(index, "GPU-x") for index in range(len(acts))], patience_s)
    return [message["exercise"].get("error") for message in said if "exercise" in message]

a, b = (torch.randint(-1, 2, (64, 64)).half() for _ in range(2))
spoilt = (a.float() @ b.float()).half()
spoilt[3, 5] += 1
print(json.dumps({
    "emitted": emitted,
    "spoilt": g.wrong_rows(torch, a, b, spoilt),
    "matmul": g.matmul(torch, "cpu", 64, 0),
    "copy": g.copy(torch, "cpu", 4096),
    "at_import": at_import[0],
    "outcomes": outcomes(
        [lambda _: fail(sys.argv[1]), lambda _: os._exit(3), lambda _: time.sleep(600), lambda say: say(copy={})], 3
    ),
}))
"""
# Written in torch's format.
NCCL_ERROR = f"""NCCL error in: ProcessGroupNCCL.cpp:1, unhandled system error
ncclSystemError: {"General advice. " * 30}
Last error:
Error while creating shared memory segment"""


@pytest.fixture(scope="module")
def found():
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, NCCL_ERROR]))


def test_right_numbers_pass_and_one_wrong_number_is_found(found):
    assert (found["matmul"]["wrong"], found["copy"]["wrong"], found["spoilt"]) == (0, 0, 1)


def test_a_test_that_raises_dies_or_hangs_costs_only_itself(found):
    raised, *others = found["outcomes"]
    assert raised.endswith("unhandled system error Error while creating shared memory segment")
    assert others == ["process 0 terminated with exit code 3", "no answer within 3 s", None]


def test_torch_is_imported_with_one_gpu_visible(found):
    assert found["at_import"] == "GPU-x"


def test_the_worker_tells_how_torch_was_built(found):
    message = found["emitted"][0]
    assert metadata.version("torch").startswith(message["build"]["torch"].partition("+")[0])
