"""What ranks on different nodes measure together, besides the sweep: the link between two of them, and their clocks."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from .collectives import room_bytes
from .groups import largest, pattern, time_batches, timed

DEFAULT_MAX_BYTES = {"gloo": 16 << 20, "nccl": 256 << 20}
_FIRST_BYTES = 256 << 10
_BATCH_S = 0.1


def _rate(source: int, target: int, max_bytes: int, device: torch.device) -> tuple[float, float]:
    """Bytes a second from one rank to another while the others stand by, and the batches' spread as a share."""
    rank, size_bytes = dist.get_rank(), min(_FIRST_BYTES, max_bytes)
    while True:
        expected = pattern(size_bytes // 4 if rank in (source, target) else 0, device)
        buffer = expected.clone() if rank == source else torch.full_like(expected, -1)

        def call(buffer: torch.Tensor = buffer) -> None:
            if rank == source:
                dist.send(buffer, target)
            elif rank == target:
                dist.recv(buffer, source)

        call()  # the warm-up
        if largest([float((buffer != expected).count_nonzero())], device)[0]:
            raise RuntimeError("the data that arrived is not what was sent")
        # Grown only while it is quick, so that a slow link is never given a large message.
        if size_bytes >= max_bytes or timed(call, 1, device) > _BATCH_S / 4:
            timing = time_batches(call, _BATCH_S, device)
            return size_bytes / timing.median, (timing.most - timing.least) / timing.median
        size_bytes = min(4 * size_bytes, max_bytes)


def pair_rates(device: torch.device, max_bytes: int | None) -> list[tuple[int, int, float, float]]:
    """The group's two halves are two nodes. Each rank meets its opposite in turn, since they may share one card."""
    lanes = dist.get_world_size() // 2
    room = -int(largest([-room_bytes(device, lanes)], device)[0])
    most = max(4, min(max_bytes or DEFAULT_MAX_BYTES[str(dist.get_backend())], room))
    ways = [way for lane in range(lanes) for way in ((lane, lanes + lane), (lanes + lane, lane))]
    return [(source, target, *_rate(source, target, most, device)) for source, target in ways]


def clock_bounds(device: torch.device) -> tuple[float, float]:
    """The least and the most by which this clock is ahead of the first rank's.

    There is an instant at which every rank is inside the same barrier, so no delay can make the bounds wrong.
    """
    stamps = []
    for _ in range(10):
        before = time.time()
        largest([0], device)
        stamps += [before, time.time()]
    first = largest(stamps if dist.get_rank() == 0 else [0.0] * len(stamps), device)
    if dist.get_rank() == 0:
        return 0.0, 0.0
    low = max(before - after for before, after in zip(stamps[::2], first[1::2]))
    high = min(after - before for after, before in zip(stamps[1::2], first[::2]))
    return low, high
