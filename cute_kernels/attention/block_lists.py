"""Lists, for each tile of rows, the blocks of columns that the masks leave something of.

One CTA writes one list. Its warps classify a block each at a time, and the first then closes the
holes that hidden blocks leave. The attention kernel loads no other block, and masks only the
partial ones.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.config import ListKernel
from cute_kernels.attention.extras import Window
from cute_kernels.attention.mask import Band, Corner, masks_of
from cute_kernels.attention.problem import fake_extras, fake_window
from cute_kernels.attention.walk import band_of, nth_block
from cute_kernels.device import barriers, gmem, ptx
from cute_kernels.device.integers import Index, quotient, remainder, select

WARPS = 8
HIDDEN = -1


class ListBlocks:
    def __init__(self, config: ListKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        lists = gmem.fake_tensor("int32", 4, align=4)
        return lists, Int32(0), Int32(0), fake_window(), fake_extras(self.config.features)

    @cute.jit
    def __call__(
        self,
        lists: cute.Tensor,
        q_len: Int32,
        k_len: Int32,
        window: tuple,
        picked: tuple,
        stream: CUstream,
    ) -> None:
        config, extras = self.config, self.config.features.restore(picked)
        lengths = (k_len, q_len) if const_expr(config.by_keys) else (q_len, k_len)
        band = band_of(Window(*window), *lengths, config.by_keys)
        self.kernel.set_name_prefix(config.name)
        masks = masks_of(extras, config.by_keys, config.forward)
        self.kernel(band, masks, lists, extras.counter).launch(
            grid=(lists.shape[0] * lists.shape[1] * lists.shape[2], 1, 1),
            block=(32 * WARPS, 1, 1),
            use_pdl=config.arch == 90,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, band: Band, masks: tuple, lists: cute.Tensor, counter: Any) -> None:
        if const_expr(self.config.arch == 90):
            barriers.follow_previous_kernel()
        tile, index = self.config.tile, cute.arch.block_idx()[0]
        head, slot = quotient(index, lists.shape[2]), remainder(index, lists.shape[2])
        batch, head = quotient(head, lists.shape[1]), remainder(head, lists.shape[1])
        start = gmem.address_of(lists, (batch, head, slot, 0))

        first, count = band.blocks(slot * tile[0], tile)
        for i in cutlass.range(ptx.warp(), count, WARPS, unroll=2):
            col = nth_block(first, count, i, self.config.by_keys) * tile[1]
            entry = self.classify(masks, Corner(batch, head, slot * tile[0], col))
            ptx.store(start + Int64(4 + 4 * i), [entry], when=ptx.lane() == 0)
        cute.arch.sync_threads()
        if ptx.warp() == 0:
            ptx.store(start, [self.close_holes(start + 4, count)], when=ptx.lane() == 0)
            if const_expr(counter is not None):
                ptx.store(gmem.address_of(counter, [0]), [0], when=(index == 0) & (ptx.lane() == 0))

    def classify(self, masks: tuple[Any, ...], corner: Corner) -> Index:
        some, every = True, True
        for mask in masks:
            in_part, in_whole = mask.classify(corner, self.config.tile)
            some, every = in_part & some, in_whole & every
        return select(some, corner.col + select(every, 0, 1), HIDDEN)

    @cute.jit
    def close_holes(self, entries: Int64, count: Index) -> Index:
        lane, kept = ptx.lane(), Int32(0)
        for i in cutlass.range(0, count, 32, unroll=1):
            entry = Int32(HIDDEN)
            if i + lane < count:
                entry = ptx.load(entries + Int64(4 * (i + lane)), Int32)[0]
            keepers = Int32(cute.arch.vote_ballot_sync(entry != HIDDEN))
            place = kept + Int32(cute.arch.popc(keepers & ptx.low_bits(lane)))
            ptx.store(entries + Int64(4 * place), [entry], when=entry != HIDDEN)
            kept += Int32(cute.arch.popc(keepers))
        return kept
