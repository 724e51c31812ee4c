"""In private network namespaces, so that every packet stays inside them."""

import json
import os
import shlex
import subprocess
import sys

import faultbook
import pytest
from faultbook.classes.network import checks as network
from support import FAULTBOOK, assert_refused, checks_of, cli, confined

# eth0 leads to `far`, which has no address. Frames for 10.9.0.2 go to nobody, so they are dropped without a word.
NODE = """
ip link set lo up
ip link add docker0 type veth peer name inner; ip address add 172.17.0.1/16 dev docker0
ip link add eth0 type veth peer name far; ip address add 10.9.0.1/24 dev eth0
ip link add eth1 type veth peer name far1; ip address add 10.8.0.1/24 dev eth1
for link in docker0 inner eth0 far eth1 far1; do ip link set $link up; done
ip neighbour add 10.9.0.2 lladdr 02:00:00:00:00:99 dev eth0
until ip link show eth1 | grep -q 'state UP'; do sleep 0.02; done
hostname node1
"""
LISTEN = "import socket, time; s = socket.create_server(('', 29500)); print(flush=True); time.sleep(120)"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "GLOO_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def node(tmp_path):
    def prefix(hosts="10.9.0.1 node1", more=""):
        files = {"hosts": hosts, "resolv.conf": "nameserver 127.0.0.1", "nsswitch.conf": "hosts: files dns"}
        for name, text in files.items():
            (tmp_path / name).write_text(f"{text}\n")
        binds = "".join(f"mount --bind {tmp_path / name} /etc/{name}\n" for name in files)
        return confined(NODE + binds + more, flags="nu")

    return prefix


def probe(prefix, **options):
    checks = faultbook.probe("network", launcher=shlex.join(prefix), **options).checks
    return {check.id.removeprefix("network."): check for check in checks}


def faults(found):
    return {name: check.status for name, check in found.items() if check.status in ("warn", "fail")}


def test_a_healthy_node_passes_a_gate(node):
    done = cli("probe", "network", "--json", "--require", "network", prefix=node())
    found = checks_of(done)
    assert done.returncode == 0
    assert [found[f"network.{name}_interface"]["measured"]["interface"] for name in ("nccl", "gloo")] == ["eth0"] * 2
    assert found["network.hostname"]["status"] == found["network.port"]["status"] == "pass"


@pytest.mark.parametrize(("master", "opened"), [((), 0), (("--master", "10.9.0.1:1"), 1)])
def test_it_contacts_nothing_else_not_even_a_name_server(node, master, opened):
    command = shlex.join([*FAULTBOOK, "probe", "network", *master])
    script = f"MASTER_ADDR=10.9.0.2 {command} > /dev/null; cat /proc/net/snmp"
    lines = subprocess.run([*node(hosts=""), "sh", "-c", script], capture_output=True, text=True).stdout.splitlines()
    counts = {
        f"{names.split()[0]}{name}": count
        for names, values in zip(lines[::2], lines[1::2], strict=True)
        for name, count in zip(names.split(), values.split(), strict=True)
    }
    assert (counts["Tcp:ActiveOpens"], counts["Udp:OutDatagrams"]) == (str(opened), "0")


def test_the_master_is_never_taken_from_a_log():
    assert [option.fact for option in network.OPTIONS if option.name == "master"] == [""]


@pytest.mark.parametrize(
    ("master", "outcome", "status"),
    [
        ("node1:1234", "refused", "warn"),
        ("[::1]:1234", "refused", "warn"),
        ("10.9.0.2", "dropped", "fail"),
        ("10.7.0.1", "unreachable", "fail"),
    ],
)
def test_a_master_that_does_not_answer(node, master, outcome, status):
    found = probe(node(), master=master)
    assert faults(found) == {"master": status}
    assert found["master"].measured["outcome"] == outcome


def test_a_master_that_does_not_resolve(node):
    found = probe(node(), master="nowhere.invalid")
    assert faults(found) == {"resolve": "fail"}
    assert found["master"].status == "not_measured"


def test_a_held_port_names_its_holder(node):
    with subprocess.Popen([*node(), sys.executable, "-c", LISTEN], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            user = [] if os.geteuid() == 0 else ["-U", "--preserve-credentials"]
            inside = ["nsenter", "-t", str(holder.pid), "-n", "-m", "-u", *user]
            found, named = probe(inside, master="node1"), probe(inside, master="10.7.0.1:1234", port=29500)
        finally:
            holder.kill()
    assert found["master"].measured["outcome"] == "answered"
    assert faults(found) == {"port": "warn"}
    assert found["port"].measured["holder"]["pid"] == holder.pid
    assert (named["port"].status, named["master"].measured["port"]) == ("fail", 1234)


HOLD_AND_RUN = (
    "import os, socket, subprocess, sys; s = socket.create_server(('', 29500));"
    "subprocess.run(sys.argv[2:], env=os.environ | dict.fromkeys(sys.argv[1].split(), '29500'))"
)


def test_a_port_held_by_our_own_launcher_is_no_fault(node):
    found = probe([*node(), sys.executable, "-c", HOLD_AND_RUN, "TORCHELASTIC_RUN_ID"], master="node1")
    assert (faults(found), found["port"].measured["holder"]["launched_us"]) == ({}, True)


def test_a_port_held_by_the_notebooks_own_kernel_fails(node):
    found = probe([*node(), sys.executable, "-c", HOLD_AND_RUN, "MASTER_PORT RANK"])
    assert faults(found) == {"port": "fail"}
    assert "destroy_process_group" in found["port"].fixes[0].code


def test_a_port_is_not_free_because_the_kernels_tables_are_hidden(node):
    assert probe(node(more="mount -t tmpfs none /proc"))["port"].status == "not_measured"


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: The server socket has failed to listen on any local network address. port: 12355, useIpv6: 0, "
        "code: -98, name: EADDRINUSE, message: address already in use",
        "RuntimeError: The server socket has failed to listen on any local network address. The server socket has "
        "failed to bind to [::]:12355 (errno: 98 - Address already in use).",
    ],
)
def test_the_port_is_the_one_that_the_log_names(line):
    assert network.values_from_log(faultbook.triage(text=f"{line}\n")) == {"port": 12355}


def test_a_host_name_that_resolves_to_loopback(node):
    found = probe(node(hosts="127.0.1.1 node1"))
    assert faults(found) == {"hostname": "warn", "gloo_interface": "warn"}
    assert found["hostname"].fixes[0].code == "10.9.0.1 node1"
    assert found["gloo_interface"].fixes[0].code == "export GLOO_SOCKET_IFNAME=eth0"


def test_interfaces_that_do_not_exist(node, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "bond0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth")  # a prefix is enough for NCCL alone
    found = probe(node())
    assert faults(found) == {"nccl_interface": "fail", "gloo_interface": "fail"}
    assert found["nccl_interface"].fixes[0].code == "export NCCL_SOCKET_IFNAME==eth0"


def test_nccl_reads_its_file_and_the_environment_wins(node, monkeypatch, tmp_path):
    (tmp_path / "nccl.conf").write_text("# site\nNCCL_SOCKET_IFNAME=eth1\nNCCL_DEBUG=WARN\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_UPLOAD_TOKEN", "hunter2")
    monkeypatch.setenv("TORCH_NCCL_ENCRYPTION_PSK", "hunter2")
    monkeypatch.setenv("ELSEWHERE", "hunter2")
    found = probe(node())
    assert found["nccl_interface"].measured["interface"] == "eth1"
    assert found["environment"].measured["variables"]["NCCL_DEBUG"] == "INFO"
    assert "hunter2" not in repr(found)


def test_a_container_with_only_loopback_does_not_fail():
    assert "fail" not in faults(probe(confined("ip link set lo up", flags="n"))).values()


GLOO = """
import json, os, psutil, socket, torch.distributed as dist, faultbook
pairs = []
for name, setting in (("node1", ""), ("loop", ""), ("foreign", ""), ("node1", "eth1")):
    socket.sethostname(name)
    os.environ["GLOO_SOCKET_IFNAME"] = setting
    said = next(c for c in faultbook.probe("network").checks if c.id == "network.gloo_interface")
    listening = lambda: {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    before = listening()
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    pairs.append([said.measured["address"], *{address.ip for address in listening() - before}])
print(json.dumps(pairs))
"""


def test_real_gloo_listens_where_the_probe_says(node):
    prefix = node(hosts="10.9.0.1 node1\n127.0.1.1 loop\n10.9.0.77 foreign")
    done = subprocess.run([*prefix, sys.executable, "-c", GLOO], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[address] * 2 for address in ("10.9.0.1", "127.0.1.1", "127.0.0.1", "10.8.0.1")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n1", ("n1", 29500)),
        ("tcp://n-1.a:80", ("n-1.a", 80)),
        ("[fd00::1]:5", ("fd00::1", 5)),
        ("fd00::1", ("fd00::1", 29500)),
    ],
)
def test_forms_of_the_master(text, expected):
    assert network.endpoint(text) == expected


@pytest.mark.parametrize("text", ["n1:0", "n1:65536", "n1:port", ":80", "a b", "http://n1/x", "n1;ls"])
def test_a_bad_master_is_refused(text):
    with pytest.raises(faultbook.FaultbookError, match="HOST:PORT"):
        network.endpoint(text)


def test_the_command_refuses_it_in_a_line(node):
    assert_refused(cli("probe", "network", "--master", "n1:port", prefix=node()), "n1:port")
