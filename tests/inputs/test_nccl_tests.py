"""The tables are written after the format strings of nccl-tests, with made-up figures."""

import gzip

import pytest
from faultbook import FaultbookError
from faultbook.inputs.nccl_tests import read_nccl_tests

DEVICES = "".join(f"#   Rank  {r} Pid  71{r} on      node1 device  {r} [0x07] A100\n" for r in range(4))
NEW_DEVICES = DEVICES.replace(" Pid", " Group  0 Pid")
END = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 7.5\n"
TIMES = "time   algbw   busbw"
TABLES = {
    "all_reduce before 2.13": f"{DEVICES}#  size  count  type  redop  {TIMES}  error  {TIMES}  error\n"
    "  1000000  250000  float  sum  100.0  10.00  15.00  2e-07  90.0  11.11  16.67  2e-07\n",
    "broadcast before 2.13": f"{DEVICES}#  size  count  type  root  {TIMES}  error  {TIMES}  error\n"
    "  1000000  250000  float  0  100.0  10.00  10.00  0e+00  90.0  11.11  11.11  0e+00\n",
    "reduce_scatter from 2.13": f"{NEW_DEVICES}#  size  count  type  redop  root  {TIMES} #wrong  {TIMES} #wrong\n"
    "  1000000  62500  float  sum  -1  100.0  10.00  7.50  N/A  90.0  11.11  8.33  N/A\n",
    "all_gather from 2.19": f"# Collective test starting: all_gather_perf\n{NEW_DEVICES}"
    "#  size  count  type  redop  root  cputime algbw busbw #wrong i_min i_max i_p99 i_cv%  timestamp\n"
    "node1:710:710 [0] NCCL INFO Connected all rings\n"
    "  0  0  float  none  -1  0.1  0.00  0.00  0  1 1 1 1  2026-01-01 10:00:00\n"
    "  1000000  62500  float  none  -1  100.0  10.00  7.50  0  99 101 101 1  2026-01-01 10:00:01\n"
    "  2000000  125000  float  none  -1  node1:710:710 [0] NCCL INFO interrupted here\n"
    "# Collective test concluded: all_gather_perf\n",
}


def read(tmp_path, text, name="out.txt"):
    (tmp_path / name).write_text(text)
    return read_nccl_tests(tmp_path / name)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("prefix", ["", "[1,0]<stdout>:", " 0: "])
def test_versions(tmp_path, name, prefix):
    (check,) = read(tmp_path, "".join(prefix + line for line in (TABLES[name] + END).splitlines(keepends=True)))
    (point,) = check.measured["points"]
    assert (check.id, check.host, check.status) == ("collective.bandwidth", "node1", "pass")
    assert (check.measured["backend"], check.measured["world_size"]) == ("nccl-tests", 4)
    assert (point["op"], point["bytes"], point["seconds"]) == (name.split()[0], 1000000, 1e-4)
    assert point["busbw_bytes_per_s"] == {"all_reduce": 15e9, "broadcast": 10e9}.get(point["op"], 7.5e9)


def test_several_runs_in_one_file(tmp_path):
    checks = read(tmp_path, "".join(TABLES.values()))
    assert [check.measured["points"][0]["op"] for check in checks] == [name.split()[0] for name in TABLES]


def test_an_ambiguous_table_is_named_by_its_file_or_not_at_all(tmp_path):
    table = f"{DEVICES}#  size  count  type  {TIMES}  error\n  1000000  62500  float  100.0  10.00  7.50  0e+00\n"
    assert read(tmp_path, table)[0].measured["points"][0]["op"] == "unnamed collective"
    assert read(tmp_path, table, "alltoall.txt")[0].measured["points"][0]["op"] == "all_to_all"


def test_a_rate_printed_as_zero_and_wrong_values(tmp_path):
    row = "  8  2  float  sum  20.0  0.00  0.00  0e+00  20.0  0.00  0.00  0e+00\n# Out of bounds values : 3 FAILED\n"
    (check,) = read(tmp_path, TABLES["all_reduce before 2.13"] + row)
    assert check.measured["points"][1]["busbw_bytes_per_s"] == pytest.approx(1.5 * 8 / 20e-6)
    assert check.status == "fail"


START = "# nThread 1 nGpus 1 minBytes 1000000 maxBytes 4000000 step: 2(factor) warmup iters: 5 iters: 20\n"
NEW = TABLES["reduce_scatter from 2.13"]
FAILURE = (
    "node1: Test NCCL failure common.cu:1005 'unhandled system error'\n .. node1 pid 7: Test failure common.cu:891\n"
)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (NEW + FAILURE, "fail", "after reduce_scatter of 977 KiB: Test NCCL failure"),
        (START + NEW_DEVICES + FAILURE, "fail", "before its first result"),
        (FAILURE, "fail", "unhandled system error"),
        (NEW + "mpirun noticed that process rank 1 on node node1 exited on signal 11\n", "fail", "signal 11"),
        (NEW.replace("8.33  N/A", "8.33  12"), "fail", "12 wrong values"),
        (NEW.replace("7.50  N/A", "7.50  2e+06") + END, "fail", "2,000,000 wrong values"),
        (NEW + END.replace(": 7.5", ": 7.5 FAILED"), "fail", "below the least"),
        (START + NEW, "fail", "short of 3.81 MiB"),
        (START + NEW_DEVICES, "fail", "no result"),
        (NEW, "warn", "closing lines are missing"),
        (NEW[NEW.index("#  size") :] + END + "srun: error: a later step failed\n", "pass", "did not check its results"),
        (NEW.replace(NEW_DEVICES, NEW_DEVICES.splitlines(keepends=True)[0]) + END, "not_measured", "no link"),
    ],
)
def test_a_run_that_crashed_or_went_wrong_does_not_pass(tmp_path, text, status, words):
    (check,) = read(tmp_path, text)
    assert check.status == status
    assert words in check.summary


def test_a_crash_spoils_its_own_run_only(tmp_path):
    checks = read(tmp_path, START + NEW + END + START + NEW_DEVICES + FAILURE + TABLES["all_gather from 2.19"] + END)
    assert [check.status for check in checks] == ["pass", "fail", "pass"]
    assert checks[2].measured["points"][0]["op"] == "all_gather"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("-1  100.0", "-1[1,0]<stdout>:  100.0").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: "".join(f"2026-01-01T10:00:00.1Z {line}\n" for line in text.splitlines()).encode(),
        lambda text: "".join(f"[pod/test-launcher/main] {line}\n" for line in text.splitlines()).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    clean = read(tmp_path, NEW + END)
    (tmp_path / "out.txt").write_bytes(saved(NEW + END))
    assert read_nccl_tests(tmp_path / "out.txt") == clean


def test_bad_input(tmp_path):
    with pytest.raises(FaultbookError, match="no nccl-tests table"):
        read(tmp_path, "step 1\n")
    with pytest.raises(FaultbookError, match="No such file"):
        read_nccl_tests(tmp_path / "gone")


def test_a_largest_row_that_cannot_be_read_is_no_pass(tmp_path):
    row = "  4194304  1048576  float  sum  100,0  10,00  15,00  2e-07  90,0  11,11  16,67  2e-07\n"
    (check,) = read(tmp_path, TABLES["all_reduce before 2.13"] + row + END)
    assert (check.status, "its row for 4 MiB could not be read" in check.summary) == ("warn", True)
