"""From q, k and v to the operands of the 8-bit products, in four launches.

    measure    each block's sums and bounds, for each channel of K, and V's largest value
    settle     from those, each sequence's centres and steps
    keys       K's codes, and V's
    queries    Q's codes, with a factor and a shift for each row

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
from cute_kernels.attention.kernels.quantized.sources import (
    OCTET,
    Place,
    Source,
    fake_encoded,
    first_slot_of,
)
from cute_kernels.attention.kernels.quantized.summary import Summary, channel_facts
from cute_kernels.attention.kernels.seqlen import SeqlenInfo
from cute_kernels.attention.kernels.softmax import over_quad
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.quantize import codes

QUERY_WARPS = 8  # of a CTA, with 8 rows each
TINY = 1e-35  # below this, a step has no reciprocal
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
    config: Constexpr[EncodeKernel]

    def facts(self, place: Place, fact: int, col: Index, count: int = OCTET) -> list[Float32]:
        """Of the channels from `col` on, in a KV head."""
        address = gmem.address_of(self.channels, (place.sequence.batch, place.head, 0, fact, col))
        return [x for i in range(0, count, 4) for x in ptx.load(address + 4 * i, Float32, 4)]

    def packed(self, values: Sequence[Float32]) -> list[Int32]:
        """Eight of Q's codes, or of K's."""
        if self.config.precision == "fp8":
            return [codes.pack_fp8(E4M3, values[i : i + 4], True) for i in (0, 4)]
        whole = list(map(codes.nearest_integer, values))
        return [codes.pack_int8(whole[i : i + 4]) for i in (0, 4)]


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
        return *given, encoded, *floats, fake_aux(config.features)

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        scales: Any,
        encoded: tuple,
        partials: cute.Tensor,
        channels: cute.Tensor,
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
        strips = batch * heads * args.queries.slots(8 * QUERY_WARPS)
        sequences, pdl = args.channels.shape[0], config.arch == 90
        for step, ctas, threads, smem in (
            ("measure", blocks, config.width, 0),
            ("settle", sequences * args.channels.shape[1], 32 * SETTLE_WARPS, config.smem_bytes),
            ("keys", blocks, config.width, 0),
            ("queries", strips, 32 * QUERY_WARPS, 0),
        ):
            kernel, name = getattr(self, step), config.name_of(step)
            launch(kernel, (args,), name, ctas, threads, stream, smem=smem, use_pdl=pdl)

    def start(self) -> Index:
        if self.config.arch == 90:
            follow_previous_kernel()
        return cute.arch.block_idx()[0]

    @cute.kernel
    def measure(self, args: Arguments) -> None:
        slab = Slab.of(args, self.start())
        if slab.place.exists:
            summary = Summary.empty()
            for first in cutlass.range(0, slab.tokens, DEPTH, unroll=1):
                slab.measure(summary, first)
            summary.merge_groups()
            summary.store(slab.partial(), args.partials.stride[3], when=ptx.lane() < 4)

    @cute.kernel
    def settle(self, args: Arguments) -> None:
        """A lane has eight channels. Each warp merges some blocks, and the first then the warps."""
        config, warp = self.config, ptx.warp()
        place = Place.of_head(args.keys, args.channels.shape[1], self.start())
        col, summary = minimum(OCTET * ptx.lane(), config.width - OCTET), Summary.empty()
        batch, first = first_slot_of(place.sequence, config.keys)
        for i in cutlass.range(
            warp, ceil_div(place.sequence.length, config.keys), SETTLE_WARPS, unroll=2
        ):
            at = batch, place.head, first + i, 0, col
            summary.merge(gmem.address_of(args.partials, at), args.partials.stride[3])
        buffer = SharedMemory(config.smem_bytes).take(config.smem_bytes) + 4 * col
        each = config.smem_bytes // SETTLE_WARPS
        summary.store(buffer + warp * each, config.width)
        cute.arch.sync_threads()
        if warp == 0:
            for other in cutlass.range(1, SETTLE_WARPS, unroll=1):
                summary.merge(buffer + other * each, config.width)
            _write_facts(args, place, col, summary)

    @cute.kernel
    def keys(self, args: Arguments) -> None:
        # Backwards: L2 still holds what was measured last.
        slab = Slab.of(args, cute.arch.grid_dim()[0] - 1 - self.start())
        if slab.place.exists:
            facts = slab.facts()
            for first in cutlass.range(0, self.config.keys, DEPTH, unroll=1):
                slab.encode(facts, first)

    @cute.kernel
    def queries(self, args: Arguments) -> None:
        place = Place.of(args.queries, args.q.tensor.shape[2], 8 * QUERY_WARPS, self.start())
        if place.exists:
            _encode_query(args, place, place.first + 8 * ptx.warp() + (ptx.lane() >> 2))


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
    def tokens(self) -> Index:
        return minimum(self.place.sequence.length - self.place.first, self.args.config.keys)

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

    def measure(self, summary: Summary, first: Index) -> None:
        args = self.args
        keys = [] if args.k.is_encoded else self.read(args.k, first)
        for octet in self.read(args.v, first):
            summary.add_values(args.v.scaled(octet))
        for octet in keys:
            summary.add_keys(args.k.floats(octet), octet.is_real)

    def facts(self) -> list[list[Float32]]:
        facts = (CENTRE, OCTET), (PER_STEP, OCTET), (VALUES, 4)
        return [self.args.facts(self.place, fact, self.col, count) for fact, count in facts]

    def encode(self, facts: list[list[Float32]], first: Index) -> None:
        args, (centres, per_step, (per_unit, *_)) = self.args, facts
        keys, values = self.read(args.k, first), self.read(args.v, first)
        for i, octet in zip(self.own(first), keys, strict=True):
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
        by_key = [[x * per_unit for x in args.v.scaled(octet)] for octet in values]
        self._store_values(first, list(zip(*by_key, strict=True)))

    def _store_values(self, first: Index, channels: list[Sequence[Float32]]) -> None:
        """Eight lanes write each line. Its halves trade places in every other four lines."""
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


def _reciprocal(step: Float32) -> Float32:
    return select(step > TINY, cute.arch.rcp_approx(step), Float32(0.0))


def _write_facts(args: Arguments, place: Place, col: Index, summary: Summary) -> None:
    largest = LARGEST[CODES[args.config.precision]]
    if args.k.is_encoded:
        centres, steps = [Float32(0.0)] * OCTET, [args.k.scale_of_head(place)] * OCTET
    else:
        centres, steps = channel_facts(summary, largest, balances=not args.q.is_encoded)
    unit = summary.unit(LARGEST[E4M3])
    values = [_reciprocal(unit), unit * args.v.scale_of_head(place)] * (OCTET // 2)
    for fact, row in enumerate((centres, list(map(_reciprocal, steps)), steps, values)):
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
    shift = over_quad(add, shift) * octets[0].scale

    if q.is_encoded:  # all steps are equal then; the factor must be positive
        factor = octets[0].scale * steps[0]
        factor, per_step = cute.math.absf(factor), select(factor < 0.0, Float32(-1.0), Float32(1.0))
    else:
        sizes = [cute.math.absf(x) for eight in values for x in eight]
        top = over_quad(cute.arch.fmax, reduce(cute.arch.fmax, sizes))
        factor = top * (1 / LARGEST[CODES[args.config.precision]])
        per_step = _reciprocal(factor)
    unit = args.facts(keys, VALUES, 0, 4)[1]
    for col, eight in zip(cols, values, strict=True):
        _store_codes(args.encoded.q, place, token, col, args.packed([x * per_step for x in eight]))
    factor = ptx.fma(shift, Float32(0.0), factor)  # int8 has no NaN, so this carries it
    _store_codes(args.encoded.rows, place, token, 4 * (ptx.lane() & 3), [factor, shift, unit, unit])
