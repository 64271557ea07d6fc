"""Rotary embedding, which the append applies to new keys, and a small kernel to the queries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.arguments import fake_aux
from cute_kernels.attention.kernels.config import RotateKernel
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.seqlen import Sequences
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, maximum, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.gemm.blocks.quantize.codes import exactly
from cute_kernels.gemm.blocks.quantize.config import PIECE, SHARED_BLOCK
from cute_kernels.gemm.blocks.quantize.thread_groups import ThreadGroups, load_or_zeros


@dataclass(frozen=True)
class Rotary:
    cos: cute.Tensor  # (positions, pairs)
    sin: cute.Tensor
    interleaved: Constexpr[bool]

    @staticmethod
    def of(options: Options) -> "Rotary | None":
        if options.rotary_cos is None:
            return None
        interleaved = options.rotary_interleaved is not None
        return Rotary(options.rotary_cos, options.rotary_sin, interleaved)

    def turn(self, piece: Any, x: cute.Tensor, at: Sequence[Index], position: Index) -> list[Int32]:
        """`piece` is the words of `x` from `at` on. It rounds as separate products and sums do."""
        dtype, pairs, position = x.element_type, self.cos.shape[1], maximum(position, 0)
        values = [value for word in piece for value in ptx.unpack(dtype, word)]
        results = []
        for i, value in enumerate(values):
            col = at[3] + i
            if self.interleaved:
                is_second, pair, partner = i % 2 == 1, col >> 1, values[i ^ 1]
            else:
                is_second = col >= pairs
                pair = select(is_second, col - pairs, col)
                partner = gmem.read(x, (*at[:3], select(is_second, pair, col + pairs)))
            cos, sin = (gmem.read(table, (position, pair)) for table in (self.cos, self.sin))
            crossed = exactly("mul.rn", partner, select(is_second, sin, -sin))
            turned = exactly("add.rn", exactly("mul.rn", value, cos), crossed)
            results.append(Float32(select(col < 2 * pairs, turned, value)))
        return [ptx.pack(dtype, *results[i : i + 2]) for i in range(0, PIECE, 2)]


class RotateQueries:
    """A thread group takes one token's query in one head, and each thread a piece of it."""

    def __init__(self, config: RotateKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        q, rotated = (gmem.fake_tensor(self.config.dtype, 4) for _ in range(2))
        lengths, aux = gmem.fake_tensor("int32", 1, align=1), fake_aux(self.config.features)
        return q, rotated, lengths, Int32(0), Int32(0), Int32(0), aux

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        rotated: cute.Tensor,
        lengths: cute.Tensor,
        capacity: Int32,
        added: Int32,
        group_threads: Int32,
        aux: Any,
        stream: CUstream,
    ) -> None:
        groups, options = (
            ThreadGroups.of(group_threads, q.shape[:3]),
            self.config.features.restore(aux),
        )
        sequences = Sequences.of(q.shape, capacity, lengths, added, options)
        launch(
            self.kernel,
            (q, rotated, sequences, Rotary.of(options), groups),
            self.config.name,
            ctas=groups.blocks,
            threads=groups.threads,
            max_number_threads=(SHARED_BLOCK, 1, 1),
            stream=stream,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(
        self,
        q: cute.Tensor,
        rotated: cute.Tensor,
        sequences: Sequences,
        rotary: Rotary,
        groups: ThreadGroups,
    ) -> None:
        member = groups.member(cute.arch.block_idx()[0], cute.arch.thread_idx()[0])
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        at, offset = (*member.cell, PIECE * member.rank), Int64(2 * PIECE * member.rank)
        source, destination = (gmem.address_of(x, (*at[:3], 0)) + offset for x in (q, rotated))
        exists = member.active & (at[3] < q.shape[3])
        piece = load_or_zeros(source, "global.v4.b32", 4, exists)
        queries, token = sequences.queries.owner(at[0], at[1])
        position = sequences.keys_of(queries).length - queries.length + token
        ptx.store(destination, rotary.turn(piece, q, at, position), when=exists)
