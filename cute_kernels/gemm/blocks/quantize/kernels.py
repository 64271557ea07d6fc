"""Quantizing, on every architecture. Memory bandwidth is the limit.

A thread group loads its tile into registers, finds the bounds of its block, and writes the scale
and the values. What lies outside the tensor reads as 0, which every block's range includes anyway.

Bounds are the bits of floats without a sign. As integers they have the same order, with NaN on top.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, ceil_div, maximum, select
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.quantize import codes
from cute_kernels.gemm.blocks.quantize.codes import exactly
from cute_kernels.gemm.blocks.quantize.config import (
    APPLY,
    MEASURE,
    PIECE,
    SQUARE_GROUP,
    WARP,
    QuantizeKernel,
)
from cute_kernels.gemm.blocks.quantize.thread_groups import (
    Member,
    ThreadGroups,
    load_or_zeros,
    over_group,
)
from cute_kernels.gemm.blocks.sizes import BLOCK

LARGEST = {"int8": 127.0, codes.E4M3: 448.0, codes.E5M2: 57344.0}
SMALLEST_SCALE = 2.0**-126
ACROSS = BLOCK // PIECE  # threads along a row of a square

Words = Sequence[Int32]


@dataclass(frozen=True)
class Footprint:
    """Where a thread's pieces lie, and which scale it holds."""

    first: Sequence[Index]
    step: tuple[Index, Index]  # in rows and columns
    rooms: Sequence[Index]  # for each piece, how many elements follow its start in the tensor
    scale: Sequence[Index]
    has_scale: Flag
    writes_scale: Flag

    @staticmethod
    def of(
        config: QuantizeKernel, member: Member, group_threads: Index, shape: Sequence[Index]
    ) -> "Footprint":
        (*batch, down, across), rank = member.cell, member.rank
        if config.tile == "row":
            row, column = down, (across * config.pieces * group_threads + rank) * PIECE
            step = 0, group_threads * PIECE
        else:
            row, column = down * BLOCK + rank // ACROSS, across * BLOCK + rank % ACROSS * PIECE
            step = SQUARE_GROUP // ACROSS, 0
        rooms = [
            select(
                member.active & (row + i * step[0] < shape[2]), shape[3] - column - i * step[1], 0
            )
            for i in range(config.pieces)
        ]
        has_scale, writes_scale = member.active, member.active & (rank == 0)
        if config.tile == "columns":
            across = across * BLOCK + rank
            has_scale = writes_scale = (rank < BLOCK) & (across < shape[3])
        scale = *batch, down, across
        return Footprint((*batch, row, column), step, rooms, scale, has_scale, writes_scale)

    def addresses(self, tensor: cute.Tensor) -> list[Int64]:
        first = gmem.address_of(tensor, self.first)
        step = sum(Int64(x) * y for x, y in zip(self.step, tensor.stride[2:], strict=True))
        return [first + step * (i * gmem.itemsize(tensor)) for i in range(len(self.rooms))]


class Quantize:
    def __init__(self, config: QuantizeKernel) -> None:
        self.config = config
        self.kind = gmem.DTYPES[config.dtype]
        self.per_word = 32 // self.kind.width
        self.by_column = config.tile == "columns"

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        dtypes = config.dtype, "uint8", "float32", None if config.symmetric else "int8", "float32"
        tensors = (dtype and gmem.fake_tensor(dtype, 4, align=1) for dtype in dtypes)
        return *tensors, Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        values: cute.Tensor,
        scale: cute.Tensor,
        zero: Any,
        bounds: cute.Tensor,
        group_threads: Int32,
        step: Int32,
        stream: CUstream,
    ) -> None:
        across = ceil_div(scale.shape[3], BLOCK if self.by_column else 1)
        groups = ThreadGroups.of(group_threads, (*scale.shape[:3], across))
        arguments = x, values, scale, zero, bounds, groups, step
        groups.launch(self.kernel, arguments, self.config, stream, self.config.resident)

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        values: cute.Tensor,
        scale: cute.Tensor,
        zero: Any,
        bounds: cute.Tensor,
        groups: ThreadGroups,
        step: Int32,
    ) -> None:
        block = cute.arch.block_idx()[0]
        # What MEASURE read last is still in L2.
        block = select(step == APPLY, cute.arch.grid_dim()[0] - 1 - block, block)
        member = groups.member(block, cute.arch.thread_idx()[0])
        footprint = Footprint.of(self.config, member, groups.size.value, x.shape)
        pieces = self.load(x, footprint)
        places = self.places(bounds, footprint)
        known = _read_bounds(places, footprint.has_scale & (step == APPLY))
        smem = SharedMemory(self.config.smem_bytes)
        found = self.measure(pieces, groups.size.value, smem)
        _raise_bounds(places, found, footprint.writes_scale & (step == MEASURE))
        exchange = smem.take(self.config.bounds * BLOCK * 4 * self.by_column)
        if step != MEASURE:
            factors = self.choose(list(map(maximum, known, found)), scale, zero, footprint)
            self.store(values, footprint, pieces, self.per_column(factors, exchange))

    def load(self, x: cute.Tensor, footprint: Footprint) -> list[Words]:
        pieces: list[Words] = []
        itemsize = gmem.itemsize(x)
        for address, room in zip(footprint.addresses(x), footprint.rooms, strict=True):
            if self.config.vectors:
                access, starts = "global.L2::128B.v4.b32", range(0, PIECE * itemsize, 16)
                parts = [load_or_zeros(address + i, access, 4, room > 0) for i in starts]
            else:
                access, step = f"global.u{self.kind.width}", x.stride[3] * itemsize
                parts = [
                    load_or_zeros(address + step * j, access, 1, room > j) for j in range(PIECE)
                ]
            words = [word for part in parts for word in part]
            if len(words) * self.per_word > PIECE:
                words = [words[j] | (words[j + 1] << 16) for j in range(0, PIECE, 2)]
            pieces.append(words)
        return pieces

    def places(self, bounds: cute.Tensor, footprint: Footprint) -> list[Int64]:
        start, count = Int64(bounds.iterator.toint()), self.config.bounds
        offset = gmem.address_of(bounds, footprint.scale) - start
        return [start + offset * count + 4 * i for i in range(count)]

    def floats(self, words: Words) -> list[Float32]:
        if self.kind is Float32:
            return [word.bitcast(Float32) for word in words]
        return [value for word in words for value in ptx.unpack(self.kind, word)]

    def extreme(self, operation: str, words: Words) -> Int32:
        """Of the words and 0, for each element of a word."""
        text = (
            f"{operation}.NaN.{ptx.TYPE_NAMES[self.kind]}{'x2' * (self.per_word - 1)} $0, $1, $2;"
        )
        return reduce(lambda a, b: ptx.asm(text, [a, b], [Int32], pure=True)[0], words, Int32(0))

    def measure(self, pieces: list[Words], group_threads: Int32, smem: SharedMemory) -> list[Int32]:
        """The bounds within this tile of the block whose scale the thread holds."""
        whole = [[word for piece in pieces for word in piece]]
        groups = list(zip(*pieces, strict=True)) if self.by_column else whole
        extremes = ([self.extreme(side, group) for group in groups] for side in ("max", "min"))
        sides = [[x.bitcast(Int32) & 0x7FFFFFFF for x in self.floats(side)] for side in extremes]
        if self.config.symmetric:
            sides = [list(map(maximum, *sides))]
        if self.by_column:
            return _over_columns(sides, smem)
        own = [reduce(maximum, side) for side in sides]
        return over_group(group_threads, "max", maximum, own, smem.take(self.config.smem_bytes))

    def choose(
        self, bounds: Words, scale: cute.Tensor, zero: Any, footprint: Footprint
    ) -> list[Any]:
        """Writes the scale and zero point, and gives the scale's reciprocal and the zero point."""
        sides = [bound.bitcast(Float32) for bound in bounds]
        levels = LARGEST[self.config.values_dtype] if self.config.symmetric else 255.0
        parts = [exactly("mul.rn", side, 1 / levels) for side in sides]
        unit = exactly("add.rn", *parts) if len(parts) > 1 else parts[0]
        unit = exactly("max.NaN", unit, SMALLEST_SCALE)
        ptx.store(gmem.address_of(scale, footprint.scale), [unit], when=footprint.writes_scale)
        inverse = exactly("rcp.rn", unit)
        if self.config.symmetric:
            return [inverse]
        point = codes.nearest_integer(exactly("mul.rn", sides[1], inverse)) - 128
        _store_byte(gmem.address_of(zero, footprint.scale), point, footprint.writes_scale)
        return [inverse, point]

    def per_column(self, factors: list[Any], exchange: Int32) -> list[list[Any]]:
        """Each factor for each column of the thread's pieces."""
        if not self.by_column:
            return [[factor] * PIECE for factor in factors]
        thread = cute.arch.thread_idx()[0]
        for i, factor in enumerate(factors):
            ptx.store(exchange + 4 * (i * BLOCK + thread), [factor], when=thread < BLOCK)
        cute.arch.sync_threads()
        own = exchange + 4 * PIECE * (thread % ACROSS)
        return [
            [x for j in (0, 16) for x in ptx.load(own + 4 * i * BLOCK + j, type(factor), 4)]
            for i, factor in enumerate(factors)
        ]

    def encode(self, piece: Words, inverses: list[Float32], zeros: Words = ()) -> Words:
        dtype, instructions = self.config.values_dtype, self.config.fp8_instructions
        scaled = [
            exactly("mul.rn", *pair) for pair in zip(self.floats(piece), inverses, strict=True)
        ]
        if dtype != "int8":
            return [codes.pack_fp8(dtype, scaled[j : j + 4], instructions) for j in (0, 4)]
        integers = [codes.nearest_integer(value) for value in scaled]
        if zeros:
            integers = [value + zero for value, zero in zip(integers, zeros, strict=True)]
        return [codes.pack_int8(integers[j : j + 4]) for j in (0, 4)]

    def store(
        self, values: cute.Tensor, footprint: Footprint, pieces: list[Words], factors: Any
    ) -> None:
        for address, room, piece in zip(
            footprint.addresses(values), footprint.rooms, pieces, strict=True
        ):
            words = self.encode(piece, *factors)
            if self.config.vectors:
                ptx.store(address, words, when=room > 0)
                continue
            for j in range(PIECE):
                byte = words[j // 4] >> (8 * (j % 4))
                _store_byte(address + values.stride[3] * j, byte, room > j)


def _over_columns(sides: list[list[Int32]], smem: SharedMemory) -> list[Int32]:
    """From the bounds of each thread's columns to those of the square's `thread % BLOCK`."""
    thread, warps = cute.arch.thread_idx()[0], SQUARE_GROUP // WARP
    starts = [smem.take(warps * BLOCK * 4) for _ in sides]
    for start, side in zip(starts, sides, strict=True):
        side = [maximum(x, cute.arch.shuffle_sync_bfly(x, ACROSS)) for x in side]
        own = start + 4 * (BLOCK * (thread >> 5) + PIECE * ptx.lane())
        for j in 0, 4:
            ptx.store(own + 4 * j, side[j : j + 4], when=ptx.lane() < ACROSS)
    cute.arch.sync_threads()
    offsets = [4 * (BLOCK * warp + thread % BLOCK) for warp in range(warps)]
    return [reduce(maximum, [ptx.load(start + x, Int32)[0] for x in offsets]) for start in starts]


def _read_bounds(places: list[Int64], when: Flag) -> list[Int32]:
    return [load_or_zeros(place, "global.b32", 1, when)[0] for place in places]


def _raise_bounds(places: list[Int64], bounds: Words, when: Flag) -> None:
    for place, bound in zip(places, bounds, strict=True):
        ptx.asm("red.relaxed.gpu.global.max.s32 [$0], $1;", [place, bound], when=when)


def _store_byte(address: Int64, word: Int32, when: Flag) -> None:
    ptx.asm("st.global.b8 [$0], $1;", [address, word], when=when)
