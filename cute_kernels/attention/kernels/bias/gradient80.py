"""A bias's gradient with `mma.sync`; see `gradient`. All warps both load and multiply.

Hopper takes it too where a tile has few visits: with several CTAs on an SM, one's start and end
hide behind the others.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from cute_kernels.attention.kernels.backward.common import Pair, Params
from cute_kernels.attention.kernels.bias.gradient import Arguments, Launcher, Part
from cute_kernels.attention.kernels.bias.tiles import BiasOperand
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, remainder
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import AsyncOperand


class Gradient(Launcher):
    def operands(self, matrices: list[tuple[cute.Tensor, int]], params: Params) -> tuple[Any, ...]:
        own = [AsyncOperand(x, lines, self.config.dim, self.threads, True) for x, lines in matrices]
        return *own, BiasOperand.of(params, self.shape, self.threads)

    def launch(self, args: Arguments, stream: CUstream) -> None:
        launch(
            self.kernel,
            (args,),
            self.config.name,
            ctas=args.tiles.count,
            threads=self.threads,
            stream=stream,
            smem=self.config.smem_bytes,
            max_number_threads=(self.config.threads_per_sm, 1, 1),  # which bounds registers
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        part, depth, smem = Part.of(args), args.depth.value, SharedMemory(self.config.smem_bytes)
        loop, bias = Loop.of(self, part, smem), args.bias.operand.allocate(smem)
        total = loop.mma.accumulator()
        total.clear()
        args.bias.load(bias, part.start)
        for step in cutlass.range(loop.stages - 1, unroll=1):
            loop.load(step)
        for i in cutlass.range(part.count, unroll=1):
            visit, meets = part.visit(i)
            statistics = args.params.row_statistics(visit.work, total.warp_tile)
            products = Pair(loop.mma.accumulator(), loop.mma.accumulator())
            loop.advance(products, i * depth, add=False)
            for step in cutlass.range(i * depth + 1, (i + 1) * depth, unroll=1):
                loop.advance(products, step, add=True)
            if meets:
                part.add(total, products, bias, statistics, visit)
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        part.write(total, loop.tiles[0].address)


@dataclass(frozen=True)
class Loop:
    """Its steps count from the start of the part."""

    part: Part
    stages: int
    tiles: tuple[SmemTile, ...]
    mma: WarpMma

    @staticmethod
    def of(program: Gradient, part: Part, smem: SharedMemory) -> "Loop":
        config, stages = program.config, program.config.tile.stages
        tiles = tuple(operand.allocate(smem, stages) for operand in part.args.operands)
        mma = WarpMma(gmem.DTYPES[config.dtype], program.shape, (2, 2), ptx.warp())
        return Loop(part, stages, tiles, mma)

    @cute.jit
    def load(self, step: Index) -> None:
        i, depth = self.part.args.depth.divmod(step)
        visit, meets = self.part.visit(i)
        if meets & (i < self.part.count):
            self._load(self.part.origins(visit, depth * self.tiles[0].width), step)
        cute.arch.cp_async_commit_group()

    def advance(self, products: Pair, step: Index, add: bool) -> None:
        cute.arch.cp_async_wait_group(self.stages - 2)
        cute.arch.sync_threads()
        self.load(step + self.stages - 1)
        q, dout, k, v = self._stage(step)
        self.mma.issue(products.x, q, k.T, add)
        self.mma.issue(products.y, dout, v.T, add)

    def _load(self, origins: list[tuple[Index, ...]], step: Index) -> None:
        for operand, tile, at in zip(
            self.part.args.operands, self._stage(step), origins, strict=True
        ):
            operand.load(tile, at)

    def _stage(self, step: Index) -> list[SmemTile]:
        return [tile.stage(remainder(step, self.stages)) for tile in self.tiles]
