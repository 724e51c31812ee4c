"""Constructed sweeps, in which a call takes exactly `latency + size / rate`."""

from faultbook.classes.collectives.checks import bandwidth


def readings(backend="gloo", ranks=2, rate=1e9, latency=1e-5, largest=64 << 20):
    points = [
        {"op": op, "bytes": 1 << power, "seconds": latency + (1 << power) / rate, "wrong": 0}
        for op in ("all_reduce", "all_gather")
        for power in range(10, largest.bit_length(), 2)
    ]
    return {"backend": backend, "world_size": ranks, "points": points, "limited_by": "", "unsupported": []}


def constructed(*arguments, **named):
    return bandwidth(readings(*arguments, **named), "a", "here")
