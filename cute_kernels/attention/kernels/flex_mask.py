"""From FlexAttention's block mask to ours.

`Mark` turns its lists into a state for each block, which a mask function can read. `Evaluate`
writes a function's values as the bits and cells of `block_sparse`.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from cute_kernels.attention.kernels.block_sparse import WARPS, Patch, Program, store_cells
from cute_kernels.attention.kernels.config import (
    CELL,
    FULL,
    GROUP,
    PARTIAL,
    EvaluateKernel,
    MarkKernel,
)
from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.mask_function import MaskFunction
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, ceil_div, minimum, quotient, remainder, select
from cute_kernels.device.launch import launch
from cute_kernels.device.lowering import Function, fake_captures
from cute_kernels.gemm.blocks.fragments import WarpTile

STRIPS = CELL // 16


class Mark:
    """A warp takes one row of blocks. An index outside it marks nothing."""

    def __init__(self, config: MarkKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        lists = [tuple(gmem.fake_tensor("int32", rank, align=4) for rank in (3, 4)) for _ in "pf"]
        return gmem.fake_tensor("uint8", 4, align=1), *lists

    @cute.jit
    def __call__(self, states: cute.Tensor, partial: tuple, full: tuple, stream: CUstream) -> None:
        ctas = ceil_div(states.shape[0] * states.shape[1] * states.shape[2], WARPS)
        launch(self.kernel, (states, partial, full), self.config.name, ctas, 32 * WARPS, stream)

    @cute.kernel
    def kernel(self, states: cute.Tensor, partial: tuple, full: tuple) -> None:
        index = cute.arch.block_idx()[0] * WARPS + ptx.warp()
        head, row = quotient(index, states.shape[2]), remainder(index, states.shape[2])
        at = quotient(head, states.shape[1]), remainder(head, states.shape[1]), row
        if at[0] < states.shape[0]:
            for first in cutlass.range(0, states.shape[3], 32):
                _set_state(states, at, first + ptx.lane(), 0, True)
            _mark(states, at, partial, PARTIAL)
            _mark(states, at, full, FULL)


@cute.jit
def _mark(states: cute.Tensor, at: tuple, listed: tuple, state: int) -> None:
    counts, indices = listed
    count = minimum(gmem.read(counts, at), indices.shape[3])
    cute.arch.sync_warp()
    for first in cutlass.range(0, count, 32):
        entry = first + ptx.lane()
        _set_state(states, at, gmem.read(indices, (*at, entry)), state, entry < count)


def _set_state(states: cute.Tensor, at: tuple, col: Index, state: int, when: Flag) -> None:
    inside = (col >= 0) & (col < states.shape[3]) & when
    ptx.asm("st.global.u8 [$0], $1;", [gmem.address_of(states, (*at, col)), state], when=inside)


class Evaluate(Program):
    """A patch's words are those that a warp tile of its size has."""

    config: EvaluateKernel
    height = CELL

    def arguments(self) -> tuple[Any, ...]:
        captures = fake_captures(self.config.mask_mod)
        return gmem.fake_tensor("int32", 5), gmem.fake_tensor("uint8", 4), Int32(0), captures

    @cute.jit
    def __call__(
        self, bits: cute.Tensor, cells: cute.Tensor, cols: Int32, captures: Any, stream: CUstream
    ) -> None:
        mask = MaskFunction(Function.of(self.config.mask_mod, captures), False)
        self.launch(self.kernel, bits, (mask, bits, cells, cols), stream)

    @cute.kernel
    def kernel(
        self, mask: MaskFunction, bits: cute.Tensor, cells: cute.Tensor, cols: Int32
    ) -> None:
        tile = self.start(bits)
        if tile.batch < bits.shape[0]:
            place = tile.batch, tile.head, tile.row, tile.group * GROUP
            some, every = mask.bound(BlockStart(*place, bits.shape[2], cols), (CELL, GROUP))
            if some & (every ^ True):
                coords = Coords(WarpTile(0, 0, STRIPS, 16, GROUP), *place)
                _store(bits, cells, tile, cols, list(mask.visible(coords).values()))
            else:
                _store(bits, cells, tile, cols, [select(some, -1, 0)] * 2 * STRIPS)


def _store(bits: cute.Tensor, cells: cute.Tensor, tile: Patch, cols: Int32, words: list) -> None:
    place, visible, hidden = ptx.lane() & 3, Int32(0), Int32(0)
    existing = tile.existing(cols, place)
    for r, word in enumerate(words):
        row = tile.row + 8 * r + (ptx.lane() >> 2)
        first = cute.arch.shuffle_sync(word, ptx.lane() & ~3) & 1  # a single column fills all bits
        tile.store(bits, row, place, [select(cols == 1, -first, word & existing)])
        own = select(row < bits.shape[2], existing, 0)
        visible, hidden = visible | word & own, hidden | ~word & own
    store_cells(cells, tile, visible, hidden)
