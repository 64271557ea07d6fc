"""Which keys a query sees."""

from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, ceil_div, clamp, maximum, minimum, select
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class Mask:
    """Query `i` sees the keys up to `i + diagonal`. Without a causal mask, `diagonal` is `k_len`."""

    q_len: Index
    k_len: Index
    diagonal: Index

    @property
    def uneven(self) -> Flag:
        """Whether some queries see more keys than others."""
        return self.diagonal < self.k_len - 1

    def key_end(self, query: Index) -> Index:
        """One past the last key that `query` sees."""
        return clamp(query + self.diagonal + 1, 0, self.k_len)

    def key_blocks(self, first_query: Index, queries: int, keys: int) -> Index:
        """How many blocks of `keys` a tile visits. One at least, so that every tile is written."""
        last_query = minimum(first_query + queries, self.q_len) - 1
        return maximum(ceil_div(self.key_end(last_query), keys), 1)

    @cute.jit
    def apply(self, scores: Accumulator, first_query: Int32, first_key: Int32) -> None:
        """Sets hidden scores to -inf. A warp that sees the whole block only makes one comparison."""
        share = scores.share
        if first_key + share.cols > self.key_end(first_query + share.first_row):
            ptx.keep_branch()
            self._hide(scores, ptx.here(first_query), first_key)

    def _hide(self, scores: Accumulator, first_query: Int32, first_key: Int32) -> None:
        # Tests of constant bits cost less than comparisons: one instruction sets many predicates.
        share, visible = scores.share, {}
        for r in share.thread_rows:
            end = self.key_end(first_query + share.row(r)) - first_key
            count = thread_cols_before(end, ptx.lane() & 3)
            for word, c in enumerate(share.thread_cols[::32]):
                visible[r, word] = ptx.low_bits(maximum(count - c, 0))
        hidden = Float32(float("-inf"))
        scores.update(lambda s, r, c: select(_bit(visible[r, c // 32], c % 32), s, hidden))


def thread_cols_before(end: Index, quad_lane: Index) -> Index:
    """How many of a thread's columns lie before column `end`; not above 0 if `end` is not."""
    return 2 * (end >> 3) + clamp((end & 7) - 2 * quad_lane, 0, 2)


def _bit(word: Int32, index: int) -> bool:
    return word < 0 if index == 31 else (word & (1 << index)) != 0
