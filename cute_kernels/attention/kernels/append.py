"""Writing new keys and values into a cache, on every architecture.

A thread group takes one token's key and value in one head, and each thread a piece of
both. Loading a row and choosing its scale are `quantize`'s own steps, so the two give the same
bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.arguments import fake_aux
from cute_kernels.attention.kernels.config import RECORD_CODES, AppendKernel, BlockAppendKernel
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.paged_kv import fake_cache, fields_of
from cute_kernels.attention.kernels.rotary import Rotary
from cute_kernels.attention.kernels.seqlen import Sequences
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, maximum, quotient, remainder, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.quantize import codes
from cute_kernels.gemm.blocks.quantize.codes import exactly
from cute_kernels.gemm.blocks.quantize.config import PIECE, SHARED_BLOCK, QuantizeKernel
from cute_kernels.gemm.blocks.quantize.kernels import ACROSS, LARGEST, Footprint, Quantize, Words
from cute_kernels.gemm.blocks.quantize.thread_groups import ThreadGroups

_INT8_REACH = 255.0  # beyond this, a value saturates whatever its zero point


@dataclass(frozen=True)
class Place:
    """A row of a tensor, and a thread's rank in the group that takes it."""

    row: Sequence[Index]
    rank: Index
    exists: Flag

    def footprint(self, tensor: cute.Tensor) -> Footprint:
        column = self.rank * PIECE
        room = select(self.exists, tensor.shape[3] - column, 0)
        leads = self.exists & (self.rank == 0)
        return Footprint((*self.row, column), (0, 0), [room], (*self.row, 0), self.exists, leads)


class Append:
    def __init__(self, config: AppendKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        dtypes = config.dtype, "uint8" if config.quantizes else config.dtype
        new, caches = (tuple(gmem.fake_tensor(x, 4, align=1) for _ in "kv") for x in dtypes)
        return *new, caches, fake_cache(config.cache), Int32(0), fake_aux(config.features)

    @cute.jit
    def __call__(
        self,
        k: cute.Tensor,
        v: cute.Tensor,
        caches: tuple,
        fields: tuple,
        group_threads: Int32,
        aux: Any,
        stream: CUstream,
    ) -> None:
        groups = ThreadGroups.of(group_threads, k.shape[:3])
        launch(
            self.kernel,
            ((k, v), caches, (fields, aux), groups, Divisor.of(caches[0].shape[1])),
            self.config.name,
            ctas=groups.blocks,
            threads=groups.threads,
            max_number_threads=(SHARED_BLOCK, 1, 1),
            stream=stream,
            smem=self.config.smem_bytes,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(
        self, new: tuple, caches: tuple, given: tuple, groups: ThreadGroups, page_size: Divisor
    ) -> None:
        member = groups.member(cute.arch.block_idx()[0], cute.arch.thread_idx()[0])
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        source = Place(member.cell, member.rank, member.active)
        self.append(new, caches, given, source, groups.size.value, page_size)

    def append(
        self,
        new: Sequence[cute.Tensor],
        caches: Sequence[cute.Tensor],
        given: tuple[Any, Any],
        source: Place,
        group_threads: Int32,
        page_size: Divisor,
    ) -> None:
        config, options = self.config, self.config.features.restore(given[1])
        cache = Cache.restore(config.cache, given[0])
        pieces = [
            self.quantizer(None).load(x, source.footprint(x))[0] for x in new[: len(config.sides)]
        ]
        capacity = page_size.value * (1 if cache.page_table is None else cache.page_table.shape[1])
        sequences = Sequences.of(new[0].shape, capacity, cache.lengths, 0, options)
        place, position = _destination(source, sequences, cache, caches[0].shape[0], page_size)
        if rotary := Rotary.of(options):
            pieces[0] = rotary.turn(pieces[0], new[0], source.footprint(new[0]).first, position)
        smem = SharedMemory(config.smem_bytes)
        for side, piece, values in zip(config.sides, pieces, caches, strict=False):
            factors = getattr(cache, f"{side}_scale"), getattr(cache, f"{side}_zero")
            computes = f"{side}_scale" in config.written
            self.write(piece, place, (values, *factors), computes and (group_threads, smem))

    def write(self, piece: Words, place: Place, side: tuple, sharing: Any) -> None:
        """To a `side`'s values, scale and zero point.

        If those two are computed, `sharing` is the threads that have the same, and their memory.
        """
        values, scale, zero = side
        footprint, quantizer = self.footprint(place, values), self.quantizer(zero)
        if sharing:
            factors = quantizer.choose(quantizer.measure([piece], *sharing), scale, zero, footprint)
        else:
            factors = _read_factors(scale, zero, footprint)
        words = self.encode(quantizer.floats(piece), *factors) if self.config.quantizes else piece
        self.store(values, footprint, words)

    def footprint(self, place: Place, values: cute.Tensor) -> Footprint:
        return place.footprint(values)

    def quantizer(self, zero: cute.Tensor | None) -> Quantize:
        config = self.config
        types, access = (config.dtype, config.cache_dtype), (config.vectors, False)
        return Quantize(QuantizeKernel(*types, zero is None, "row", 1, *access))

    def encode(self, values: Sequence[Float32], inverse: Any, zero: Index = 0) -> Words:
        """Unlike `quantize`, this saturates any value: a static scale may be too small."""
        dtype, instructions = self.config.cache_dtype, self.config.fp8_instructions
        limit = _INT8_REACH if dtype == "int8" else LARGEST[dtype]
        scaled = [exactly("mul.rn", value, inverse) for value in values]
        scaled = [exactly("max.NaN", exactly("min.NaN", x, limit), -limit) for x in scaled]
        if dtype != "int8":
            return [codes.pack_fp8(dtype, scaled[j : j + 4], instructions) for j in (0, 4)]
        integers = [codes.nearest_integer(value) + zero for value in scaled]
        return [codes.pack_int8(integers[j : j + 4]) for j in (0, 4)]

    def store(self, values: cute.Tensor, footprint: Footprint, words: Words) -> None:
        (address,) = footprint.addresses(values)
        (room,) = footprint.rooms
        size = gmem.itemsize(values)
        if self.config.vectors:
            return ptx.store(address, words, when=room > 0)
        for j in range(PIECE):
            word, byte = divmod(j * size, 4)
            inputs = [address + values.stride[3] * (j * size), words[word] >> (8 * byte)]
            ptx.asm(f"st.global.b{8 * size} [$0], $1;", inputs, when=room > j)


class BlockAppend(Append):
    """Each 16 threads of a group have a scale of their own."""

    config: BlockAppendKernel

    def write(self, piece: Words, place: Place, side: tuple, sharing: Any) -> None:
        if self.config.records:
            values, scale, tail = fields_of(side[0], self.config.dtype)
            side, rank = (values, scale, None), place.rank - RECORD_CODES // PIECE
            in_tail = Place(place.row, rank, place.exists & (rank >= 0))
            self.store(tail, in_tail.footprint(tail), piece)
        super().write(piece, place, side, sharing and (Int32(ACROSS), sharing[1]))

    def footprint(self, place: Place, values: cute.Tensor) -> Footprint:
        whole = place.footprint(values)
        leads = (whole.rooms[0] > 0) & (remainder(place.rank, ACROSS) == 0)
        return replace(whole, scale=(*place.row, quotient(place.rank, ACROSS)), writes_scale=leads)


def _destination(
    source: Place, sequences: Sequences, cache: Cache, pages: Index, page_size: Divisor
) -> tuple[Place, Index]:
    """With the token's position in its sequence.

    The row lies inside the cache even where it does not exist, so a scale can be read there.
    """
    (sequence, token), table = sequences.queries.owner(*source.row[:2]), cache.page_table
    batch, position = maximum(sequence.batch, 0), sequences.cached(sequence.batch) + token
    index, slot = page_size.divmod(position)
    page = batch if table is None else gmem.read(table, [batch, index])
    exists = source.exists & (position < sequences.keys.tokens) & (page >= 0) & (page < pages)
    exists &= sequences.queries.is_real(sequence.batch)
    return Place((select(exists, page, 0), slot, source.row[2]), source.rank, exists), position


def _read_factors(
    scale: cute.Tensor | None, zero: cute.Tensor | None, footprint: Footprint
) -> list[Any]:
    """As `Quantize.choose` gives them."""
    inverse = 1.0 if scale is None else exactly("rcp.rn", gmem.read(scale, footprint.scale))
    if zero is None:
        return [inverse]
    byte = ptx.load_unsigned(gmem.nearest_address(zero, footprint.scale), 8)
    return [inverse, (byte ^ 0x80) - 0x80]
