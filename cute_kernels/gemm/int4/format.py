"""The packed words that the kernels read. `docs/int4.md` describes them.

Checkpoints hold these words, so any change needs a new VERSION.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import int4_strip_bytes
from cute_kernels.reference.int4 import ZERO_BITS, spread

VERSION, ORDERED_VERSION = 1, 2  # the second adds an order of the columns
STRIP = 16  # rows
CODE_WORDS = STRIP * BLOCK // 8  # of a strip in one step
_CHUNK = 2**23  # elements that are converted at once, which bounds the temporaries

# A code's row is 16 strip + 8 r + g, and its column 128 step + 64 h + 16 j + 8 c + 2 q + e.
_SIZES = {"r": 2, "g": 8, "h": 2, "j": 4, "c": 2, "q": 4, "e": 2}
_CODES = "strip r g step h j c q e".split()
_NIBBLES = "step strip h g q j e c r".split()
_FACTORS = "strip r g step group".split()
_FACTOR_WORDS = "step strip group g r".split()


def words_shape(n: int, k: int, group_size: int) -> tuple[int, int, int]:
    words = int4_strip_bytes(min(group_size, BLOCK)) // 4
    return (k + BLOCK - 1) // BLOCK, (n + STRIP - 1) // STRIP, words


def chunks(n: int, k: int) -> Iterator[tuple[slice, slice]]:
    """Rows, and their strips. An empty weight has none."""
    strips = max(_CHUNK // (STRIP * max(k, 1)), 1)
    for first in range(0, -(-n // STRIP) if k else 0, strips):
        yield slice(STRIP * first, STRIP * (first + strips)), slice(first, first + strips)


def encode(codes: Tensor, scale: Tensor, zero: Tensor, group_size: int) -> Tensor:
    """From uint8 codes, and each group's fp32 scale and uint8 zero point."""
    n, k = codes.shape
    steps, strips, _ = words_shape(n, k, group_size)
    sizes = _sizes(steps, strips, group_size)
    rows, columns = STRIP * strips, BLOCK * steps

    # A code that equals its zero point stands for 0.
    padded = _padded(spread(zero, group_size, columns), rows, columns)
    padded[:n, :k] = codes
    nibbles = _reorder(padded, _CODES, _NIBBLES, sizes)
    pairs = (nibbles[..., 0] | nibbles[..., 1] << 4).reshape(steps, strips, -1)

    factors = scale.view(torch.int32) & ~ZERO_BITS | zero
    count = steps * sizes["group"]
    factors = _padded(spread(factors, max(group_size // BLOCK, 1), count), rows, count)
    factors = _reorder(factors, _FACTORS, _FACTOR_WORDS, sizes)
    return torch.cat([pairs.contiguous().view(torch.int32), factors.flatten(2)], dim=2)


def decode(words: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points, padding included, in groups of at most BLOCK."""
    steps, strips, _ = words.shape
    sizes = _sizes(steps, strips, group_size)
    pairs = words[..., :CODE_WORDS].contiguous().view(torch.uint8)
    codes = _reorder(torch.stack([pairs & 15, pairs >> 4], -1), _NIBBLES, _CODES, sizes)
    factors = _reorder(words[..., CODE_WORDS:], _FACTOR_WORDS, _FACTORS, sizes)
    codes, factors = (x.reshape(STRIP * strips, -1) for x in (codes, factors))
    return codes, (factors & ~ZERO_BITS).view(torch.float32), factors & ZERO_BITS


def _sizes(steps: int, strips: int, group_size: int) -> dict[str, int]:
    return _SIZES | {"step": steps, "strip": strips, "group": max(BLOCK // group_size, 1)}


def _reorder(x: Tensor, before: list[str], after: list[str], sizes: dict[str, int]) -> Tensor:
    return x.reshape([sizes[name] for name in before]).permute([*map(before.index, after)])


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    return pad(x, (0, columns - x.shape[1], 0, rows - x.shape[0]))
