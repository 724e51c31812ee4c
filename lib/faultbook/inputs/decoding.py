"""Turn a file's bytes into chunks of plain UTF-8 lines, oldest first. Every reader of text comes through here."""

import codecs
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from xopen import xopen

from faultbook.errors import FaultbookError
from faultbook.files import PathLike, wide_encoding
from faultbook.inputs import colour, exported, layouts, ordering
from faultbook.inputs.layouts import Unreadable
from faultbook.units import GIB, KIB, MIB, size_text

CHUNK_BYTES = 512 * KIB  # small enough to stay in the processor's cache from one pass to the next
HEAD_BYTES = 64 * KIB
MAX_LINE_BYTES = 64 * MIB
MAX_HELD_BYTES = 512 * MIB  # of a file that has to be in memory as a whole
MAX_EXPANDED_BYTES = 32 * GIB
# Real logs shrink 10 to 100 times. Far beyond that it is a bomb, which need not be read to the end.
MAX_RATIO, RATIO_FROM_BYTES = 1000, GIB

_ARCHIVE = "an archive or a checkpoint"
_MAGIC = {
    b"PK\x03\x04": _ARCHIVE,
    b"\x7fELF": "a program or a core dump",
    b"\x93NUMPY": "an array",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF-": "a PDF",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}
_NO_BREAK_SPACE = "\xa0".encode()
_CONTROLS = bytes([*range(0x01, 0x07), *range(0x0E, 0x1B), *range(0x1C, 0x20)])
_MAIL = re.compile(rb"(?i)(?:[\w-]+:.*\n(?:[ \t].*\n)*){1,200}?MIME-Version: ")
_ENCODED_PART = re.compile(rb"(?im)^Content-Transfer-Encoding: (?:base64|quoted-printable)")
_TEXT_LINE = re.compile(rb"[ -~]{20}\r?\n")


class TooLarge(Unreadable):
    """The file expands beyond the limits. If it is in an archive, so does the archive."""


class Expansion:
    """How much has come out of one file: of the file itself, of its members, and of theirs."""

    def __init__(self) -> None:
        self.stored = 0
        self._by_depth = Counter[int]()

    def add(self, size: int, depth: int) -> None:
        self._by_depth[depth] += size
        if self._by_depth[depth] > MAX_EXPANDED_BYTES:
            raise TooLarge(f"it expands to over {size_text(MAX_EXPANDED_BYTES)}: pipe it to stdin instead")
        if self._by_depth[depth] > max(RATIO_FROM_BYTES, MAX_RATIO * self.stored):
            raise TooLarge(f"it expands over {MAX_RATIO:,} times: if it is a log, pipe it to stdin instead")


class _Counted(io.RawIOBase):
    """A file that counts what is read of it. It has no name, so xopen goes by its content and not by a suffix."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._first, self.taken = file, file.read(8), 0

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        return self._first

    def read(self, size: int) -> bytes:  # type: ignore[override]
        data, self._first = self._first[:size], self._first[size:]
        data += self._file.read(size - len(data))
        self.taken += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def with_head(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first `HEAD_BYTES`, however the chunks fall, and all the chunks. What precedes damage is still given."""
    begun, size = [], 0
    try:
        while size < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
            begun.append(chunk)
            size += len(chunk)
    except Unreadable as damage:
        if not size:
            raise
        chunks = _raising(damage)
    joined = b"".join(begun)
    return joined[:HEAD_BYTES], chain([joined] if size else [], chunks)


def _raising(damage: Unreadable) -> Iterator[bytes]:
    yield from ()
    raise damage


def _expanded(file: io.BufferedIOBase) -> Iterator[bytes]:
    """Through a buffer of our own, which keeps the last lines of a file that was cut short. `read` drops them."""
    file = getattr(file, "_buffer", file)  # before Python 3.14, gzip's own `readinto1` goes through `read1`
    while True:
        buffer = bytearray(CHUNK_BYTES // 4)
        try:
            size = file.readinto1(buffer)
        except EOFError:
            yield from filter(None, [bytes(buffer.rstrip(b"\0"))])
            raise
        if not size:
            return
        yield bytes(memoryview(buffer)[:size])


class Stream:
    """A file's content, decompressed. A member of an archive shares the archive's `expansion`, one `depth` down."""

    def __init__(self, file: IO[bytes], expansion: Expansion | None = None, depth: int = 0) -> None:
        self.expansion, self._depth = expansion or Expansion(), depth
        self._stored = _Counted(file)
        self._file: Any = xopen(self._stored, "rb", threads=0)  # type: ignore[call-overload]
        self.compressed = self._file is not self._stored
        self.size = 0  # so far
        self.head, self._chunks = with_head(self._read())
        self._unread = io.BytesIO()

    def _read(self) -> Iterator[bytes]:
        try:
            for chunk in _expanded(self._file) if self.compressed else iter(partial(self._file.read, CHUNK_BYTES), b""):
                self.size += len(chunk)
                if not self._depth:
                    self.expansion.stored = max(self.expansion.stored, self._stored.taken)
                if self.compressed or self._depth:
                    self.expansion.add(len(chunk), self._depth)
                yield chunk
        except Unreadable:
            raise
        except Exception as error:  # each decompressor has an error type of its own
            if not (self.compressed or self._depth):
                raise
            raise Unreadable(f"its compressed data is damaged or cut short ({error})") from error

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def read(self, size: int) -> bytes:
        """At most `size` bytes, for tarfile."""
        if data := self._unread.read(size):
            return data
        self._unread = io.BytesIO(next(self._chunks, b""))
        return self._unread.read(size)

    @property
    def is_tar(self) -> bool:
        return self.head[257:262] == b"ustar"

    @property
    def is_zip(self) -> bool:
        return self.head.startswith((b"PK\x03\x04", b"PK\x05\x06"))

    @property
    def is_encoded_mail(self) -> bool:
        """A saved message whose body or attachment cannot be read as it stands."""
        return bool(_MAIL.match(self.head)) and bool(_ENCODED_PART.search(self.head))

    @property
    def is_archive(self) -> bool:
        return self.is_tar or self.is_zip or self.is_encoded_mail

    def in_utf8(self) -> tuple[bytes, Iterator[bytes]]:
        """The head and the chunks, converted if they are UTF-16 or UTF-32."""
        if encoding := wide_encoding(self.head):
            return with_head(text.encode() for text in codecs.iterdecode(self, encoding, "replace"))
        return self.head, self._chunks


def whole(chunks: Iterable[bytes]) -> bytes:
    held = io.BytesIO()
    for chunk in chunks:
        held.write(chunk)
        if held.tell() > MAX_HELD_BYTES:
            raise Unreadable(f"it is larger than {size_text(MAX_HELD_BYTES)}")
    return held.getvalue()


def _refuse_binary(head: bytes) -> None:
    if head[257:262] == b"ustar":
        raise Unreadable(f"it is binary ({_ARCHIVE})")
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            raise Unreadable(f"it is binary ({kind})")
    text = head.replace(b"\0", b"").decode(errors="replace")
    not_text = text.count("\ufffd") + len(head) - len(head.translate(None, _CONTROLS))
    if not_text > len(text) * 0.25 and len(_TEXT_LINE.findall(head)) < 3:
        raise Unreadable("it is binary")


def _checked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Without NULs, and ending in a newline. A progress bar's redraw counts as the end of a line."""
    unbroken, ended = 0, True
    for chunk in chunks:
        if b"\0" in chunk:
            chunk = chunk.translate(None, b"\0")  # they come in long runs, on which `replace` is slow
        cut = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
        unbroken = len(chunk) - cut if cut else unbroken + len(chunk)
        if unbroken > MAX_LINE_BYTES:
            raise Unreadable(f"a line is longer than {size_text(MAX_LINE_BYTES)}")
        if chunk:
            ended = chunk.endswith(b"\n")
            yield chunk
    if not ended:
        yield b"\n"


def text_chunks(
    head: bytes,
    chunks: Iterator[bytes],
    numbers: ordering.LineNumbers,
    *,
    unwrap: bool = True,
    keep_labels: bool = False,
) -> Iterator[bytes]:
    """From what `Stream.in_utf8` gives. Where lines have to move, `numbers` learns where each one came from.

    `keep_labels` allows colour to stay where it cannot split a message.
    """
    _refuse_binary(head)
    head = colour.stripped(head.removeprefix(codecs.BOM_UTF8).replace(b"\0", b""))
    if b"\r" in head and b"\n" not in head and b"%|" not in head:  # lines that end in a bare CR, and no progress bar
        head = head.replace(b"\r", b"\n")
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    if not head.isascii() and _NO_BREAK_SPACE in head:  # copied from a web page
        head = head.replace(_NO_BREAK_SPACE, b" ")
        # Looking for one byte is a hundred times as fast as for two.
        chunks = (chunk.replace(_NO_BREAK_SPACE, b" ") if b"\xc2" in chunk else chunk for chunk in chunks)
    if not layouts.is_docker(head) and (read_entries := exported.reader_for(head)):
        head, chunks = with_head(_checked(ordering.as_log(read_entries, _checked(chunks), numbers)))
        return colour.without_colour(layouts.without_envelopes(head, chunks))
    chunks = _checked(chunks)
    if layouts.is_numbered(head):
        head, chunks = layouts.unnumbered(head), map(layouts.unnumbered, layouts.whole_lines(chunks))
    if order := ordering.newest_first(head):
        chunks = ordering.turned_round(chunks, order, numbers)
        return colour.without_colour(layouts.without_envelopes(head, chunks))
    chunks = colour.without_colour(layouts.without_envelopes(head, chunks), keep_labels)
    chunks = layouts.dedented(head, chunks)
    return layouts.unwrapped(head, chunks) if unwrap else chunks


def text_lines(path: PathLike) -> Iterator[str]:
    """A file's lines without their ends, read as triage reads them. `FaultbookError` says why it cannot be read."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            chunks = text_chunks(*Stream(file).in_utf8(), ordering.LineNumbers(), unwrap=False)
            for chunk in layouts.whole_lines(chunks):
                text = chunk.decode(errors="replace").replace("\ufeff", "").removesuffix("\n")
                yield from (line.rstrip("\r") for line in text.split("\n"))
    except (OSError, Unreadable) as error:
        raise FaultbookError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
