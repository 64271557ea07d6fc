"""Dropout's pattern, as a function of a seed and of a weight's batch, head, query and key.

One Philox call gives 16 bits to each of eight weights in a 16 x 16 square: queries `i` and `i + 8`
with keys `j`, `j + 1`, `j + 8` and `j + 9`. A thread holds just those when queries are its rows.
When keys are, two lanes hold half each of two such groups; each draws one, and they trade.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.mask import Bits
from cute_kernels.attention.kernels.params import Options
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, select

ROUNDS = 7  # the fewest with which Philox4x32 passes the BigCrush tests
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32
EVEN_BITS = 0x55555555


@dataclass(frozen=True)
class Dropout:
    seed: cute.Tensor
    threshold: Int32  # a weight stays if its 16 bits reach this
    gain: Float32  # of those that stay

    @staticmethod
    def of(options: Options) -> "Dropout | None":
        if options.seed is None:
            return None
        p = options.dropout_p
        gain = select(p < 1.0, 1.0 / (1.0 - p), 0.0)
        return Dropout(options.seed, Int32(p * 65536.0 + 0.5), Float32(gain))

    def kept(self, coords: Coords) -> Bits:
        assert coords.group is None, "a square holds the queries of one head"
        warp_tile, seed, bits = coords.warp_tile, gmem.read(self.seed, [0]), {}
        key = Int32(seed), Int32(seed >> 32)
        for strip in range(warp_tile.strips):
            row = coords.first_row + warp_tile.first_row + strip * warp_tile.pitch
            for word, col in enumerate(range(0, warp_tile.cols, 128)):
                first = coords.warp_col + col
                words = self._draw(key, coords, (row, first), min(warp_tile.cols - col, 128) // 16)
                for half, drawn in enumerate(words):
                    bits[2 * strip + half, word] = _trade(drawn) if coords.transposed else drawn
        return bits

    @cute.jit
    def _draw(
        self, key: tuple[Int32, Int32], coords: Coords, start: tuple[Index, Index], squares: int
    ) -> list[Int32]:
        """Four bits a square, for the strip's upper rows and for its lower."""
        words = [Int32(0), Int32(0)]
        for i in cutlass.range(squares, unroll=2):
            upper, lower = self._square(key, coords, start[0], start[1] + 16 * i)
            words = [words[0] | upper << 4 * i, words[1] | lower << 4 * i]
        return words

    def _square(
        self, key: tuple[Int32, Int32], coords: Coords, row: Index, col: Index
    ) -> list[Int32]:
        line, quad_lane = ptx.lane() >> 2, ptx.lane() & 3
        if coords.transposed:
            keys, queries = (row >> 2) + (line >> 1), (col >> 1) + 2 * quad_lane + (line & 1)
        else:
            keys, queries = (col >> 2) + quad_lane, (row >> 1) + line
        numbers = _philox([keys, queries, Int32(coords.first_head), Int32(coords.batch)], key)
        words = [Int32(0), Int32(0)]
        for i, number in enumerate(numbers):
            row_half, col_half = divmod(i, 2)[::-1] if coords.transposed else divmod(i, 2)
            for odd, half in enumerate((number & 0xFFFF, Int32(Uint32(number) >> 16))):
                words[row_half] |= select(half >= self.threshold, 1 << (2 * col_half + odd), 0)
        return words


def _trade(drawn: Int32) -> Int32:
    """From one query and both keys of each pair to both queries and this lane's key."""
    other, odd = cute.arch.shuffle_sync_bfly(drawn, 4), (ptx.lane() >> 2) & 1
    even_query, odd_query = select(odd == 1, other, drawn), select(odd == 1, drawn, other)
    return (even_query >> odd) & EVEN_BITS | ((odd_query >> odd) & EVEN_BITS) << 1


def _philox(counter: list[Int32], key: tuple[Int32, Int32]) -> list[Int32]:
    for _ in range(ROUNDS):
        low_a, high_a = ptx.multiply_wide(counter[0], MULTIPLIERS[0])
        low_b, high_b = ptx.multiply_wide(counter[2], MULTIPLIERS[1])
        counter = [high_b ^ counter[1] ^ key[0], low_b, high_a ^ counter[3] ^ key[1], low_a]
        key = key[0] + KEY_STEPS[0], key[1] + KEY_STEPS[1]
    return counter
