"""What several nodes do to one folder. Each step runs in a fork, and all nodes finish one before the next begins."""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from typing import TypedDict

from .forks import Say

PATIENCE_S = 15
_MESSAGE = b"written on one node, and awaited on the others\n"
_BLOCKS, _BLOCK_BYTES, _PAUSE_S = 4, 64 << 10, 0.25


class FileStep(TypedDict, total=False):
    """What one node found in one step."""

    call: str  # the last that it began
    error: str
    errno: int | None
    seconds: float | None  # until the file appeared
    digest: int
    whole: bool  # whether the file held one writer's data


def _write(say: Say, path: str, blocks: list[bytes], pause_s: float) -> None:
    say(**FileStep(call="open"))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    say(**FileStep(call="write"))
    for block in blocks:
        while block:
            block = block[os.write(descriptor, block) :]
        time.sleep(pause_s)
    say(**FileStep(call="close"))
    os.close(descriptor)


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def look(say: Say, stem: str, node: int) -> None:
    """Ask for the file before it exists, as a waiting rank does: a mount may remember that it was missing."""
    say(**FileStep(call="stat"))
    os.path.exists(stem + "seen")


def publish(say: Say, stem: str, node: int) -> None:
    _write(say, stem + "seen", [_MESSAGE], 0)


def watch(say: Say, stem: str, node: int) -> None:
    say(**FileStep(call="read", seconds=None))
    start = time.monotonic()
    while time.monotonic() < start + PATIENCE_S:
        with contextlib.suppress(FileNotFoundError):
            if _content(stem + "seen") == _MESSAGE:
                say(**FileStep(seconds=time.monotonic() - start))
                return
        time.sleep(0.05)


def clash(say: Say, stem: str, node: int) -> None:
    """Slowly, so that every node has the file open at once."""
    _write(say, stem + "shared", [node.to_bytes(4, "big") * (_BLOCK_BYTES // 4)] * _BLOCKS, _PAUSE_S)


def read_back(say: Say, stem: str, node: int) -> None:
    say(**FileStep(call="read"))
    content = _content(stem + "shared")
    say(
        **FileStep(
            digest=zlib.crc32(content),
            whole=len(content) > 0 and content == content[:4] * (_BLOCKS * _BLOCK_BYTES // 4),
        )
    )


def remove(say: Say, stem: str, node: int) -> None:
    for suffix in ("seen", "shared"):
        with contextlib.suppress(OSError):
            os.unlink(stem + suffix)
