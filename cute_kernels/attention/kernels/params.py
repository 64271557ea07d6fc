"""What an attention call hands its kernels beyond q, k and v. Pure Python."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

OPEN = 2**29  # a window's side without a limit


class Window(NamedTuple):
    """Query `i` sees the keys from `d - left` to `d + right`, where `d` is its diagonal.

    That is `i`, or `i + k_len - q_len` with `bottom_right`. A causal mask has `right = 0`.
    """

    left: Any = OPEN
    right: Any = OPEN
    bottom_right: Any = 1


class Extras(NamedTuple):
    """Each is None when unused. Tensors have any strides, and a dimension of size 1 broadcasts."""

    cu_seqlens_q: Any = None  # int32 (sequences + 1,); the batch is 1 then
    cu_seqlens_k: Any = None
    q_valid: Any = None  # uint8 (batch, q_len)
    kv_valid: Any = None  # uint8 (batch, k_len)
    segment_ids: Any = None  # int32 (batch, q_len)
    mask_bits: Any = None  # int32 (batch, heads, rows, words, 4), with the walk's rows
    mask_cells: Any = None  # uint8 (batch, heads, rows / 64, cols / 64), likewise
    bias: Any = None  # fp16, bf16 or fp32 (batch, heads, q_len, k_len)
    alibi_slopes: Any = None  # fp32 (batch or sequences, heads)
    sinks: Any = None  # fp32 (heads,)
    seed: Any = None  # int64 (1,), with `dropout_p`
    dropout_p: Any = None  # a float in (0, 1]
    softcap: Any = None  # a positive float
    # The fields above are op arguments, which saved programs pass by position: a new one goes last.
    # `forward_launch` and `backward_launch` add these:
    block_lists: Any = None  # int32 (batch, heads, tiles, 1 + blocks), from `block_lists`
    counter: Any = None  # int32 (1,), at 0: hands out tiles of unequal cost on SM90

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._fields if getattr(self, name) is not None)


@dataclass(frozen=True)
class Features:
    """Which extras a kernel is compiled for."""

    names: tuple[str, ...] = ()  # in the order of the fields
    bias_dtype: str = ""

    @staticmethod
    def of(arch: int, given: Iterable[str], bias_dtype: str = "") -> "Features":
        """For the extras that a call gives, and those that the launch will add."""
        names = set(given)
        if names.intersection(LISTED):
            names.add("block_lists")
        if arch == 90 and names & {"block_lists", "cu_seqlens_q"}:
            names.add("counter")
        return Features(tuple(name for name in Extras._fields if name in names), bias_dtype)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def has_any(self, *names: str) -> bool:
        return any(name in self.names for name in names)

    def only(self, *names: str) -> "Features":
        return Features(tuple(name for name in self.names if name in names))

    def without(self, name: str) -> "Features":
        return replace(self, names=tuple(other for other in self.names if other != name))

    @property
    def name(self) -> str:
        return "".join(f"_{name}" for name in self.names if name not in _IMPLIED)

    def pick(self, extras: Extras) -> tuple[Any, ...] | None:
        """What the kernel takes as its last argument."""
        return tuple(getattr(extras, name) for name in self.names) or None

    def restore(self, aux: tuple[Any, ...] | None) -> Extras:
        return Extras(**dict(zip(self.names, aux or (), strict=True)))


PLAIN = Features()
LISTED = ("q_valid", "kv_valid", "segment_ids", "mask_bits", "mask_cells")  # what lists come from
_IMPLIED = ("cu_seqlens_k", "mask_cells", "seed", "block_lists", "counter")
