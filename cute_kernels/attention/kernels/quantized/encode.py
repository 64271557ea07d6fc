"""From q, k and v to the operands of the 8-bit products, in three launches.

    measure    each block's sums and bounds for each channel of K, and V's codes in a guessed unit
    settle     from those, each sequence's centres and steps, and whether the guess has held
    finish     K's codes, V's again if it has not, and Q's with a factor and a shift for each row

K loses its mean over the tokens, which shifts a row's scores alike. A channel's step is then the
geometric mean of its own range and the widest, and Q's channel is multiplied by it. So the two
share the cost of a wide channel, and the scores need no scale for each key.

An 8-bit product wants V with its keys contiguous. A block is stored as it will lie in shared
memory: a panel for each 32 bytes of keys, with a swizzled line for each channel. Each 16 keys are
in the order 0 1 8 9 2 3 10 11 ..., in which the threads hold their weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float16, Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.arguments import fake_aux
from cute_kernels.attention.kernels.quantized.config import (
    CODES,
    DEPTH,
    E4M3,
    LARGEST,
    SETTLE_WARPS,
    Encoded,
    EncodeKernel,
)
from cute_kernels.attention.kernels.quantized.queries import packed, reciprocal, scaling
from cute_kernels.attention.kernels.quantized.sources import (
    OCTET,
    Place,
    Source,
    fake_encoded,
    first_slot_of,
)
from cute_kernels.attention.kernels.quantized.steps import STEPS, in_steps
from cute_kernels.attention.kernels.quantized.summary import Summary, channel_facts, unit_for
from cute_kernels.attention.kernels.seqlen import SeqlenInfo
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import (
    Divisor,
    Index,
    ceil_div,
    minimum,
    quotient,
    remainder,
    select,
)
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.fragments import over_quad
from cute_kernels.gemm.blocks.quantize import codes

HEADROOM = 32  # of V's guessed unit, over the largest value in a sample
CENTRE, PER_STEP, STEP, VALUES = range(4)  # the facts in `channels`


@dataclass(frozen=True)
class Arguments:
    q: Source
    k: Source
    v: Source
    encoded: Encoded
    partials: cute.Tensor
    channels: cute.Tensor
    queries: SeqlenInfo
    keys: SeqlenInfo
    group: Divisor
    scale: Float32
    config: Constexpr[EncodeKernel]

    def facts(self, place: Place, fact: int, col: Index, count: int = OCTET) -> list[Float32]:
        """Of the channels from `col` on, in a KV head."""
        address = gmem.address_of(self.channels, (place.sequence.batch, place.head, 0, fact, col))
        return [x for i in range(0, count, 4) for x in ptx.load(address + 4 * i, Float32, 4)]

    def guessed_unit(self, place: Place) -> Float32:
        """By a warp, and the same in all. In a unit of 1, e4m3 stays exact."""
        v, lane = self.v, ptx.lane()
        if v.is_encoded and not v.per_token:
            return Float32(1.0)
        token = (place.sequence.length >> 5) * lane + (place.sequence.length & 31) * lane // 32
        sample = v.scaled(v.read(place, token, remainder(OCTET * lane, v.tensor.shape[3])))
        return unit_for(HEADROOM * reduce(cute.arch.fmax, map(cute.math.absf, sample)))

    def packed(self, values: Sequence[Float32]) -> list[Int32]:
        """Eight of Q's codes, or of K's."""
        return [packed(self.config.precision, values[i : i + 4]) for i in (0, 4)]


class Encode:
    def __init__(self, config: EncodeKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        inputs = tuple(gmem.fake_tensor(dtype, 4) for dtype in config.dtypes)
        scales = [gmem.fake_tensor("float32", 4, 4) if x in config.scaled else None for x in "qkv"]
        floats = [gmem.fake_tensor("float32", 5) for _ in range(2)]
        encoded = fake_encoded("k" in config.per_token)
        given = inputs, tuple(scales) if config.scaled else None
        return *given, encoded, *floats, Float32(0.0), fake_aux(config.features)

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        scales: Any,
        encoded: tuple,
        partials: cute.Tensor,
        channels: cute.Tensor,
        scale: Float32,
        aux: Any,
        stream: CUstream,
    ) -> None:
        options, (q, k, _) = self.config.features.restore(aux), inputs
        args = Arguments(
            q=self.source(0, inputs, scales, None),
            k=self.source(1, inputs, scales, options.kv_valid),
            v=self.source(2, inputs, scales, options.kv_valid),
            encoded=Encoded(*encoded),
            partials=partials,
            channels=channels,
            queries=SeqlenInfo(q.shape[1], options.cu_seqlens_q),
            keys=SeqlenInfo(k.shape[1], options.cu_seqlens_k),
            group=Divisor.of(q.shape[2] // k.shape[2]),
            scale=scale,
            config=self.config,
        )
        self.launch_all(args, stream)

    def source(self, i: int, inputs: tuple, scales: Any, valid: Any) -> Source:
        config, per_token = self.config, "qkv"[i] in self.config.per_token
        kind = config.dtypes[i], per_token, config.fp8_cores
        return Source(inputs[i], scales and scales[i], valid, *kind)

    def launch_all(self, args: Arguments, stream: CUstream) -> None:
        config, (batch, _, heads, _) = self.config, args.q.tensor.shape
        blocks = batch * args.partials.shape[1] * args.partials.shape[2]
        strips = batch * heads * args.queries.slots(config.width // 4)
        sequences, pdl = args.channels.shape[0], config.arch == 90
        # Threads for which an SM has registers. Older ones take more of those to convert.
        resident = (640 if config.width <= 128 else 512) - 128 * (config.arch == 80)
        for step, ctas, threads, smem in (
            ("measure", blocks, config.width, 0),
            ("settle", sequences * args.channels.shape[1], 32 * SETTLE_WARPS, config.smem_bytes),
            ("finish", blocks + strips, config.width, 0),
        ):
            kernel, name = getattr(self, step), config.name_of(step)
            most = threads if step == "settle" else resident
            limits: Any = {"max_number_threads": (most, 1, 1), "min_blocks_per_mp": 1}
            launch(kernel, (args,), name, ctas, threads, stream, smem=smem, use_pdl=pdl, **limits)

    def start(self) -> Index:
        if self.config.arch == 90:
            follow_previous_kernel()
        return cute.arch.block_idx()[0]

    @cute.kernel
    def measure(self, args: Arguments) -> None:
        slab = Slab.of(args, self.start())
        if slab.place.exists:
            unit = args.guessed_unit(slab.place)
            summary, per_unit = Summary.empty(unit), cute.arch.rcp_approx(unit)
            for first in cutlass.range(0, self.config.keys, DEPTH, unroll=1):
                slab.measure(summary, first, per_unit)
            summary.merge_lanes(4)
            summary.store(slab.partial(), args.partials.stride[3], when=ptx.lane() < 4)

    @cute.kernel
    def settle(self, args: Arguments) -> None:
        """A thread has eight channels of some blocks. The first warp then merges the warps."""
        config, warp, lanes = self.config, ptx.warp(), self.config.settling_lanes
        place = Place.of_head(args.keys, args.channels.shape[1], self.start())
        col = minimum(OCTET * (ptx.lane() & lanes - 1), config.width - OCTET)
        (batch, first), summary = first_slot_of(place.sequence, config.keys), Summary.empty()
        own, step = quotient(cute.arch.thread_idx()[0], lanes), 32 * SETTLE_WARPS // lanes
        for i in cutlass.range(own, ceil_div(place.sequence.length, config.keys), step, unroll=2):
            at = batch, place.head, first + i, 0, col
            summary.merge(gmem.address_of(args.partials, at), args.partials.stride[3])
        cute.arch.sync_warp()
        summary.merge_lanes(lanes)
        buffer = SharedMemory(config.smem_bytes).take(config.smem_bytes) + 4 * col
        each = config.smem_bytes // SETTLE_WARPS
        summary.store(buffer + warp * each, config.width)
        cute.arch.sync_threads()
        if warp == 0:
            for other in cutlass.range(1, SETTLE_WARPS, unroll=1):
                summary.merge(buffer + other * each, config.width)
            _write_facts(args, place, col, summary)

    @cute.kernel
    def finish(self, args: Arguments) -> None:
        config, (batch, heads, slots, *_) = self.config, args.partials.shape
        index = self.start() - batch * heads * slots
        if index < 0:
            self.keys(Slab.of(args, -1 - index))  # backwards: L2 still holds what was measured last
        else:
            place = Place.of(args.queries, args.q.tensor.shape[2], config.width // 4, index)
            if place.exists:
                _encode_query(args, place, place.first + (cute.arch.thread_idx()[0] >> 2))

    @cute.jit
    def keys(self, slab: "Slab") -> None:
        if slab.place.exists:
            centres, per_step, (per_unit, *_) = slab.facts()
            for first in cutlass.range(0, self.config.keys, 2 * DEPTH, unroll=1):
                slab.encode_keys(centres, per_step, first)
            if per_unit > 0.0:
                for first in cutlass.range(0, self.config.keys, DEPTH, unroll=1):
                    slab.encode_values(slab.values(first), first, per_unit)


@dataclass(frozen=True)
class Slab:
    """A warp's 32 channels of one block of keys. Of each 32 keys, a thread has eight of four."""

    args: Arguments
    place: Place
    col: Index

    @staticmethod
    def of(args: Arguments, index: Index) -> "Slab":
        place = Place.of(args.keys, args.k.tensor.shape[2], args.config.keys, index)
        return Slab(args, place, DEPTH * ptx.warp() + OCTET * (ptx.lane() & 3))

    @property
    def slot(self) -> tuple[Index, Index, Index]:
        """With the batch and the head."""
        return self.place.outer, self.place.head, self.place.slot

    def partial(self) -> Int64:
        return gmem.address_of(self.args.partials, (*self.slot, 0, self.col))

    def own(self, first: Index) -> list[Index]:
        """This thread's keys within the block."""
        start = first + (ptx.lane() & 16) + (ptx.lane() >> 1 & 6)
        return [start + i for i in (0, 1, 8, 9)]

    def read(self, source: Source, first: Index) -> list[Any]:
        return [source.read(self.place, self.place.first + i, self.col) for i in self.own(first)]

    def values(self, first: Index) -> list[list[Float32]]:
        return list(map(self.args.v.scaled, self.read(self.args.v, first)))

    def measure(self, summary: Summary, first: Index, per_unit: Float32) -> None:
        args = self.args
        keys, values = [] if args.k.is_encoded else self.read(args.k, first), self.values(first)
        for octet in keys:
            summary.add_keys(args.k.floats(octet), octet.is_real)
        for eight in values:
            summary.add_values(eight)
        self.encode_values(values, first, per_unit)

    def facts(self) -> list[list[Float32]]:
        facts = (CENTRE, OCTET), (PER_STEP, OCTET), (VALUES, 4)
        return [self.args.facts(self.place, fact, self.col, count) for fact, count in facts]

    def encode_keys(self, centres: list[Float32], per_step: list[Float32], first: Index) -> None:
        """64 of them."""
        args, own = self.args, self.own(first) + self.own(first + DEPTH)
        keys = self.read(args.k, first) + self.read(args.k, first + DEPTH)
        for i, octet in zip(own, keys, strict=True):
            terms = zip(args.k.floats(octet), centres, per_step, strict=True)
            words = (
                octet.words
                if args.k.is_encoded
                else args.packed([(x - c) * f for x, c, f in terms])
            )
            _store_codes(args.encoded.k, self.place, self.place.first + i, self.col, words)
            if args.encoded.key_scales is not None:
                address = gmem.address_of(args.encoded.key_scales, (*self.slot, i))
                ptx.store(address, [octet.scale], when=self.col == 0)

    def encode_values(self, by_key: list[list[Float32]], first: Index, per_unit: Float32) -> None:
        """Eight lanes write each line. Its halves trade places in every other four lines."""
        channels = [[x * per_unit for x in four] for four in zip(*by_key, strict=True)]
        config, lane = self.args.config, ptx.lane()
        half, exists, panel = lane >> 4, self.col < config.v_dim, DEPTH * config.v_dim
        start = gmem.address_of(self.args.encoded.v, (*self.slot, DEPTH * self.col + (lane & 12)))
        for i, four in enumerate(channels):
            line, swap = start + DEPTH * i, i >> 2
            if config.fp8_cores:
                offset = first * config.v_dim + 16 * (half ^ swap)
                ptx.store(line + Int64(offset), [codes.pack_fp8(E4M3, four, True)], when=exists)
                continue
            for j in 0, 1:
                offset = 2 * first * config.v_dim + half * panel + 16 * (j ^ swap)
                ptx.store(
                    line + Int64(offset), [ptx.pack(Float16, *four[2 * j : 2 * j + 2])], when=exists
                )


def _store_codes(tensor: cute.Tensor, place: Place, token: Index, col: Index, words: Any) -> None:
    batch, row, head, _ = place.sequence.place(token, place.head)
    exists = (token < place.sequence.length) & (col < tensor.shape[3])
    ptx.store(gmem.address_of(tensor, (batch, head, row, col)), words, when=exists)


def _write_facts(args: Arguments, place: Place, col: Index, summary: Summary) -> None:
    """Those of V are the reciprocal of a unit that replaces the guess, or 0, and the unit."""
    largest = LARGEST[CODES[args.config.precision]]
    if args.k.is_encoded:
        centres, steps = [Float32(0.0)] * OCTET, [args.k.scale_of_head(place)] * OCTET
    else:
        centres, steps = channel_facts(summary, largest, balances=not args.q.is_encoded)
    unit, is_new = summary.unit()
    again = select(is_new, reciprocal(unit), Float32(0.0))
    values = [again, unit * args.v.scale_of_head(place)] * (OCTET // 2)
    for fact, row in enumerate((centres, list(map(reciprocal, steps)), steps, values)):
        address = gmem.address_of(args.channels, (place.sequence.batch, place.head, 0, fact, col))
        for i in 0, 4:
            ptx.store(address + 4 * i, row[i : i + 4])


def _encode_query(args: Arguments, place: Place, token: Index) -> None:
    """By a quad."""
    q, keys = args.q, place.in_head(args.group.divmod(place.head)[0])
    cols = [first + OCTET * (ptx.lane() & 3) for first in range(0, args.config.dim, DEPTH)]
    octets, values, shift = [q.read(place, token, col) for col in cols], [], Float32(0.0)
    for col, octet in zip(cols, octets, strict=True):
        own, steps = q.floats(octet), args.facts(keys, STEP, col)
        for x, centre in zip(own, args.facts(keys, CENTRE, col), strict=True):
            shift = ptx.fma(x, centre, shift)
        values.append(own if q.is_encoded else [x * s for x, s in zip(own, steps, strict=True)])
    shift, elements = over_quad(add, shift) * octets[0].scale, list(chain(*values))

    if q.is_encoded:  # all steps are equal then; the factor must be positive
        factor = octets[0].scale * steps[0]
        factor, per_step = cute.math.absf(factor), select(factor < 0.0, Float32(-1.0), Float32(1.0))
    elif args.config.in_steps:
        factor, per_step, lost = in_steps(STEPS[args.config.precision], elements, args.scale)
        shift += lost
    else:
        factor, per_step = scaling(args.config.precision, elements)
    for col, eight in zip(cols, values, strict=True):
        _store_codes(args.encoded.q, place, token, col, args.packed([x * per_step for x in eight]))
    unit = args.facts(keys, VALUES, 0, 4)[1]
    factor = ptx.fma(shift, Float32(0.0), factor)  # int8 has no NaN, so this carries it
    _store_codes(args.encoded.rows, place, token, 4 * (ptx.lane() & 3), [factor, shift, unit, unit])
