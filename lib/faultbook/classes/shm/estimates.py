"""Pure arithmetic: how much of /dev/shm a job needs on one host, and how much to ask for."""

import re

from msgspec import Struct

from faultbook.errors import FaultbookError
from faultbook.units import GIB, MIB

Version = tuple[int, int]

# One direction of one channel: NCCL's LL, LL128 and Simple buffers, and a page of header at each end.
CONNECTION_BYTES = 524_288 + 4_915_200 + 4_194_304 + 2 * 4096
PROXY_BYTES = 4 * MIB  # for each rank, whatever the transport
# From here on the buffers go to cuMem host memory, unless the driver is old or the container forbids NUMA calls.
CUMEM_FROM: Version = (2, 24)


class ShmNeed(Struct, frozen=True):
    nccl_bytes: int  # the least that NCCL starts with: a ring on 2 channels
    nccl_ample_bytes: int  # a ring and a tree on 4 channels
    loader_bytes: int

    @property
    def least(self) -> int:
        return self.nccl_bytes + self.loader_bytes

    @property
    def ample(self) -> int:
        return self.nccl_ample_bytes + self.loader_bytes


def parse_nccl_version(text: str) -> Version | None:
    """Read `2.18.1`, `2.18.1+cuda12.1` or NCCL's own code, `21801`. `unknown` gives None."""
    word = text.strip().lower()
    if word == "unknown":
        return None
    match = re.fullmatch(r"v?(\d)\.(\d{1,2})(?:[.+-]\S*)?", word) or re.fullmatch(r"(2)(\d{1,2})\d\d", word)
    if not match:
        raise FaultbookError(f"nccl_version must be a version such as 2.21.5, or unknown, not {text!r}")
    return int(match[1]), int(match[2])


def shm_need(
    *, ranks: int, version: Version | None, transport: str, workers: int, prefetch: int, batch_bytes: int
) -> ShmNeed:
    """For one process group and one DataLoader on each rank. An unknown version or transport counts in full."""
    ring = ranks if ranks > 1 and transport not in ("p2p", "net") else 0
    ring_and_tree = min(3 * ranks - 2, ranks * (ranks - 1)) if ring else 0
    if version and version >= CUMEM_FROM:
        ring = 0
    return ShmNeed(
        nccl_bytes=2 * ring * CONNECTION_BYTES + ranks * PROXY_BYTES,
        nccl_ample_bytes=4 * ring_and_tree * CONNECTION_BYTES + ranks * PROXY_BYTES,
        # The batches in flight, and the one that the rank is using.
        loader_bytes=ranks * (workers * prefetch + 1) * batch_bytes if workers else 0,
    )


def shm_to_request(need: ShmNeed, used_bytes: int) -> int:
    """Whole GiB, with room for a second process group and loader. A tmpfs takes no memory until it is filled."""
    return -(-(2 * need.ample + used_bytes) // GIB) * GIB


def ray_shm_to_request(job_bytes: int, memory_bytes: int) -> int:
    """Ray's object store takes 30% of the memory from /dev/shm, beside what the job needs."""
    return job_bytes + -(-memory_bytes * 3 // (10 * GIB)) * GIB
