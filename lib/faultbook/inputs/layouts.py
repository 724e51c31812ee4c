"""Put back together the lines that a container runtime or a terminal took apart.

A rejoined line takes the number of its first part, and empty lines stand in for the others.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from faultbook.units import MIB

_CRI = re.compile(rb"^(\S+ std(?:out|err)) ([FP])(?: |$)", re.MULTILINE)
_DOCKER = re.compile(rb'^(?:\xef\xbb\xbf)?\{ ?"(?:log|stream|time)": ?".*"(?:log|stream)": ?"', re.MULTILINE)
_MOST_PARTS = 256

# How a line of its own begins, as the remainder of a wrapped one seldom does.
_BEGINNING = re.compile(
    r"\s*$|\s*(?:File \"|Traceback \(|During handling|The above exc|frame #|raise |[│╭╰]|-- Process|[-=*]{8}|```)"
    r"|\[(?:[a-zA-Z]+ ?\d+\]:|[EWI]\d* |\d{4}-|\d+,\d+\]<)|[EWI]\d{4} \d|\d{4}-\d\d-\d\d|\(\w* ?pid=|  +\S|\s*\d+: "
    r"|(?:[\w.]+\.)?[A-Z]\w+(?:Error|Exception)(?::|$)|(?:INFO|WARNING|ERROR)\b|\S+:\d+:\d+ \[|\s*\d+%\|"
)
_NO_DIGITS = str.maketrans("", "", "0123456789")
_NO_NUMBERS = str.maketrans("", "", "0123456789abcdef")


class Unreadable(Exception):
    """Why a file, or the rest of it, cannot be read."""


class _DockerLine(msgspec.Struct):
    log: str
    stream: str = "stdout"
    time: str = "-"


_docker_line = msgspec.json.Decoder(_DockerLine).decode


def whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Chunks that end with a line, unless it is longer than any that was taken apart."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        if cut := rest.rfind(b"\n") + 1 or (len(rest) if len(rest) > MIB else 0):
            yield rest[:cut]
            rest = rest[cut:]


def is_docker(head: bytes) -> bool:
    return b'"log":' in head and bool(_DOCKER.search(head))


def without_envelopes(head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Docker's JSON lines become CRI lines, and CRI's partial lines become whole."""
    if is_docker(head):
        return _rejoined(b"\n".join(map(_as_cri, chunk.split(b"\n"))) for chunk in whole_lines(chunks))
    return _rejoined(whole_lines(chunks)) if b" std" in head and _CRI.search(head) else chunks


def _as_cri(line: bytes) -> bytes:
    try:
        entry = _docker_line(line.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return line
    text = entry.log.removesuffix("\n").replace("\n", "\r").replace("\0", "")
    return f"{entry.time} {entry.stream} {'F' if entry.log.endswith(chr(10)) else 'P'} {text}".encode()


def _rejoined(chunks: Iterator[bytes]) -> Iterator[bytes]:
    lines: list[bytes] = []
    unfinished: dict[bytes, int] = {}  # where each stream's partial line is
    for chunk in chunks:
        if not unfinished and b" P " not in chunk:
            yield chunk
            continue
        for line in chunk.removesuffix(b"\n").split(b"\n"):
            if part := _CRI.match(line):
                at = unfinished.pop(part[1][-3:], len(lines))
                if at < len(lines):
                    lines[at], line = lines[at].removesuffix(b"\r") + line[part.end() :], b""
                if part[2] == b"P" and len(lines) - at < _MOST_PARTS:
                    unfinished[part[1][-3:]] = at
            lines.append(line)
        unfinished = {stream: at for stream, at in unfinished.items() if len(lines) - at < _MOST_PARTS}
        if not unfinished:
            yield b"\n".join([*lines, b""])
            lines = []
    yield b"\n".join([*lines, b""])


def _opening(line: str) -> str:
    return line[:40].translate(_NO_DIGITS)[:5]


def _continues(line: str, after: str) -> bool:
    return not _BEGINNING.match(after) and _opening(line) != _opening(after)


def _overflows(line: str, after: str, width: int) -> bool:
    return len(line) <= width <= len(line) + len(after.partition(" ")[0])


def _wrapping(head: bytes) -> tuple[int, bool] | None:
    """The width at which the text was wrapped, and whether that was between words."""
    lines = head.decode(errors="replace").replace("\r\n", "\n").split("\n")
    # Lines that differ only in their numbers are one line, or every log of fixed-width steps would look wrapped.
    breaks = {
        (len(line), line.translate(_NO_NUMBERS)): (line, after)
        for line, after in pairwise(lines)
        if 39 <= len(line) <= 320 and _continues(line, after)
    }.values()
    if not breaks:
        return None
    # A long log has room to show more of them, and more to lose: this way of reading is slow.
    needed = 1 if len(lines) < 300 else 3
    lengths = Counter(len(line) for line, _ in breaks)
    width = max(lengths, key=lambda length: (lengths[length], length))
    longer = sum(len(line) > width for line in lines)
    early = sum(len(line) < width - 1 and _overflows(line, after, width) for line, after in breaks)
    # What also follows a line that had room to spare is no remainder.
    own = {_opening(after) for line, after in pairwise(["", *lines]) if not width - 1 <= len(line) <= width}
    at_width = [(line, after) for line, after in breaks if len(line) == width and not line.endswith("  ")]
    at_width = list({_opening(after): (line, after) for line, after in at_width if _opening(after) not in own}.values())
    usual = (width % 20 == 0 or width == 132) and not any('File "' in line for line, _ in at_width)
    if len(at_width) >= needed + (not usual) + (longer + 2) // 3 * (1 + (not usual)) + 2 * early:
        return width, False
    width = max(map(len, lines))
    own = {_opening(after) for line, after in pairwise(["", *lines]) if not _overflows(line, after, width)}
    broken = len({_opening(after) for line, after in breaks if 'File "' not in line} - own)
    return (width, True) if 58 <= width <= 160 and broken >= 2 * needed**2 else None


def unwrapped(head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    wrapping = _wrapping(head)
    return _unwrapped(whole_lines(chunks), *wrapping) if wrapping else chunks


def _unwrapped(chunks: Iterator[bytes], width: int, at_words: bool) -> Iterator[bytes]:
    parts: list[str] = []
    last = ""
    for chunk in chunks:
        whole = []
        for line in chunk.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n"):
            # A terminal's copy drops a space that fell in the last column.
            full = _overflows(last, line, width) if at_words else width - 1 <= len(last) <= width
            if full and len(parts) < _MOST_PARTS and _continues(last, line):
                parts.append(line if last.endswith(" ") or (len(last) == width and not at_words) else " " + line)
            else:
                whole.append("".join(parts) + "\n" * len(parts))
                parts = [line]
            last = line
        yield "".join(whole).encode()
    yield ("".join(parts) + "\n" * len(parts)).encode()
