"""A stable counting sort of the pairs by expert, so the same ids always give the same order.

Each warp has a run of pairs, and its own counter for each expert in shared memory. A first launch
counts each CTA's pairs, unless there is only one. The second turns the counters into first slots.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute

from cute_kernels.device import gmem, ptx, search
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, select
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.kernels.moe.config import SortKernel


class Sort:
    def __init__(self, config: SortKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        results = tuple(gmem.fake_tensor("int32", 1, 4) for _ in range(4))
        return (
            gmem.fake_tensor(self.config.dtype, 1, 4),
            Int32(0),
            results,
            gmem.fake_tensor("int32", 2, 4),
        )

    @cute.jit
    def __call__(
        self, ids: cute.Tensor, top: Int32, results: tuple, counts: cute.Tensor, stream: CUstream
    ) -> None:
        config, ctas = self.config, counts.shape[0]
        shape, size = (ctas, 32 * config.warps, stream), config.smem_bytes
        if ctas > 1:
            launch(self.count, (ids, counts), "moe_count", *shape, smem=size)
        launch(self.place, (ids, Divisor.of(top), results, counts), config.name, *shape, smem=size)

    @cute.kernel
    def count(self, ids: cute.Tensor, counts: cute.Tensor) -> None:
        cta, threads = Cta.counted(self.config, ids, counts), 32 * self.config.warps
        for expert in cutlass.range(cute.arch.thread_idx()[0], counts.shape[1], threads, unroll=1):
            address = gmem.address_of(counts, (cute.arch.block_idx()[0], expert))
            ptx.store(address, [sum(cta.of_warps(expert))])

    @cute.kernel
    def place(self, ids: cute.Tensor, top: Divisor, results: tuple, counts: cute.Tensor) -> None:
        cta, start = Cta.counted(self.config, ids, counts), Int32(0)
        for first in cutlass.range(0, counts.shape[1], 32 * self.config.warps, unroll=1):
            start = cta.to_slots(first + cute.arch.thread_idx()[0], start, results[0])
        for pair in cutlass.range(cta.first, cta.end, 32, unroll=1):
            cta.place(pair + ptx.lane(), top, results[1:])


@dataclass(frozen=True)
class Cta:
    ids: cute.Tensor
    counts: cute.Tensor
    counters: Int32
    totals: Int32  # a word for each warp
    first: Index  # of this warp's pairs
    end: Index
    config: Constexpr[SortKernel]

    @staticmethod
    def counted(config: SortKernel, ids: cute.Tensor, counts: cute.Tensor) -> "Cta":
        smem, each = (
            SharedMemory(config.smem_bytes),
            ceil_div(ids.shape[0], counts.shape[0] * config.warps),
        )
        first = (cute.arch.block_idx()[0] * config.warps + ptx.warp()) * each
        buffers = smem.take(config.smem_bytes - 32), smem.take(32)
        cta = Cta(
            ids, counts, buffers[0], buffers[1], first, minimum(first + each, ids.shape[0]), config
        )
        cta.count()
        return cta

    @property
    def foreign(self) -> Index:
        return self.counts.shape[1] - 1

    def counter(self, warp: Index, expert: Index) -> Int32:
        return self.counters + 4 * (warp * (self.config.experts + 4) + expert)

    def expert_of(self, pair: Index) -> Int32:
        given = gmem.read(self.ids, [pair])
        return select((given >= 0) & (given < self.foreign), Int32(given), self.foreign)

    @cute.jit
    def count(self) -> None:
        warp = ptx.warp()
        for expert in cutlass.range(ptx.lane(), self.foreign + 1, 32, unroll=1):
            ptx.store(self.counter(warp, expert), [0])
        cute.arch.sync_warp()
        for pair in cutlass.range(self.first + ptx.lane(), self.end, 32, unroll=4):
            ptx.asm("red.shared.add.s32 [$0], 1;", [self.counter(warp, self.expert_of(pair))])
        cute.arch.sync_threads()

    def of_warps(self, expert: Index) -> list[Int32]:
        return [ptx.load(self.counter(i, expert), Int32)[0] for i in range(self.config.warps)]

    @cute.jit
    def to_slots(self, expert: Index, start: Int32, ends: cute.Tensor) -> Int32:
        """By all threads, for an expert each. They take the slots from `start` to the result."""
        own, before = self.of_warps(minimum(expert, self.foreign)), Int32(0)
        total, cta = sum(own), cute.arch.block_idx()[0]
        for other in cutlass.range(self.counts.shape[0], unroll=8):
            count = select(other == cta, 0, gmem.read(self.counts, (other, expert)))
            total, before = total + count, before + select(other < cta, count, 0)
        return self._scan(expert, (total, before, own), start, ends)

    def _scan(self, expert: Index, sizes: tuple, start: Int32, ends: cute.Tensor) -> Int32:
        (total, before, own), exists = sizes, expert <= self.foreign
        earlier, everyone = search.scan(select(exists, total, 0), self.totals, self.config.warps)
        is_first = (cute.arch.block_idx()[0] == 0) & (expert < self.foreign)
        ptx.store(gmem.address_of(ends, [expert]), [start + earlier + total], when=is_first)
        for warp in range(self.config.warps):
            slot = start + earlier + before + sum(own[:warp])
            ptx.store(self.counter(warp, expert), [slot], when=exists)
        cute.arch.sync_threads()
        return start + everyone

    def place(self, pair: Index, top: Divisor, results: tuple) -> None:
        exists, (order, tokens, slots) = pair < self.end, results
        expert = select(exists, self.expert_of(pair), self.foreign + 1)
        (peers,) = ptx.asm("match.any.sync.b32 $0, $1, -1;", [expert], [Int32])
        counter, earlier = self.counter(ptx.warp(), expert), peers & ptx.low_bits(ptx.lane())
        slot = ptx.load(counter, Int32)[0] + cute.arch.popc(earlier)
        cute.arch.sync_warp()
        ptx.store(counter, [slot + cute.arch.popc(peers)], when=earlier == 0)
        cute.arch.sync_warp()
        ptx.store(gmem.address_of(order, [slot]), [pair], when=exists)
        ptx.store(gmem.address_of(tokens, [slot]), [top.divmod(pair)[0]], when=exists)
        own = select(expert == self.foreign, -1, slot)
        ptx.store(gmem.address_of(slots, [pair]), [own], when=exists)
