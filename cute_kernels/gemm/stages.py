"""A GEMM's ring of stages in shared memory, and what is done to one besides loading operands."""

from dataclasses import dataclass
from typing import Any

from cutlass import cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.smem import Run, SharedMemory, Tile
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.factors import Staged
from cute_kernels.gemm.groups import GroupPart, clear_outside
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.products import Stage
from cute_kernels.gemm.quantization import COARSE

CLEARED = 8  # a named barrier, past those of `Turns`


def make_mma(kind: Any, config: GemmKernel, warp: Index) -> Any:
    """`kind` is `Wgmma` or `WarpMma`."""
    tile, names = (
        config.tile,
        config.dtypes[1:] * 2 if config.method == "decoded" else config.dtypes,
    )
    a, b = (gmem.DTYPES[name] for name in names)
    return kind(a, (tile.m, tile.n), tile.grid, warp, b, config.fp8_cores)


@dataclass(frozen=True)
class Stages:
    problem: Problem
    a: Any  # a Tile, or an int4 weight's Run
    b: Tile
    factors: tuple[Run, ...]

    @staticmethod
    def allocate(smem: SharedMemory, problem: Problem, a: Any, b: Any) -> "Stages":
        config, count = problem.config, problem.config.tile.stages
        operands = a.allocate(smem, count), b.allocate(smem, count, config.b_pieces)
        return Stages(
            problem, *operands, tuple(smem.run(4 * n, count) for n in config.staged.values())
        )

    def __getitem__(self, stage: Index) -> Stage:
        config, a, b = self.problem.config, self.a.stage(stage), self.b.stage(stage)
        factors = {
            name: Staged(run.stage(stage).address, factor.spread)
            for name, factor, run in self._factors()
        }
        return Stage(a if config.a_k_major else a.T, b.T if config.b_k_major else b, factors)

    @property
    def sides_with_factors(self) -> set[int]:
        return {name.endswith("b") for name in self.problem.config.staged}

    def gather_factors(
        self, side: int, stage: Index, start: Any, thread: Index, threads: int
    ) -> None:
        for name, factor, run in self._factors():
            if name.endswith("b") == side:
                pitch = COARSE if side and factor.spread.across != "each" else 1
                factor.copy(run.stage(stage), start, pitch, thread, threads)

    def _factors(self) -> list[Any]:
        return list(
            zip(self.problem.config.staged, self.problem.factors, self.factors, strict=True)
        )

    def keep_to_group(self, stage: Index, part: Any, step: Index) -> None:
        """By all warps that multiply, once the stage of the part's `step`-th step has arrived."""
        if self.problem.config.groups == "depth":
            self._clear_neighbours(
                stage, part, (part.first_step + step) * self.problem.config.tile.k
            )

    @cute.jit
    def _clear_neighbours(self, stage: Index, part: GroupPart, k: Index) -> None:
        config, limits = self.problem.config, (part.start - k, part.end - k)
        threads = 32 * config.tile.warps
        if (limits[0] > 0) | (limits[1] < config.tile.k):
            clear_outside(self.a.stage(stage), config.a_k_major, *limits, threads)
            clear_outside(self.b.stage(stage), config.b_k_major, *limits, threads)
            fence = "fence.proxy.async.shared::cta;" * (config.tile.arch == 90)
            ptx.asm(f"{fence} bar.sync {CLEARED}, {threads};")
