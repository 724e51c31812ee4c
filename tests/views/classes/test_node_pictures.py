"""The pictures of memory, network and gpu, drawn from saved JSON. GPU figures are constructed."""

import faultbook
import pytest
from constructed_gpus import GIB, card, checks, eight_with_faults, installed
from faultbook.children import Reading
from faultbook.classes.gpu import plots as gpu_view
from faultbook.classes.memory import checks as memory
from faultbook.classes.memory import plots as memory_view
from faultbook.classes.network import checks as network
from faultbook.records.checks import Checks
from faultbook.records.stored import from_dict
from faultbook.views import checks as checks_view
from faultbook.views import text
from faultbook.views.blocks import Picture
from faultbook.views.figures import png
from faultbook.workers import memory as memory_worker
from faultbook.workers import network as network_worker


@pytest.fixture(autouse=True)
def every_gpu_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def drawn(blocks):
    pictures = [block for block in blocks if isinstance(block, Picture)]
    assert all(png(picture).startswith(b"\x89PNG") and "Healthy" in picture.caption for picture in pictures)
    return [picture.title for picture in pictures]


def from_saved(name, found):
    return checks_view.pictures(from_dict(Checks(checks=list(found), probe=name).to_dict(), "saved"))


def test_eight_gpus():
    blocks = from_saved("gpu", eight_with_faults().values())
    assert drawn(blocks) == [
        "A check failed on GPUs 1, 3, 6; a warning on GPU 5",
        "28 of 28 pairs of GPUs can read each other's memory",
        "GPUs 1, 5 stood out under load",
    ]
    assert "Double-bit ECC error. Drain the node and reset the GPU;" in text.render(blocks, 200)


def test_no_gpu_draws_nothing():
    assert from_saved("gpu", checks([]).values()) == []


def test_memory():
    with installed([card(), card(used=9 * GIB, processes=[(41, 8 * GIB)])]):
        reading = Reading(host="constructed", readings=memory_worker.read())
    titles = drawn(from_saved("memory", memory.judge(reading, {"ranks": 4096, "model_bytes": 810 * GIB})))
    assert titles[1:] == [
        "Loading 810 GiB on 4,096 ranks at once does not fit",
        "GPU 1 is the fullest, with 9 GiB in use",
    ]


def test_network():
    attempt = {"address": "10.0.0.9", "outcome": "dropped", "error": "", "seconds": 3.0, "source": "10.0.0.1"}
    port = {"device": "mlx5_0", "port": "1", "physical_state": "LinkUp", "link_layer": "InfiniBand", "gbit_per_s": 200}
    found = network_worker.read(None, 29500, 29500) | {
        "master": {
            "name": "head",
            "addresses": ["10.0.0.9"],
            "ours": [],
            "error": "",
            "port": 1,
            "attempts": [attempt],
        },
        "interfaces": [{"name": f"eth{at}", "address": f"10.0.{at}.1", "running": True} for at in range(200)],
        "rdma_ports": [{**port, "state": "ACTIVE"}, {**port, "device": "mlx5_1", "state": "INIT"}],
        "verbs": {"loads": True, "opens": True, "devices": None},
        "settings": {"GLOO_SOCKET_IFNAME": "eth150"},
    }
    assert drawn(from_saved("network", network.judge(Reading(host="constructed", readings=found), {}))) == [
        "Packets to the master get no reply (head)",
        "NCCL would use eth0, and Gloo would use eth150",
        "NCCL would use 1 of 2 RDMA ports",
    ]


def test_an_out_of_memory_message_from_a_log():
    diagnosis = faultbook.triage(
        text="[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total "
        "capacity of 40.00 GiB of which 1.00 GiB is free. Of the allocated memory 28.00 GiB is allocated by PyTorch, "
        "and 10.00 GiB is reserved by PyTorch but unallocated.\n"
    )
    assert drawn(memory_view.from_log(diagnosis))[0].startswith("Fragmentation: 10 GiB")
    assert gpu_view.from_log(diagnosis) == []


def test_xids_from_a_log():
    diagnosis = faultbook.triage(text="[9.1] NVRM: Xid (PCI:0000:5e:00): 79, pid=1, GPU has fallen off the bus.\n")
    assert "Drain and reboot" in text.render(gpu_view.from_log(diagnosis), 200)
    assert memory_view.from_log(diagnosis) == []
