"""Where the bundled files are, how a file's text is encoded, and the one way to write a result."""

import os
from pathlib import Path

from faultbook.errors import FaultbookError

PathLike = str | os.PathLike[str]

WIDE_ENCODINGS = ("utf_16", "utf_16_le", "utf_16_be", "utf_32")  # as PowerShell and Windows editors save text
# Logs hold stray bytes, and a sample may end inside a character. Neither says anything about the encoding.
_WITHOUT_STRAY_BYTES = bytes.maketrans(bytes(range(0x80, 0xFE)), b"x" * 0x7E)


def wide_encoding(head: bytes) -> str | None:
    """The encoding of a file that begins with `head`, if it is UTF-16 or UTF-32. Other text needs no conversion."""
    from charset_normalizer import from_bytes

    sample = head[:1024].translate(_WITHOUT_STRAY_BYTES)
    match = from_bytes(sample, cp_isolation=["ascii", *WIDE_ENCODINGS], preemptive_behaviour=False).best()
    return match.encoding if match and match.encoding in WIDE_ENCODINGS else None


def bundled(name: str) -> Path:
    """The `notebooks` or `data` folder: inside the wheel, or at the top of a checkout."""
    package = Path(__file__).resolve().parent
    packed = package / "bundled" / name
    return packed if packed.is_dir() else package.parent.parent / name


def write_atomically(path: PathLike, content: str | bytes, *, replace: bool = True) -> Path:
    """Write the whole file or nothing, so that a full disk or an interrupt loses no earlier version."""
    target = Path(path).expanduser()
    if not replace and os.path.lexists(target):
        raise FaultbookError(f"{target} exists: choose another name, or replace it with --force (force=True)")
    draft = target.parent / f".faultbook-{os.urandom(6).hex()}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FaultbookError(f"cannot write {target}: {error.strerror}") from error
    return target
