"""A bias's gradient on Hopper; see `gradient`.

Warps
    consumers   Two warpgroups, with 64 queries each.
    producer    One warp loads the bias, and then the steps of the visits that the band shows.

Barriers
    bias        One step.
    operands    One step for each 64 columns of a visit.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from cute_kernels.attention.kernels.backward.common import Pair, Params
from cute_kernels.attention.kernels.bias.gradient import Arguments, Launcher, Part
from cute_kernels.attention.kernels.bias.tiles import BiasOperand
from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Index
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import (
    WARPGROUP,
    Pipeline,
    follow_previous_kernel,
    publish_barriers,
    register_budget,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline


@dataclass(frozen=True)
class Buffers:
    tiles: tuple[SmemTile, ...]  # Q, dO, K and V, in stages
    operands: Pipeline
    bias: TmaPipeline

    def load(self, args: Arguments, origins: list[tuple[Index, ...]], step: Index) -> None:
        self.operands.reserve(step)
        full = self.operands.expect(step, sum(tile.nbytes for tile in self.tiles))
        for operand, tile, origin in zip(args.operands, self._stage(step), origins, strict=True):
            operand.load(tile, origin, full)

    def multiply(self, mma: Wgmma, products: Pair, step: Index, add: bool) -> None:
        q, dout, k, v = self._stage(step)
        self.operands.wait(step)
        mma.issue(products.x, q, k.T, add)
        mma.issue(products.y, dout, v.T, add)
        mma.wait(*products)
        self.operands.release(step)

    def _stage(self, step: Index) -> list[SmemTile]:
        return [tile.stage(self.operands.stage(step)) for tile in self.tiles]


class Gradient(Launcher):
    def operands(self, matrices: list[tuple[cute.Tensor, int]], params: Params) -> tuple[Any, ...]:
        tma.bind_context()
        own = [TmaOperand.of(x, lines, self.config.dim) for x, lines in matrices]
        return *own, BiasOperand.of(params, self.shape)

    def launch(self, args: Arguments, stream: CUstream) -> None:
        launch(
            self.kernel,
            (args,),
            self.config.name,
            ctas=args.tiles.count,
            threads=self.threads + WARPGROUP,
            stream=stream,
            smem=self.config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        warps, warp = self.config.tile.warps, ptx.warp()
        buffers = self.allocate(args)
        if warp == warps:
            buffers.operands.initialize()
            buffers.bias.initialize()
        publish_barriers()
        follow_previous_kernel()

        producer_registers, consumer_registers = register_budget(2)
        if warp < warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(Part.of(args), buffers, warp)
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == warps:
                self.produce(Part.of(args), buffers)

    def allocate(self, args: Arguments) -> Buffers:
        tile, smem = self.config.tile, SharedMemory(self.config.smem_bytes)
        return Buffers(
            tuple(operand.allocate(smem, tile.stages) for operand in args.operands),
            Pipeline.allocate(smem, tile.stages, tile.warps),
            TmaPipeline.allocate(smem, args.bias.operand, 1, tile.warps),
        )

    @cute.jit
    def produce(self, part: Part, buffers: Buffers) -> None:
        buffers.bias.load(0, part.args.bias.origin(part.start))
        step = Int32(0)
        for i in cutlass.range(part.count, unroll=1):
            visit, meets = part.visit(i)
            if meets:
                for depth in cutlass.range(part.args.depth.value, unroll=1):
                    buffers.load(part.args, part.origins(visit, depth * self.config.dim), step)
                    step += 1

    @cute.jit
    def consume(self, part: Part, buffers: Buffers, warp: Index) -> None:
        mma = Wgmma(gmem.DTYPES[self.config.dtype], self.shape, (2, 1), warp)
        total, depth, step = mma.accumulator(), part.args.depth.value, Int32(0)
        total.clear()
        bias = buffers.bias.wait(0)
        for i in cutlass.range(part.count, unroll=1):
            visit, meets = part.visit(i)
            if meets:
                statistics = part.args.params.row_statistics(visit.work, total.warp_tile)
                products = Pair(mma.accumulator(), mma.accumulator())
                buffers.multiply(mma, products, step, add=False)
                for later in cutlass.range(step + 1, step + depth, unroll=1):
                    buffers.multiply(mma, products, later, add=True)
                part.add(total, products, bias, statistics, visit)
                step += depth
        part.args.store.meet()
        part.write(total, buffers.tiles[0].address)
