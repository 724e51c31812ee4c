"""Sizes, rates, durations, counts and lists, to and from the words that people use."""

import re
from collections.abc import Iterable

from faultbook.errors import FaultbookError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgtp])i?)?b?", re.IGNORECASE)


def parse_size(value: object, name: str = "size") -> int:
    """Read bytes, `64M` or `8GiB`, in powers of 1,024."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise FaultbookError(f"{name} must be a size such as 4096, 64M or 8GiB, not {value!r}")
    if not match[2] and not float(match[1]).is_integer():
        raise FaultbookError(f"{name} must be a size such as 4096, 64M or 8GiB, not {value!r}: B stands for bytes")
    power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1 << 10 * power))


def _scaled(value: float, step: int, names: list[str]) -> str:
    power = 0
    while abs(value) >= step and power < len(names) - 1:
        value, power = value / step, power + 1
    return f"{value:,.0f} {names[power]}" if abs(value) >= 100 else f"{value:.3g} {names[power]}"


def size_text(count: float) -> str:
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def rate_text(bytes_per_s: float) -> str:
    """Rates are decimal, as nccl-tests and data sheets give them."""
    return _scaled(bytes_per_s, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])


def duration_text(seconds: float) -> str:
    if abs(seconds) < 1:
        return _scaled(seconds * 1e6, 1000, ["µs", "ms"])
    for limit, unit, name in ((120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h")):
        if abs(seconds) < limit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds / 86400:,.1f} days"


def moment(created: str) -> str:
    return created.replace("T", " ").replace("+00:00", " UTC")


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the capitals of GPU and NCCL alone."""
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[object], most: int = 4, between: str = ", ") -> str:
    words = list(map(str, names))
    return between.join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def natural(name: str) -> list[str | int]:
    """A sort key that puts node2 before node10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def ranks_text(ranks: Iterable[int], most: int = 8) -> str:
    """`rank 5` or `ranks 0-3, 7`, cut after `most` runs."""
    ordered = sorted(set(ranks))
    if not ordered:
        return "no rank"
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:most])
    hidden = sum(high - low + 1 for low, high in runs[most:])
    return f"rank{'s' if len(ordered) > 1 else ''} {shown}{f' and {hidden:,} more' if hidden else ''}"
