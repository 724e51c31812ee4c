"""Triton reads a kernel's source from its file."""

import triton
import triton.language as tl


@triton.jit
def read_at(values, offset):
    tl.store(values, tl.load(values + offset))


@triton.jit
def multiply_tiles(left, right, product):
    tile = tl.arange(0, 128)[:, None] * 4096 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, 4096, 128):
        total += tl.dot(tl.load(left + tile + start), tl.load(right + tile + start))
    tl.store(product + tile, total.to(tl.float16))
