"""The kernels of one backward call, in order, and the memory that they pass on."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.attention import tiles
from cute_kernels.attention.config import BackwardKernel, SideKernel, padded_dim
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name

OVERRUN = 128  # a tile reads the statistics of this many queries at most, from any that exists


def prepare(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, diagonal: int, deterministic: bool
) -> Callable[..., None]:
    """Gives `launch(q, k, v, out, dout, lse, dlse, dq, dk, dv, scale)` for these shapes."""
    (batch, q_len, heads, dim), (_, k_len, kv_heads, v_dim) = q.shape, v.shape
    dtype, sm_count = dtype_name(q.dtype), gpu.sm_count
    separate_dq = deterministic or tiles.rows_are_short(gpu, dim, q_len, k_len, diagonal)
    configs = kernels(gpu, dtype, dim, v_dim, separate_dq)
    passes = [(config.gradients, compiler.load(config, gpu.target)) for config in configs]
    fused = configs[0].gradients == "qkv"
    parts = tiles.group_parts(
        gpu, batch * kv_heads * -(-k_len // configs[0].tile.held), heads // kv_heads
    )

    def side(step: str, needed: bool) -> Callable[..., None] | None:
        return compiler.load(SideKernel(step, dtype, gpu.arch), gpu.target) if needed else None

    begin = compiler.load(SideKernel("Prepare", dtype, gpu.arch), gpu.target)
    finish, sum_groups = side("Finish", fused), side("SumGroups", parts > 1)
    statistics_shape = (batch, heads, round_up(q_len, 16) + OVERRUN, 2)
    sums_shape = (batch, heads, -(-q_len // 16) * fused, 16 * dim)

    def launch(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        dout: Tensor,
        lse: Tensor,
        dlse: Tensor,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        scale: float,
    ) -> None:
        statistics = q.new_empty(statistics_shape, dtype=torch.float32)
        sums = statistics.new_empty(sums_shape)
        results = {"q": sums if fused else dq, "k": dk, "v": dv}
        if sum_groups:
            results["k"] = k.new_empty(batch, k_len, kv_heads * parts, dim)
            results["v"] = v.new_empty(batch, k_len, kv_heads * parts, v_dim)
        begin(out, dout, lse, dlse, statistics, sums)
        for gradients, kernel in passes:
            written = [result if name in gradients else None for name, result in results.items()]
            kernel((q, k, v, dout, statistics, *written), scale, diagonal, sm_count)
        if finish:
            finish(sums, dq, scale)
        if sum_groups:
            sum_groups(results["k"], dk)
            sum_groups(results["v"], dv)

    return launch


def kernels(gpu: Gpu, dtype: str, dim: int, v_dim: int, separate_dq: bool) -> list[BackwardKernel]:
    dim, v_dim = (padded_dim(d) if gpu.arch == 90 else round_up(d, 64) for d in (dim, v_dim))
    passes = tiles.backward_passes(gpu, dim, v_dim, separate_dq)
    return [BackwardKernel(dtype, dim, v_dim, gradients, tile) for gradients, tile in passes]
