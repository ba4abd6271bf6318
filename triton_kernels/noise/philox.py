"""Philox4x32-10, and the stream of each random quantity (csrc/noise/core/philox.h)."""

import triton
import triton.language as tl

from .intrinsics import multiply_wide

MAIN_STREAM = tl.constexpr(0)
PROPOSAL_STREAM = tl.constexpr(1)
ACCEPTANCE_STREAM = tl.constexpr(2)
QUANTIZATION_STREAM = tl.constexpr(3)
ROW_STREAM = tl.constexpr(4)
FIRST_RETRY_STREAM = tl.constexpr(5)
FIRST_COLOR_STREAM = tl.constexpr(1)


@triton.jit
def generate_words(key: tl.tensor, index: tl.tensor, stream: tl.tensor, draw: tl.tensor) -> tl.tuple:
    """Returns the four words of the counter (index, stream, draw). An int32 `index` has a high word of 0."""
    zero = tl.zeros(index.shape, tl.int32)
    word0 = index.to(tl.uint32)
    word1 = (index >> 32 if index.dtype == tl.int64 else zero).to(tl.uint32)
    word2, word3 = (zero + stream).to(tl.uint32), (zero + draw).to(tl.uint32)
    key_low, key_high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        high0, low0 = multiply_wide(word0, 0xD2511F53)
        high2, low2 = multiply_wide(word2, 0xCD9E8D57)
        word0, word1, word2, word3 = high2 ^ (word1 ^ key_low), low2, high0 ^ (word3 ^ key_high), low0
        key_low = tl.add(key_low, 0x9E3779B9, sanitize_overflow=False)
        key_high = tl.add(key_high, 0xBB67AE85, sanitize_overflow=False)
    return word0, word1, word2, word3


@triton.jit
def join_quads(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (first.shape[0], 4))


@triton.jit
def generate_quad_words(key: tl.tensor, quad: tl.tensor, stream: tl.tensor, draw: tl.tensor) -> tl.tensor:
    """Returns (quads, 4) words, one for each site of each quad."""
    first, second, third, fourth = generate_words(key, quad, stream, draw)
    return join_quads(first, second, third, fourth)
