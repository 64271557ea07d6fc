"""How the kernels that encode find their tokens, and read them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.attention.kernels.seqlen import SeqlenInfo, Sequence, first_slot
from cute_kernels.device import gmem, narrow, ptx
from cute_kernels.device.integers import Flag, Index, minimum, quotient, remainder, select

OCTET = 8  # neighbouring channels, which a thread reads at once


def fake_encoded(has_key_scales: bool) -> tuple[Any, ...]:
    floats = [gmem.fake_tensor("float32", 4) for _ in range(1 + has_key_scales)]
    return *[gmem.fake_tensor("uint8", 4) for _ in "qkv"], *(*floats, None)[:2]


def first_slot_of(sequence: Sequence, keys: int) -> tuple[Index, Index]:
    """After its place along the batch dimension."""
    if sequence.start is None:
        return sequence.batch, 0
    return 0, first_slot(sequence.batch + 1, sequence.start, keys, 0)


@dataclass(frozen=True)
class Place:
    """A CTA's tokens of one head, from `first` on."""

    sequence: Sequence
    head: Index
    outer: Index  # along the batch dimension
    slot: Index
    first: Index
    exists: Flag

    @staticmethod
    def of(side: SeqlenInfo, heads: Index, size: int, index: Index) -> "Place":
        """Neighbouring CTAs take neighbouring heads, which usually are next in memory."""
        rest, head = quotient(index, heads), remainder(index, heads)
        outer, slot = quotient(rest, side.slots(size)), remainder(rest, side.slots(size))
        sequence, first = side.locate(outer, slot, size)
        exists = (first < sequence.length) & side.is_real(sequence.batch)
        return Place(sequence, head, outer, slot, first, exists)

    @staticmethod
    def of_head(side: SeqlenInfo, heads: Index, index: Index) -> "Place":
        """Of a whole sequence."""
        return Place(side.sequence(quotient(index, heads)), remainder(index, heads), 0, 0, 0, True)

    def in_head(self, head: Index) -> "Place":
        return replace(self, head=head)


class Octet(NamedTuple):
    words: list[Int32]  # zeros unless it exists
    scale: Float32
    is_real: Flag  # its token


@dataclass(frozen=True)
class Source:
    """One of q, k and v, as the caller gave it."""

    tensor: cute.Tensor
    scale: Any
    valid: Any
    dtype: Constexpr[str]
    per_token: Constexpr[bool]  # else its scale is left for `scale_of_head`, unless it is Q's
    fp8_cores: Constexpr[bool]

    @property
    def is_encoded(self) -> bool:
        return gmem.itemsize(self.tensor) == 1

    def read(self, place: Place, token: Index, col: Index) -> Octet:
        length, dim = place.sequence.length, self.tensor.shape[3]
        at, is_real = place.sequence.place(minimum(token, length - 1), place.head), token < length
        address = gmem.address_of(self.tensor, (*at[:3], minimum(col, dim - OCTET)))
        words = ptx.load(address, Int32, 2 * gmem.itemsize(self.tensor))
        if self.valid is not None:
            is_real &= gmem.read(self.valid, at[:2]) != 0
        scale = Float32(1.0)
        if self.scale is not None:
            scale = select(is_real, gmem.read(self.scale, at), Float32(0.0))
        return Octet([select(is_real & (col < dim), word, 0) for word in words], scale, is_real)

    def floats(self, octet: Octet) -> list[Float32]:
        if not self.is_encoded:
            return [x for word in octet.words for x in ptx.unpack(self.tensor.element_type, word)]
        pairs = [word >> shift for word in octet.words for shift in (0, 16)]
        return [x for pair in pairs for x in narrow.to_floats(self.dtype, pair, self.fp8_cores)]

    def scaled(self, octet: Octet) -> list[Float32]:
        """Only by a scale for each token. Without one, e4m3 stays exact."""
        return [x * octet.scale if self.per_token else x for x in self.floats(octet)]

    def scale_of_head(self, place: Place) -> Float32:
        if self.scale is None or self.per_token:
            return Float32(1.0)
        return gmem.read(self.scale, (place.sequence.batch, 0, place.head, 0))
