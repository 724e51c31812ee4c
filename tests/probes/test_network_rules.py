"""NCCL's rules for interfaces, RDMA ports and variables, on constructed readings."""

import pytest
from faultbook.classes.network import interfaces as network_interfaces
from faultbook.classes.network import nccl_variables
from faultbook.classes.network import rdma as network_rdma
from faultbook.workers.network import rdma_ports


def interfaces(*names):
    addresses = {"lo": "127.0.0.1", "usb0": "169.254.0.2", "six": "fd00::1"}
    return [
        {"name": name.rstrip("!"), "address": addresses.get(name, f"10.{at}.0.1"), "running": not name.endswith("!")}
        for at, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("names", "setting", "version", "chosen"),
    [
        (("lo", "docker0", "eth0", "ib0"), "", None, "ib0"),
        (("lo", "docker0", "eth0"), "", None, "eth0"),
        (("lo", "docker0"), "", None, "docker0"),
        (("lo", "eth0!", "eth1"), "", (2, 27), "eth0"),
        (("lo", "eth0!", "eth1"), "", (2, 28), "eth1"),
        (("lo", "virbr0", "eth0"), "", (2, 27), "virbr0"),
        (("lo", "virbr0"), "", (2, 28), "lo"),
        (("lo", "eth10", "eth1"), "eth1", None, "eth10"),
        (("lo", "eth10", "eth1"), "=eth1", None, "eth1"),
        (("lo", "eth0", "ib0"), "ib0,eth0", None, "eth0"),  # the machine's order, not the list's
        (("lo", "docker0", "eth0"), "^docker", None, "lo"),
        (("lo", "eth1", "eth10"), "^=lo,eth1", None, "eth10"),
        (("lo", "eth0"), "x", None, "eth0"),  # one character is ignored
    ],
)
def test_the_interface_that_nccl_picks(names, setting, version, chosen):
    assert (
        network_interfaces.nccl_choice(interfaces(*names), {"NCCL_SOCKET_IFNAME": setting}, version)["name"] == chosen
    )


def test_the_address_family():
    chosen = network_interfaces.nccl_choice(interfaces("eth0", "six"), {"NCCL_SOCKET_FAMILY": "AF_INET6"}, None)
    assert chosen["name"] == "six"


@pytest.mark.parametrize(
    ("first", "setting", "status"),
    [("usb0", "", "warn"), ("br-1f", "", "warn"), ("lo", "lo", "fail"), ("ib0", "", "pass")],
)
def test_the_fix_names_the_way_to_the_master(first, setting, status):
    master = {"ours": [], "attempts": [{"source": "10.2.0.1"}]}
    verdict = network_interfaces.nccl(interfaces(first, "eth0", "eth1"), {"NCCL_SOCKET_IFNAME": setting}, master, None)
    assert verdict.status == status
    assert [fix.code for fix in verdict.fixes] == ["export NCCL_SOCKET_IFNAME==eth1"] * (status != "pass")


UP = ("4: ACTIVE", "5: LinkUp", "400 Gb/sec (4X NDR)", "InfiniBand")
SLOW = ("4: ACTIVE", "5: LinkUp", "100 Gb/sec (1X NDR)", "InfiniBand")
UNCABLED = ("1: DOWN", "3: Disabled", "10 Gb/sec (4X SDR)", "InfiniBand")
ETHERNET = ("4: ACTIVE", "5: LinkUp", "200 Gb/sec (2X NDR)", "Ethernet")
EFA = ("4: ACTIVE", "5: LinkUp", "100 Gb/sec (4X EDR)", "Unknown")
UNREADABLE = ("", "", "", "")
UNMANAGED = ("2: INIT", "5: LinkUp", "400 Gb/sec (4X NDR)", "InfiniBand")


@pytest.fixture
def machine(tmp_path):
    def build(ports, settings=None, **changes):
        for at, texts in enumerate(ports):
            (folder := tmp_path / f"mlx5_{at}/ports/1").mkdir(parents=True, exist_ok=True)
            for name, text in zip(("state", "phys_state", "rate", "link_layer"), texts, strict=True):
                (folder / name).write_text(f"{text}\n")
        found = {"rdma_ports": rdma_ports(tmp_path), "settings": settings or {}, "net_plugin": "", "has_gpu": True}
        return found | {"verbs": {"loads": True, "opens": True, "devices": None} | changes.pop("verbs", {})} | changes

    return build


@pytest.mark.parametrize(
    ("ports", "settings", "status", "words"),
    [
        ([], {}, "not_measured", "no RDMA device"),
        ([UP, UP, UNCABLED], {}, "pass", "2 active ports at 400 Gbit/s InfiniBand; mlx5_2:1 is DOWN"),
        ([UP, SLOW], {}, "warn", "mlx5_1:1 at 100"),
        ([UP, SLOW], {"NCCL_IB_HCA": "^mlx5_1"}, "pass", "1 active port"),
        ([UP, UNMANAGED], {}, "warn", "INIT"),
        ([UNCABLED], {}, "warn", "TCP"),
        ([UP, UNCABLED], {"NCCL_IB_HCA": "=mlx5_0,mlx5_1"}, "fail", "asks for mlx5_1,"),
        ([UP], {"NCCL_IB_HCA": "mlx5_0:2"}, "fail", "mlx5_0:2"),
        ([UP], {"NCCL_IB_HCA": "^mlx5"}, "warn", "excludes"),
        ([UP], {"NCCL_IB_DISABLE": "1"}, "warn", "NCCL_IB_DISABLE"),
        ([UP], {"NCCL_IB_DISABLE": "true"}, "pass", "RDMA"),
        ([UP], {"NCCL_NET": "socket"}, "warn", "would use TCP"),
        ([UNCABLED], {"NCCL_NET": "Socket"}, "not_measured", "No RDMA port"),
        ([UNCABLED], {"NCCL_NET": "IB"}, "fail", "cannot start"),
        ([], {"NCCL_NET": "IB"}, "fail", "cannot start"),
        ([UP], {"NCCL_NET": "gIB"}, "not_measured", "plug-in `gIB`"),
        ([UP] * 8 + [ETHERNET], {}, "pass", "8 active ports at 400 Gbit/s InfiniBand"),
        ([SLOW, SLOW, SLOW, ETHERNET], {}, "warn", "unlike"),
        ([EFA], {}, "warn", "would use TCP"),
        ([UP, UNREADABLE], {}, "not_measured", "mlx5_1:1 cannot be read"),
        ([UNREADABLE], {}, "not_measured", "cannot be read"),
    ],
)
def test_rdma_ports(machine, ports, settings, status, words):
    verdict = network_rdma.ports(machine(ports, settings))
    assert (verdict.status, words in verdict.summary) == (status, True), verdict.summary


@pytest.mark.parametrize(
    ("verbs", "words"),
    [({"opens": False}, "/dev/infiniband"), ({"loads": False}, "`libibverbs` cannot"), ({"devices": []}, "provider")],
)
def test_a_container_that_cannot_use_its_ports_is_on_tcp_and_keeps_their_rate(machine, verbs, words):
    verdict = network_rdma.ports(machine([UP, UP, ETHERNET], verbs=verbs))
    assert (verdict.status, words in verdict.summary) == ("warn", True)
    assert [verdict.measured[key] for key in ("transport", "port_bytes_per_s", "ports_at_rate")] == ["sockets", 50e9, 2]
    assert not any(port["used"] for port in verdict.measured["ports"])


def test_ports_that_only_a_plugin_can_use(machine):
    verdict = network_rdma.ports(machine([EFA], net_plugin="libnccl-net.so"))
    assert (verdict.status, verdict.measured["transport"]) == ("not_measured", "plugin")


def test_nccl_comm_id_overrules_the_choice_of_interface():
    assert network_interfaces.nccl(interfaces("eth0"), {"NCCL_COMM_ID": "n1:5"}, None, None).status == "not_measured"


@pytest.mark.parametrize(
    ("ports", "limit", "exempt", "has_gpu", "status"),
    [
        ([UP], None, False, True, "pass"),
        ([UP], 65536, False, True, "fail"),
        ([UP], 65536, True, True, "pass"),
        ([UP], 65536, False, False, "warn"),
        ([UP], 1 << 30, False, True, "warn"),
        ([], 65536, False, True, "not_measured"),
    ],
)
def test_memlock(machine, ports, limit, exempt, has_gpu, status):
    memlock = {"limit_bytes": limit, "hard_limit_bytes": limit, "exempt": exempt}
    assert network_rdma.memlock(machine(ports, memlock=memlock, has_gpu=has_gpu)).status == status


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("NCCL_SOCKET_IFNAM", "`NCCL_SOCKET_IFNAME`"),
        ("NCCL_IB_DISABLED", "`NCCL_IB_DISABLE`"),
        ("NCCL_DEBGU", "`NCCL_DEBUG`"),
        ("NCLL_DEBUG", "`NCCL_DEBUG`"),
        ("nccl_debug", "`NCCL_DEBUG`"),
        ("TORCH_NCCL_DEBUG", "`NCCL_DEBUG`"),
        ("NCCL_HEARTBEAT_TIMEOUT_SEC", "`TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC`"),
        ("TORCH_NCCL_BLOCKING_WAITS", "`TORCH_NCCL_BLOCKING_WAIT`"),
        ("GLOO_SOCKET_IFNAMES", "`GLOO_SOCKET_IFNAME`"),
        ("NCCL_BLOCKING_WAIT", "deprecated"),
        ("NCCL_LL_THRESHOLD", "obsolete"),
        ("NCCL_WORK_FIFO_DEPTH", "obsolete"),
        ("NCCL_DISABLE_P2P", "`NCCL_P2P_DISABLE`"),
        ("NCCL_SOCKET_IF_NAME", "`NCCL_SOCKET_IFNAME`"),
        ("NCCL_OUR_OWN", "no variable of NCCL"),
        ("NCCL_TIMEOUT", "Neither NCCL nor torch"),
    ],
)
def test_variables_that_nothing_reads(name, words):
    verdict = nccl_variables.review({name: "1"}, (2, 27), (2, 8))
    assert (verdict.status, words in verdict.summary) == ("warn", True), verdict.summary


def test_variables_that_something_reads():
    names = "NCCL_P2P_DISABLE NCCL_NET_GDR_LEVEL NCCL_VERSION NCCL_FASTRAK_IFNAME TORCH_FR_BUFFER_SIZE"
    assert nccl_variables.review(dict.fromkeys(names.split(), "1"), (2, 27), (2, 8)).status == "pass"
    old = {"NCCL_BLOCKING_WAIT": "1", "NCCL_WORK_FIFO_DEPTH": "1"}
    assert nccl_variables.review(old, (2, 18), (2, 1)).status == nccl_variables.review(old, None, None).status == "pass"


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("NCCL_CUMEM_DISABLE", "1", "export NCCL_CUMEM_ENABLE=0; unset NCCL_CUMEM_DISABLE"),
        ("NCCL_IB_ENABLE", "1", "export NCCL_IB_DISABLE=0; unset NCCL_IB_ENABLE"),
        ("NCCL_ENABLE_P2P", "0", "export NCCL_P2P_DISABLE=1; unset NCCL_ENABLE_P2P"),
        ("NCCL_NVLS_DISABLED", "yes", ""),
        ("NCCL_NET_DISABLE", "1", ""),
        ("NCCL_IB_MIN_RETRY_CNT", "7", ""),
        ("NCCL_LL64_BUFFSIZE", "1", ""),
        ("NCCL_P2P_DISABLE", "true", ""),
    ],
)
def test_a_suggestion_keeps_the_meaning_or_is_not_made(name, value, code):
    verdict = nccl_variables.review({name: value}, (2, 27), (2, 8))
    assert (verdict.status, verdict.fixes[0].code) == ("warn", code)
