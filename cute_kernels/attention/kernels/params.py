"""Attention's options, in one table. Pure Python.

From it come the checks and conversions, the ops' schemas, the plans' keys, what the backward saves,
the kernels' arguments and names, the labels for DTensors, and an operator's tensors and probes.
"""

from collections import namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from cute_kernels.device.program import MAX_TENSORS

OPEN = 2**29  # a window's side without a limit


class Window(NamedTuple):
    """Query `i` sees the keys from `d - left` to `d + right`, where `d` is its diagonal.

    That is `i`, or `i + k_len - q_len` with `bottom_right`. A causal mask has `right = 0`.
    """

    left: Any = OPEN
    right: Any = OPEN
    bottom_right: Any = 1

    def leaves_all_a_key(self, q_len: int, k_len: int) -> bool:
        """Whether every query sees one."""
        shift = self.bottom_right * (k_len - q_len)
        return bool(shift + self.right >= 0 and q_len + shift - self.left <= k_len)


class Numbers(NamedTuple):
    """What the forward and backward kernels take after their tensors, as a plain tuple."""

    scale: Any
    counter: Any  # the address of 8 bytes by which CTAs claim work, or 0
    window: Any  # as a plain tuple
    ctas: Any  # that run at once
    heads_first: Any  # whether q, k, v and their like come as (batch, heads, seq, dim)


class Option(NamedTuple):
    """A tensor or a number beside q, k and v. It is None when unused.

    Kernels read a tensor at any strides, and there a dimension of size 1 broadcasts.
    """

    name: str
    dtype: str = ""  # as kernels take it; "any" is fp16, bf16 or fp32, and a number has none
    dims: tuple[str, ...] = ()
    takes: str = ""  # what a caller gives, a key of `options.KINDS`; without one it is derived
    shapes: str = "any batch"  # of 1 too; or "no batch" too; or all that "broadcast"
    gradient: bool = False
    block_sparse: bool = False  # a mask that can hide whole blocks
    packed: bool = True  # whether packed sequences take it
    named: bool = True  # in a kernel's name, unless another option implies it
    spelled: str = ""  # in a schema, unless that is "Tensor" by its dtype or else "Scalar"


_SCORES = ("batch", "heads", "q_len", "k_len")
_CELLS = ("batch", "heads", "rows", "cols")

# The arguments of the ops. Saved programs pass them by position, so a new row goes last.
OP_OPTIONS = (
    Option("cu_seqlens_q", "int32", ("offsets",), "integers"),  # the batch is 1 then
    Option("cu_seqlens_k", "int32", ("offsets",), "integers", named=False),
    Option("q_valid", "uint8", ("batch", "q_len"), "flags", block_sparse=True, packed=False),
    Option("kv_valid", "uint8", ("batch", "k_len"), "flags", block_sparse=True, packed=False),
    Option("segment_ids", "int32", ("batch", "seq"), "ids", block_sparse=True, packed=False),
    Option("mask_bits", "int32", (*_CELLS, "words"), block_sparse=True),  # see `block_sparse`
    Option("mask_cells", "uint8", _CELLS, block_sparse=True, named=False),
    Option("bias", "any", _SCORES, "scores", shapes="broadcast", gradient=True),
    Option("alibi_slopes", "float32", ("batch", "heads"), "floats", shapes="no batch"),
    Option("sinks", "float32", ("heads",), "floats", gradient=True),
    Option("seed", "int64", ("one",), named=False),
    Option("dropout_p", takes="probability"),
    Option("softcap", takes="positive"),
    # Only a call on a cache takes these six, and `kvcache_checks` checks them.
    Option("tree_mask", "uint8", ("batch", "q_len", "columns")),
    Option("rotary_cos", "any", ("positions", "pairs")),
    Option("rotary_sin", "any", ("positions", "pairs"), named=False),
    Option("rotary_interleaved"),
    Option("indices", "int32", ("batch", "q_len", "keys")),
    Option("precision", spelled="str"),  # it picks a kernel, and none takes it
    # An op takes a function's program. A kernel takes what it captured, from the next rows.
    Option("score_mod", takes="function", spelled="str"),
    Option("mask_mod", takes="function", spelled="str", block_sparse=True),
    Option("floats", takes="captures", spelled="float[]"),
    Option("integers", takes="captures", spelled="SymInt[]"),
    *[
        Option(f"captured_{slot}", takes="captures", spelled="Tensor")
        for slot in range(MAX_TENSORS)
    ],
    Option("batch_invariant", takes="switch"),  # it picks a kernel, and none takes it
)
_OTHERS = (
    Option("attn_mask", "uint8", _SCORES, "mask", shapes="broadcast"),  # becomes bits and cells
    Option("max_logits", "float32", ("batch", "heads", "q_len")),  # a chunk kernel writes it
    # A launch adds these two. The lists must stay last.
    Option("floors", "float32", ("batch", "heads", "q_len"), named=False),  # see `bias.floors`
    Option("block_lists", "int32", ("batch", "heads", "tiles", "entries"), named=False),
)
_ROWS = *OP_OPTIONS, *_OTHERS
OPTIONS = {option.name: option for option in _ROWS if option.takes != "captures"}
FUNCTIONS = tuple(name for name, option in OPTIONS.items() if option.takes == "function")
BLOCK_SPARSE = tuple(name for name, option in OPTIONS.items() if option.block_sparse)
PER_TOKEN_MASKS = tuple(name for name, option in OPTIONS.items() if not option.packed)
ROTARY = ("rotary_cos", "rotary_sin", "rotary_interleaved")

# Every call has these. `causal` is "none", "bottom_right" or "top_left".
COMMON = {"causal": "none", "scale": None, "deterministic": False, "left": None, "right": None}
OP_FIELDS = len(COMMON) + len(OP_OPTIONS)

_Fields: Any = cast(Any, namedtuple)(
    "_Fields",
    (*COMMON, *[x.name for x in _ROWS]),
    defaults=(*COMMON.values(), *[None] * len(_ROWS)),
)
PLACES = {name: _Fields._fields.index(name) for name in OPTIONS}
FIRST_FUNCTION = PLACES[FUNCTIONS[0]]
FIRST_CAPTURED = _Fields._fields.index("captured_0")


class Options(_Fields):
    """All that a call asks for. An op takes the first `OP_FIELDS` one by one, or the first few."""

    __slots__ = ()

    @property
    def window(self) -> Window:
        left, right = (OPEN if s is None else min(s, OPEN) for s in (self.left, self.right))
        return Window(left, right if self.causal == "none" else 0, int(self.causal != "top_left"))

    @property
    def names(self) -> tuple[str, ...]:
        """Of the table's options that it has."""
        return tuple([name for name, i in PLACES.items() if self[i] is not None])


@dataclass(frozen=True)
class Features:
    """Which options a kernel is compiled for."""

    names: tuple[str, ...] = ()  # in the table's order
    bias_dtype: str = ""  # or that of the rotary tables
    score_mod: str = ""  # its program
    mask_mod: str = ""

    @staticmethod
    def of(given: Iterable[str], bias_dtype: str = "", *programs: str) -> "Features":
        """For the options that a call gives, and those that the launch will add."""
        names = set(given) - {"batch_invariant"}
        if names.intersection(BLOCK_SPARSE):
            names.add("block_lists")
        return Features(tuple(name for name in OPTIONS if name in names), bias_dtype, *programs)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def has_any(self, *names: str) -> bool:
        return any(name in self.names for name in names)

    def only(self, *names: str) -> "Features":
        programs = [getattr(self, name) * (name in names) for name in FUNCTIONS]
        kept = tuple(name for name in self.names if name in names)
        return Features(kept, self.bias_dtype * ("bias" in kept), *programs)

    def without(self, *names: str) -> "Features":
        return replace(self, names=tuple(name for name in self.names if name not in names))

    def having(self, added: str) -> "Features":
        return replace(self, names=tuple(name for name in OPTIONS if name in (*self.names, added)))

    @property
    def bias_itemsize(self) -> int:
        return 0 if "bias" not in self else 4 if self.bias_dtype == "float32" else 2

    @property
    def name(self) -> str:
        return "".join(f"_{name}" for name in self.names if OPTIONS[name].named)

    @property
    def picker(self) -> Callable[[Options], Any]:
        """Gives what the kernel takes as its last argument, which is None if that is nothing."""
        places = [PLACES[name] for name in self.names]
        return lambda options: tuple([options[i] for i in places]) or None

    def restore(self, aux: tuple[Any, ...] | None) -> Options:
        """In the kernel. The scale and the window come apart from these.

        A function is its program and what it captured.
        """
        given = dict(zip(self.names, aux or (), strict=True))
        given |= {name: (getattr(self, name), given[name]) for name in FUNCTIONS if name in given}
        return Options(**given)


PLAIN = Features()
