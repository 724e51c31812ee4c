"""Give a job output streams of the same kind as ours, with the relay at their other end."""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from faultbook.inputs.watch_record import LOG

_SHELL = r"(?:ba|da|z|k|tc|c|fi)?sh(?: --?[\w-]+)*"
_INTERACTIVE_SHELL = re.compile(rf"^(?:\S*/)?{_SHELL}$|(?:^|[ /]){_SHELL} -[a-z]*i")


def _needs_job_control(command: Sequence[str]) -> bool:
    """An interactive shell controls its jobs through its stderr, which must then be its controlling terminal."""
    with contextlib.suppress(OSError):
        ours = os.tcgetpgrp(0) == os.getpgrp() and os.path.samestat(os.fstat(0), os.fstat(2))
        return ours and bool(_INTERACTIVE_SHELL.search(" ".join(command)))
    return False


def _same_place() -> bool:
    """After `2>&1`, or on a terminal, one stream serves both, which keeps their order."""
    return os.path.samestat(os.fstat(1), os.fstat(2))


def _channel(like: int, whole_terminal: bool) -> tuple[int, int]:
    """A terminal for a terminal, since programs buffer, colour and draw by what they find."""
    if os.isatty(like):
        with contextlib.suppress(OSError, termios.error):
            settings = termios.tcgetattr(like)
            if not whole_terminal:
                settings[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n
            ours, theirs = os.openpty()
            termios.tcsetattr(theirs, termios.TCSANOW, settings)
            return ours, theirs
    return os.pipe()


class Streams:
    def __init__(self, folder: Path, command: Sequence[str]) -> None:
        """Raises OSError if the relay cannot run."""
        shell = _needs_job_control(command)
        channels = {target: _channel(target, shell) for target in ([1] if _same_place() else [1, 2])}
        self.stdout, self.stderr = channels[1][1], channels[max(channels)][1]
        self._terminals = {target: ours for target, (ours, _) in channels.items() if os.isatty(ours)}
        # A shell gets a whole terminal, as under `script`. Any other job keeps ours for its keys and signals.
        self.stdin = self.stderr if shell and os.isatty(self.stderr) else None
        self._modes = None if self.stdin is None else termios.tcgetattr(0)
        self.resize()
        self._asking = threading.Lock()
        self._control, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        routes = [(ours, os.dup(target), os.isatty(ours) and not shell) for target, (ours, _) in channels.items()]
        inherited = [control.fileno(), *(fd for route in routes for fd in route[:2])]
        self._relay = subprocess.Popen(
            [os.path.realpath(sys.executable), "-I", "-S", "-", "output-relay"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=inherited,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
        )
        assert self._relay.stdin is not None
        with self._relay.stdin as program:
            program.write(Path(__file__).with_name("relay.py").read_bytes())
            program.write(f"main(*{(str(folder), LOG, control.fileno(), routes)!a})".encode())
        control.close()
        for fd in set(inherited[1:]) - set(self._terminals.values()):
            os.close(fd)
        if self.last_output() is None:
            raise OSError("the process that passes the output on did not start")

    def take_terminal(self) -> None:
        """In the job's process, before it runs the command."""
        if self.stdin is not None:
            os.setsid()
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def pass_keys_on(self) -> None:
        """To a job that has a whole terminal."""
        with contextlib.suppress(OSError, termios.error):
            tty.setraw(0, termios.TCSANOW)
            while (keys := os.read(0, 4096)) and self._modes:
                os.write(self._terminals[max(self._terminals)], keys)

    def restore_terminal(self) -> None:
        modes, self._modes = self._modes, None
        with contextlib.suppress(termios.error):
            if modes:
                termios.tcsetattr(0, termios.TCSADRAIN, modes)

    def hand_over(self) -> None:
        """Close our copies of the job's ends, so that the relay sees them end when the job does."""
        for fd in {self.stdout, self.stderr}:
            os.close(fd)

    def resize(self) -> None:
        for target, ours in self._terminals.items():
            with contextlib.suppress(OSError):
                fcntl.ioctl(ours, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))

    def _ask(self, question: str) -> Any:
        with self._asking, contextlib.suppress(OSError, ValueError):
            self._control.send(question.encode())
            return json.loads(self._control.recv(64))
        return None

    def last_output(self) -> float | None:
        """On the monotonic clock. None if the relay is gone."""
        answer: float | None = self._ask("last output")
        return answer

    def first_output_after(self, moment: float) -> float | None:
        answer: float | None = self._ask(f"first output after:{moment}")
        return answer

    def also_got(self, number: int) -> tuple[bool, bool]:
        """Whether our process group has had this signal since we last asked, and whether every process has."""
        group, everyone = self._ask(f"signal:{number}") or (False, False)
        return group, everyone

    def drain(self) -> None:
        """Wait until all that the job printed has been passed on."""
        self._ask("drain")

    def close(self) -> None:
        """Finish the log. The relay stays for as long as any process that the job left behind can print."""
        self._ask("flush")
        self._control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(0.3)
