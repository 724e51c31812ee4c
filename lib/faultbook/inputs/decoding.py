"""Turn a file's bytes into chunks of plain UTF-8, with every line still at its own number."""

import codecs
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import BinaryIO

from faultbook.errors import FaultbookError
from faultbook.files import PathLike
from faultbook.inputs import layouts
from faultbook.units import GIB, KIB, MIB, size_text

CHUNK_BYTES = 512 * KIB  # small enough to stay in the processor's cache from one pass to the next
HEAD_BYTES = 64 * KIB
MAX_LINE_BYTES = 64 * MIB
MAX_EXPANDED_BYTES = 32 * GIB
# Real logs shrink 10 to 100 times. Far beyond that it is a bomb, which need not be read to the end.
MAX_RATIO, RATIO_FROM_BYTES = 1000, GIB

_ARCHIVE = "an archive or a checkpoint: unpack an archive first"
_MAGIC = {
    b"PK\x03\x04": _ARCHIVE,
    b"\x7fELF": "a program or a core dump",
    b"\x93NUMPY": "an array",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF-": "a PDF",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}
_COMPRESSED = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\x00", *(b"BZh%d1AY" % n for n in range(1, 10)))
_NO_BREAK_SPACE = "\xa0".encode()
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-B]|)")
_NOT_TEXT = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
_TEXT_LINE = re.compile(rb"[ -~]{20}\r?\n")


class Unreadable(Exception):
    """Why a file, or the rest of it, cannot be read."""


class Stream:
    """A file's content, decompressed. `head` is its beginning, however the chunks fall."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._first = file.read(8)
        self._taken = 0
        self.size = 0
        self.compressed = self._first.startswith(_COMPRESSED)
        self._rest = self._expanded() if self.compressed else iter(lambda: self.read(CHUNK_BYTES), b"")
        self._begun = b""
        self._damage: Unreadable | None = None
        try:
            while len(self._begun) < HEAD_BYTES and (chunk := next(self._rest, b"")):
                self._begun += chunk
        except Unreadable as damage:
            if not self._begun:
                raise
            self._damage = damage
        self.head = self._begun[:HEAD_BYTES]

    def read(self, size: int) -> bytes:
        """The file's own bytes, for a decompressor."""
        data, self._first = self._first[:size], self._first[size:]
        data = data or self._file.read(size)
        self._taken += len(data)
        return data

    def __iter__(self) -> Iterator[bytes]:
        begun = (self._begun[at : at + CHUNK_BYTES] for at in range(0, len(self._begun), CHUNK_BYTES))
        for chunk in chain(begun, self._rest):
            self.size += len(chunk)
            yield chunk
        if self._damage:
            raise self._damage

    def _expanded(self) -> Iterator[bytes]:
        import lzma

        import zstandard

        size = 0
        try:
            for chunk in _decompressed(self._first, self):
                size += len(chunk)
                if size > MAX_EXPANDED_BYTES:
                    raise Unreadable(f"it expands to over {size_text(MAX_EXPANDED_BYTES)}: pipe it to stdin instead")
                if size > max(RATIO_FROM_BYTES, MAX_RATIO * self._taken):
                    raise Unreadable(f"it expands over {MAX_RATIO:,} times: if it is a log, pipe it to stdin instead")
                yield chunk
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise Unreadable(f"its compressed data is damaged or cut short ({error})") from error


def _decompressed(magic: bytes, stream: Stream) -> Iterator[bytes]:
    import bz2
    import gzip
    import lzma

    if magic.startswith(b"\x28"):
        return _zstd(stream)
    openers: dict[int, Callable[..., gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile]] = {
        0x1F: gzip.open,
        0xFD: lzma.open,
        0x42: bz2.open,
    }
    file = openers[magic[0]](stream)
    return iter(lambda: file.read1(CHUNK_BYTES), b"")


def _zstd(stream: Stream) -> Iterator[bytes]:
    """Frame by frame, since zstandard's stream reader takes a file that was cut short for a whole one."""
    import zstandard

    frame = None
    # A decompressor returns all that its input holds, and 512 bytes can hold 16 MiB.
    for piece in iter(lambda: stream.read(512), b""):
        while piece:
            frame = frame or zstandard.ZstdDecompressor().decompressobj()
            if data := frame.decompress(piece):
                yield data
            piece, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("it ends inside a frame")


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, as PowerShell and Windows editors save text."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0:2048:2], head[1:2048:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) * 0.6 and low.count(0) < len(low) * 0.02:
            return name
    return None


def _refuse_binary(head: bytes) -> None:
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            raise Unreadable(f"it is binary ({kind})")
    if head[257:262] == b"ustar":
        raise Unreadable(f"it is binary ({_ARCHIVE})")
    text = head.replace(b"\0", b"").decode(errors="replace")
    if len(_NOT_TEXT.findall(text)) > len(text) * 0.25 and len(_TEXT_LINE.findall(head)) < 3:
        raise Unreadable("it is binary")


def _checked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Without NULs, and ending in a newline. A progress bar's redraw counts as the end of a line."""
    unbroken, ended = 0, True
    for chunk in chunks:
        if b"\0" in chunk:
            chunk = chunk.replace(b"\0", b"")
        cut = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
        unbroken = len(chunk) - cut if cut else unbroken + len(chunk)
        if unbroken > MAX_LINE_BYTES:
            raise Unreadable(f"a line is longer than {size_text(MAX_LINE_BYTES)}")
        if chunk:
            ended = chunk.endswith(b"\n")
            yield chunk
    if not ended:
        yield b"\n"


def _uncoloured(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        chunk, held = held + chunk, b""
        last_line = chunk.rfind(b"\n") + 1
        if (cut := chunk.find(b"\x1b", max(last_line, len(chunk) - 256))) >= 0:  # it may end in the next chunk
            chunk, held = chunk[:cut], chunk[cut:]
        yield _without_escapes(chunk)


def _without_escapes(chunk: bytes) -> bytes:
    return b"".join(_ESCAPE.split(chunk)) if b"\x1b" in chunk else chunk


def text_chunks(stream: Stream) -> Iterator[bytes]:
    head, chunks = stream.head, iter(stream)
    if encoding := wide_encoding(head):
        head = head.decode(encoding, "replace").encode()
        chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    _refuse_binary(head)
    head = _without_escapes(head.removeprefix(codecs.BOM_UTF8).replace(b"\0", b""))
    if b"\r" in head and b"\n" not in head and b"%|" not in head:  # lines that end in a bare CR, and no progress bar
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    if _NO_BREAK_SPACE in head:  # copied from a web page
        head = head.replace(_NO_BREAK_SPACE, b" ")
        chunks = (chunk.replace(_NO_BREAK_SPACE, b" ") for chunk in chunks)
    return layouts.unwrapped(head, _uncoloured(layouts.without_envelopes(head, _checked(chunks))))


def text_lines(path: PathLike) -> Iterator[str]:
    """A file's lines without their ends, read as triage reads them. `FaultbookError` says why it cannot be read."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            for chunk in layouts.whole_lines(text_chunks(Stream(file))):
                text = chunk.decode(errors="replace").replace("\ufeff", "").removesuffix("\n")
                yield from (line.rstrip("\r") for line in text.split("\n"))
    except (OSError, Unreadable) as error:
        raise FaultbookError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
