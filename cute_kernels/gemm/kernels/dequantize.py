"""Summing the rows of int8 values, and dequantizing, on every architecture."""

import operator
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import ceil_div, quotient, select
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.quantize import codes
from cute_kernels.gemm.blocks.quantize.config import WARP
from cute_kernels.gemm.blocks.quantize.thread_groups import (
    Member,
    ThreadGroups,
    load_or_zeros,
    over_group,
)
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import RUN, SUM_BYTES, DequantizeKernel, RowSumsKernel


class RowSums:
    """A thread group for each row. Its first thread takes the bytes after the last whole 16."""

    def __init__(self, config: RowSumsKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        return gmem.fake_tensor("int8", 4), gmem.fake_tensor("int32", 4, align=4), Int32(0)

    @cute.jit
    def __call__(
        self, x: cute.Tensor, sums: cute.Tensor, group_threads: Int32, stream: CUstream
    ) -> None:
        groups = ThreadGroups.of(group_threads, x.shape[:3])
        groups.launch(self.kernel, (x, sums, groups), self.config, stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, sums: cute.Tensor, groups: ThreadGroups) -> None:
        member = groups.member(cute.arch.block_idx()[0], cute.arch.thread_idx()[0])
        size, leads = groups.size.value, member.active & (member.rank == 0)
        row, length = gmem.address_of(x, (*member.cell, 0)), select(member.active, x.shape[3], 0)
        whole, total = length & -16, Int32(0)
        for first in cutlass.range(16 * member.rank, whole, SUM_BYTES * size, unroll=1):
            total += _sum_vectors(row + Int64(first), 16 * size, whole - first)
        if leads & (whole < length):
            total += _sum_bytes(row + Int64(whole), length - whole)
        scratch = SharedMemory(self.config.smem_bytes).take(self.config.smem_bytes)
        totals = over_group(size, "add", operator.add, [total], scratch)
        ptx.store(gmem.address_of(sums, (*member.cell, 0)), totals, when=leads)


def _sum_vectors(address: Int64, step: Int32, room: Int32) -> Int32:
    offsets, total = [i * step for i in range(SUM_BYTES // 16)], Int32(0)
    vectors = [load_or_zeros(address + Int64(x), "global.v4.b32", 4, x < room) for x in offsets]
    for vector in vectors:
        for word in vector:
            text = "dp4a.s32.s32 $0, $1, 0x01010101, $2;"
            (total,) = ptx.asm(text, [word, total], [Int32], pure=True)
    return total


def _sum_bytes(address: Int64, count: Int32) -> Int32:
    return sum(load_or_zeros(address + i, "global.s8", 1, i < count)[0] for i in range(15))


class Dequantize:
    """A warp for each run of a row, an element at a time."""

    def __init__(self, config: DequantizeKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        given = self.config.scale, self.config.zero
        scales = (gmem.fake_tensor("float32", 4, align=4) if x else None for x in given)
        out = gmem.fake_tensor(self.config.dtype, 4, align=2)
        return gmem.fake_tensor("uint8", 4, align=1), *scales, out

    @cute.jit
    def __call__(
        self, values: cute.Tensor, scale: Any, zero: Any, out: cute.Tensor, stream: CUstream
    ) -> None:
        groups = ThreadGroups.of(Int32(WARP), (*out.shape[:3], ceil_div(out.shape[3], RUN)))
        groups.launch(self.kernel, (values, scale, zero, out, groups), self.config, stream)

    @cute.kernel
    def kernel(
        self, values: cute.Tensor, scale: Any, zero: Any, out: cute.Tensor, groups: ThreadGroups
    ) -> None:
        member = groups.member(cute.arch.block_idx()[0], cute.arch.thread_idx()[0])
        _dequantize(self.config.values_dtype, member, values, scale, zero, out)


def _dequantize(
    dtype: str, member: Member, values: cute.Tensor, scale: Any, zero: Any, out: cute.Tensor
) -> None:
    *row, run = member.cell
    places = [(*row, run * RUN + member.rank + i) for i in range(0, RUN, WARP)]
    results = [codes.decode(dtype, gmem.read(values, place)) for place in places]
    for tensor, apply in (zero, operator.sub), (scale, operator.mul):
        if tensor is not None:
            results = list(map(apply, results, [_read_scale(tensor, out, x) for x in places]))
    for place, result in zip(places, results, strict=True):
        inputs = [gmem.address_of(out, place), ptx.pack(out.element_type, result, result)]
        ptx.asm("st.global.b16 [$0], $1;", inputs, when=member.active & (place[3] < out.shape[3]))


def _read_scale(tensor: cute.Tensor, out: cute.Tensor, place: tuple[Int32, ...]) -> Float32:
    inner = [
        select(tensor.shape[dim] == out.shape[dim], place[dim], quotient(place[dim], BLOCK))
        for dim in (2, 3)
    ]
    return gmem.read(tensor, (*place[:2], *inner))
