import resource
import subprocess
import sys

import faultbook
import pytest
from faultbook.children import Reading
from faultbook.classes.fds import checks as fds
from leftovers import interrupted, processes_using
from support import assert_refused, checks_of, cli, confined, unavailable

DUPLICATE = "bad value(s) in fds_to_keep"


@pytest.fixture
def folders(tmp_path):
    """What the probe sees as /dev/shm and as TMPDIR. The second is too long a place for a Unix socket."""
    made = tmp_path / "shm", tmp_path / ("t" * 110)
    for folder in made:
        folder.mkdir()
    return made


def assert_nothing_left(folders):
    assert processes_using(folders[1]) == []
    assert [path for folder in folders for path in folder.iterdir()] == []


def spawn_under(ulimit, folders, *arguments):
    prefix = confined(f"mount --bind {folders[0]} /dev/shm; ulimit {ulimit}")
    done = cli("probe", "fds", "--json", *arguments, prefix=prefix, env={"TMPDIR": folders[1], "LEFTOVERS": folders[1]})
    assert_nothing_left(folders)
    return done.returncode, checks_of(done)["fd.spawn"]


def test_300_tensors_fail_under_128_and_file_system_cures_it(folders):
    status, check = spawn_under("-n 128", folders, "--tensors", 300, "--children", 1)
    measured = check["measured"]
    assert (status, check["status"], measured["limit"]) == (1, "fail", 128)
    assert 126 <= measured["peak"] <= 128 and "Too many open files" in check["summary"]
    assert measured["strategies"]["file_system"]["error"] == ""
    assert "nofile=4096:4096" in check["fixes"][0]["code"]  # `ulimit -n` lowered the hard limit too
    assert [(trial["limit"], trial["error"]) for trial in measured["duplicate"]] == [(64, DUPLICATE), (128, DUPLICATE)]


def test_300_tensors_pass_under_4096_and_a_duplicate_fails_all_the_same(folders):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        unavailable("the hard limit of descriptors is under 4096")
    status, check = spawn_under("-n 4096", folders)
    measured = check["measured"]
    assert (status, check["status"], measured["limit"], measured["tensors"]) == (0, "pass", 4096, 300)
    counts = measured["strategies"]["file_descriptor"]["counts"]
    peaks = {name: max(count for _, count in samples) for name, samples in counts.items()}
    assert list(peaks) == ["parent", "child 0", "child 1"] and min(peaks.values()) > 300
    assert measured["peak"] == max(peaks.values()) < 340  # so the default also passes under the usual 1,024
    assert measured["strategies"]["file_system"]["peak"] < 40
    assert {trial["error"] for trial in measured["duplicate"]} == {DUPLICATE}


def test_an_interrupt_leaves_no_segment_and_no_manager_and_spares_anothers_file(folders):
    shm, tmpdir = folders

    def sharing_by_name():
        ours = [path.name for path in shm.iterdir()]
        if len(ours) > 50:
            (shm / f"torch_{ours[0].split('_')[1]}_1_0").touch()  # the same pid, in another container
        return len(ours) > 50

    prefix = confined(f"mount --bind {shm} /dev/shm")
    assert interrupted("probe", "fds", when=sharing_by_name, tmpdir=tmpdir, prefix=prefix) == 130
    (anothers,) = shm.iterdir()
    assert anothers.name.endswith("_1_0")
    anothers.unlink()
    assert_nothing_left(folders)


def test_it_does_not_fill_a_small_dev_shm():
    done = cli("probe", "fds", "--json", "--require", "fds", prefix=confined("mount -t tmpfs -o size=1m none /dev/shm"))
    check = checks_of(done)["fd.spawn"]
    assert (done.returncode, check["status"]) == (1, "not_measured") and "/dev/shm" in check["summary"]


def test_without_torch_nothing_is_measured(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (check,) = faultbook.probe("fds", python=tmp_path / "bin/python").checks
    assert check.status == "not_measured" and "has no torch" in check.summary


def test_a_nonsense_count_gets_one_line():
    assert_refused(cli("probe", "fds", "--tensors", 0), "tensors")


def judged(peak, error="", by_name_error=""):
    strategies = {"file_descriptor": {"peak": peak, "error": error}, "file_system": {"peak": 9, "error": by_name_error}}
    readings = {"limit": 1024, "hard_limit": 1 << 20, "strategies": strategies}
    return fds.judge(Reading(host="node7", readings=readings), {"tensors": 3000})[0]


def test_a_nearly_full_table_is_a_warning():
    assert [judged(peak).status for peak in (819, 820)] == ["pass", "warn"]


def test_the_limit_to_ask_for_covers_the_tensors_that_did_not_fit():
    assert judged(1024, "Too many open files (24)").fixes[0].code == "ulimit -n 8192"


def test_no_fix_is_offered_that_the_trials_rule_out():
    assert "ulimit" not in str(judged(12, "Read-only file system (30)").fixes)
    assert "file_system" not in str(judged(1024, "Too many open files (24)", "no manager").fixes)
