import errno
import os
import sys

import faultbook
import pytest
from faultbook.children import Reading
from faultbook.classes.storage import checks as storage
from faultbook.options import resolve
from fuse_model import mounted
from leftovers import interrupted, processes_using
from support import assert_refused, checks_of, cli, confined


def probe(path, prefix, *arguments):
    done = cli("probe", "storage", "--json", "--path", path, *arguments, prefix=prefix)
    return done.returncode, {key.removeprefix("storage."): check for key, check in checks_of(done).items()}


def on_tmpfs(folder, options, *arguments, then=":"):
    return probe(folder, confined(f"mount -t tmpfs -o {options} none {folder}; {then}"), *arguments)


def on_fuse(folder, *arguments, **behaviour):
    return probe(folder / "a mount", mounted(folder / "store", folder / "a mount", **behaviour), *arguments)


def having(status, checks):
    return [name for name, check in checks.items() if check["status"] == status]


def test_a_local_folder_passes_and_is_left_as_it_was(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    done = cli("probe", "storage", "--json", "--require", "storage", cwd=tmp_path)
    checks = checks_of(done)
    assert (done.returncode, {check["status"] for check in checks.values()}) == (0, {"pass"})
    assert checks["storage.mount"]["measured"]["path"] == str(tmp_path.resolve())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.pt", "weights")]


def test_a_read_only_mount_fails_write(tmp_path):
    status, checks = on_tmpfs(tmp_path, "ro")
    assert (status, having("fail", checks)) == (1, ["write"])
    assert checks["write"]["measured"] == {"call": "open", "errno": errno.EROFS, "errno_name": "EROFS"}
    assert "mounted read-only" in checks["mount"]["summary"]


@pytest.mark.parametrize(("options", "call"), [("size=4m", "write"), ("size=64m,nr_inodes=2", "open")])
def test_no_block_or_no_inode_fails_space(tmp_path, options, call):
    status, checks = on_tmpfs(tmp_path, options, then=f"fallocate -l 4M {tmp_path}/old")
    assert (status, having("fail", checks)) == (1, ["space", "write"])
    assert (checks["space"]["measured"]["errno"], checks["space"]["measured"]["call"]) == (errno.ENOSPC, call)


def test_a_checkpoint_is_held_against_the_space_and_timed_again_from_saved_results(tmp_path):
    prefix = confined(f"mount -t tmpfs -o size=32m none {tmp_path}")
    done = cli("probe", "storage", "--json", "--path", tmp_path, "--checkpoint-bytes", "1G", prefix=prefix)
    (tmp_path / "storage.json").write_text(done.stdout)
    checks = faultbook.load(tmp_path / "storage.json").checks
    assert [check.id for check in checks if check.status != "pass"] == ["storage.space"]
    assert checks[-1].measured["points"][-1]["bytes"] <= 8 << 20
    for size, status in ((20 << 20, "warn"), (33 << 20, "fail"), (16 << 20, "pass")):
        checks = storage.reconsider(checks, {"checkpoint_bytes": size})
        assert (checks[1].status, bool(checks[1].fixes)) == (status, status != "pass")
        assert checks[-1].measured["checkpoint_seconds"] == size / checks[-1].measured["bytes_per_s"]
    assert storage.reconsider(checks, {"checkpoint_bytes": None})[1].status == "pass"


@pytest.mark.parametrize("lose", [False, True])
def test_a_failure_at_close_is_blamed_on_close_alone(tmp_path, lose):
    status, checks = on_fuse(tmp_path, fail={"flush": "EIO"}, lose=lose)
    assert (status, having("fail", checks)) == (1, ["close"])
    assert checks["close"]["measured"] == {"call": "close", "errno": errno.EIO, "errno_name": "EIO"}
    assert "worked" not in checks["concurrent"]["summary"]
    assert not os.listdir(tmp_path / "store")


@pytest.mark.parametrize(
    ("behaviour", "names", "call", "number"),
    [
        ({"options": {"direct_io": True}}, ["mmap"], "mmap", errno.ENODEV),
        ({"fail": {"rename": "ENOSYS"}}, ["rename"], "rename", errno.ENOSYS),
        ({"fail": {"fsync": "EIO"}}, ["write", "mmap", "throughput"], "fsync", errno.EIO),
        ({"fail": {"flush": "EDQUOT"}}, ["space", "close"], "close", errno.EDQUOT),
        ({"die": True}, ["mount"], "stat", errno.ENOTCONN),
    ],
)
def test_the_call_and_its_errno_are_named(tmp_path, behaviour, names, call, number):
    status, checks = on_fuse(tmp_path, **behaviour)
    first = checks[names[0]]
    assert (status, having("fail", checks)) == (1, names)
    assert (first["measured"]["call"], first["measured"]["errno"]) == (call, number)
    assert f"{call} failed with {errno.errorcode[number]}" in first["summary"] and first["fixes"]


def test_one_host_never_clears_a_fuse_mount(tmp_path):
    status, checks = on_fuse(tmp_path, "--require", "storage")
    assert (status, having("fail", checks), having("not_measured", checks)) == (1, [], ["concurrent", "visibility"])
    assert "preflight with --path" in checks["concurrent"]["summary"]


def test_an_object_store_is_recognised_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "mount")
    prefix = mounted(tmp_path / "store", tmp_path / "mount", options={"fsname": "blobfuse2"})
    status, checks = probe(tmp_path / "link", prefix)
    assert (status, having("warn", checks), checks["space"]["status"]) == (0, ["mount"], "not_measured")
    assert "EIO from close" in checks["mount"]["measured"]["limits"][0]


def test_files_that_cannot_be_removed_are_small_and_named(tmp_path):
    _, checks = on_fuse(tmp_path, fail={"unlink": "EPERM"})
    left = list((tmp_path / "store").iterdir())
    assert checks["mount"]["status"] == "warn" and f"{left[0].stem}.*" in checks["mount"]["summary"]
    assert sum(path.stat().st_size for path in left) < 2 << 20


def test_a_dead_mount_gets_a_verdict_at_the_deadline(tmp_path):
    status, checks = on_fuse(tmp_path, "--deadline", 1, hang=["*"])
    assert (status, having("fail", checks), having("pass", checks)) == (1, ["mount"], [])
    assert checks["mount"]["measured"]["hung"] and checks["mount"]["measured"]["type"] == "fuse"


def test_a_call_that_not_even_sigkill_ends_gets_one_too(tmp_path):
    status, checks = on_fuse(tmp_path, "--deadline", 4, hang=["flush"])
    assert (status, having("fail", checks)) == (1, ["close"])
    assert checks["close"]["measured"] == {"call": "close", "hung": True}


def test_an_interrupt_leaves_no_process_and_no_file(tmp_path):
    folder, tmpdir = tmp_path / "checkpoints", tmp_path / "tmp"
    folder.mkdir(), tmpdir.mkdir()
    assert interrupted("probe", "storage", "--path", folder, when=lambda: os.listdir(folder), tmpdir=tmpdir) == 130
    assert (os.listdir(folder), os.listdir(tmpdir), processes_using(tmpdir)) == ([], [], [])


@pytest.mark.parametrize("path", ["/no/such/folder", sys.executable])
def test_what_is_not_a_folder_gets_one_line(path):
    assert_refused(cli("probe", "storage", "--path", path), path, "not a folder")


def test_a_worker_that_did_not_finish_measured_nothing():
    checks = storage.judge(Reading(host="node7", problem="no answer"), resolve(storage.OPTIONS, {}))
    assert {(check.status, check.summary) for check in checks} == {("not_measured", "no answer")}


def test_locks_that_stay_on_one_host_are_a_warning():
    mount = {"point": "/scratch", "type": "lustre", "source": "mds@tcp:/scratch", "options": ["localflock"]}
    reading = Reading(host="node7", readings={"path": "/scratch", "mount": mount, "steps": {"mount": {}, "lock": {}}})
    checks = {check.id: check for check in storage.judge(reading, resolve(storage.OPTIONS, {}))}
    assert checks["storage.lock"].status == "warn"
