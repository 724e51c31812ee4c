"""`--on-stall`, `--kill-after` and `--trace`, on jobs that need no torch."""

import os
import shlex
import subprocess
import sys
import textwrap

import faultbook
import psutil
from faultbook.inputs.watch_record import read_record
from faultbook.live import stack_dump
from support import assert_refused, cli
from watching import run_watched, running, until, watch_command


def test_the_command_runs_once_for_each_stall_and_knows_the_record(tmp_path):
    calls = tmp_path / "calls"
    command = f'echo "$FAULTBOOK_RECORD" >>{shlex.quote(str(calls))}; echo noise; exit 9'
    job = ["sh", "-c", "read a; echo one; read b; echo two"]
    with running(watch_command(tmp_path / "run", job, "--stall", 0.5, "--on-stall", command)) as watcher:
        until(calls.exists)
        until(lambda: read_record(tmp_path / "run").stalls[0].looks == 3)
        assert len(calls.read_text().splitlines()) == 1
        os.write(watcher.stdin.fileno(), b"\n")
        until(lambda: len(calls.read_text().splitlines()) == 2)
        assert (watcher.communicate(b"\n", timeout=60)[0], watcher.returncode) == (b"one\ntwo\n", 0)
    assert calls.read_text() == f"{tmp_path / 'run'}\n" * 2


def test_kill_after_saves_the_stacks_ends_every_process_and_exits_with_124(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
            import signal, subprocess, sys, time
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
            time.sleep(600)
        """)
    )
    done = run_watched(tmp_path / "run", [sys.executable, "-S", script], "--kill-after", 2, "--stall", 0)
    assert done.returncode == 124
    assert not psutil.pid_exists(pid := int(done.stdout)) or psutil.Process(pid).status() == "zombie"
    (found,) = faultbook.triage(tmp_path / "run").findings
    assert (found.cause, found.code[0].line) == ("job.stalled", 5)


def test_a_job_that_keeps_printing_is_not_killed(tmp_path):
    job = ["sh", "-c", "for step in $(seq 30); do echo $step; sleep 0.1; done"]
    assert run_watched(tmp_path, job, "--kill-after", 2).returncode == 0


def test_options_that_could_never_act_are_refused(tmp_path):
    assert_refused(cli("watch", "--stall", 0, "--on-stall", "true", "true", cwd=tmp_path), "--on-stall")
    assert_refused(cli("watch", "--kill-after", "-1", "true", cwd=tmp_path), "--kill-after")
    assert not os.listdir(tmp_path)


def test_trace_keeps_the_sites_own_sitecustomize_and_leaves_no_mark(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'the site'")
    source = """
        import os, signal, sitecustomize, sys, threading
        if not os.fork():
            sys.exit()
        print(sitecustomize.MARK, sys.path, threading.active_count(), signal.pthread_sigmask(0, []), os.wait()[1])
    """
    job, env = [sys.executable, "-c", textwrap.dedent(source)], os.environ | {"PYTHONPATH": str(tmp_path)}
    traced = run_watched(tmp_path / "run", job, "--trace", env=env)
    assert (traced.stdout, traced.stderr) == (subprocess.check_output(job, env=env), b"")


def test_trace_gives_stacks_without_ptrace(tmp_path, monkeypatch):
    monkeypatch.setattr(stack_dump, "_main_thread", lambda *_: stack_dump.REFUSED)
    job = [sys.executable, "-c", "def wait_here(): print('ready', flush=True); input()\nwait_here()"]
    with running(watch_command(tmp_path, job, "--trace")) as watcher:
        watcher.stdout.readline()
        pid = until(lambda: read_record(tmp_path).pid)
        assert until(lambda: stack_dump.take_stacks(pid).groups)[0].frames[0].name == "wait_here"


def test_a_traced_job_does_not_notice_that_its_record_is_gone(tmp_path):
    job = [sys.executable, "-c", f"import shutil, time; shutil.rmtree({str(tmp_path)!r}, True); time.sleep(1)"]
    done = run_watched(tmp_path, job, "--trace")
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_job_is_not_killed_for_the_silence_of_its_buffer(tmp_path):
    script = "import time\nfor step in range(60):\n    print('step', step)\n    time.sleep(0.1)"
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    assert run_watched(tmp_path, [sys.executable, "-c", script], "--kill-after", 4, env=buffered).returncode == 0
