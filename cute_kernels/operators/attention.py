"""An attention's config, and the operator that is compiled from it."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from cute_kernels.attention import api
from cute_kernels.attention.block_mask.lists import LISTED_KEYS
from cute_kernels.attention.heuristics.backward import LONG_WORK
from cute_kernels.attention.kernels.config import MAX_DIM
from cute_kernels.attention.kernels.params import OPTIONS, PER_TOKEN_MASKS, Options
from cute_kernels.attention.options import (
    KINDS,
    MASKS,
    NUMBERS,
    check_offsets,
    common,
    window_sides,
)
from cute_kernels.operators import fields
from cute_kernels.operators.base import Operator
from cute_kernels.reference.attention import Causal
from cute_kernels.runtime import overrides
from cute_kernels.runtime.checks import check_destination, check_tensors
from cute_kernels.runtime.dispatch import autocast
from cute_kernels.runtime.torch_internals import is_any_autocast_enabled

# Apart from the tile, plans compare lengths and amounts of work with thresholds. These lie on both
# sides of each, and are closest where a few queries are packed into a tile.
BATCHES = (1, 4096)
Q_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 256, 4096, LONG_WORK, 65536)
K_LENGTHS = (1, LISTED_KEYS * 7 // 8, 1024, 2 * LONG_WORK, 65536)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """`flash_attention` at any lengths and batch size. Options have the meaning they have there.

    Args:
        heads, dim: of `q`. `kv_heads` and `v_dim` are the same by default.
        layout: the order of the dimensions of `q`, `k`, `v` and the output, each at any strides.
            "thd" is `flash_attention_varlen`'s, and the call then takes both `cu_seqlens`.
        q_valid, kv_valid, segment_ids, attn_mask, alibi_slopes, sinks: whether the call takes it.
        bias: its dtype, or None for a call without it.
        backward: also compile the gradients' kernels now, not at their first use.
    """

    heads: int
    dim: int
    kv_heads: int | None = None
    v_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    layout: Literal["bshd", "bhsd", "thd"] = "bshd"
    causal: Causal = False
    scale: float | None = None
    window: tuple[int | None, int | None] | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    q_valid: bool = False
    kv_valid: bool = False
    segment_ids: bool = False
    attn_mask: bool = False
    bias: torch.dtype | None = None
    alibi_slopes: bool = False
    sinks: bool = False
    deterministic: bool = False
    return_lse: bool = False
    backward: bool = False

    def __post_init__(self) -> None:
        fields.check_flags(self)
        heads, dim = fields.count("heads", self.heads), fields.count("dim", self.dim, MAX_DIM)
        kv_heads = heads if self.kv_heads is None else fields.count("kv_heads", self.kv_heads)
        v_dim = dim if self.v_dim is None else fields.count("v_dim", self.v_dim, MAX_DIM)
        if heads % kv_heads:
            raise ValueError(f"kv_heads is {kv_heads}; it must divide heads, which is {heads}")
        fields.settle(
            self,
            heads=heads,
            dim=dim,
            kv_heads=None if kv_heads == heads else kv_heads,
            v_dim=None if v_dim == dim else v_dim,
            dtype=fields.dtype("dtype", self.dtype, fields.HALF),
            scale=None if self.scale is None else fields.number("scale", self.scale),
            window=None if self.window is None else window_sides(self.window),
            bias=fields.dtype("bias", self.bias, (None, *fields.FLOATS)),
        )
        for name in _NUMBERS:
            value = getattr(self, name)
            value = value if value is None else NUMBERS[OPTIONS[name].takes](name, value)
            fields.settle(
                self, **{name: getattr(AttentionConfig, name) if value is None else value}
            )
        fields.one_of("layout", self.layout, ("bshd", "bhsd", "thd"))
        fields.one_of("causal", self.causal, tuple(MASKS))
        for name in PER_TOKEN_MASKS if self.layout == "thd" else ():
            if getattr(self, name):
                fields.refuse(self, name, f'the layout "thd" takes no {name}')


# The options that a config has a field for.
_FIELDS = [name for name in OPTIONS if name in AttentionConfig.__dataclass_fields__]
_NUMBERS = [name for name in _FIELDS if not OPTIONS[name].dtype]
# The tensors that may come with q, k and v, and the field that says whether each does.
TENSORS = {"cu_seqlens_q": "layout", "cu_seqlens_k": "layout"}
TENSORS |= {name: name for name in _FIELDS if OPTIONS[name].dtype}


class AttentionOperator(Operator[AttentionConfig]):
    """What `compile` makes of an `AttentionConfig`."""

    kind = "attention"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **tensors: Any
    ) -> Any:
        """The output, or with `return_lse` that and the LSE. `tensors` are those the config names.

        `out` is any view of the result's shape. Such a call has no gradient.
        """
        config = self.config
        check_tensors(q=q, k=k, v=v)
        if out is None and is_any_autocast_enabled():
            q, k, v = autocast(q), autocast(k), autocast(v)
        _check_operands(config, q, k, v)
        given = self._given(tensors)
        if out is not None:
            fields.match_dtype(config, "dtype", "out", out)
            check_destination(out, q, (*q.shape[:-1], v.shape[-1]), q.dtype)
        if config.layout == "bhsd":
            return self._transposed(out, q, k, v, given)
        result, lse = self._launch(out, q, k, v, *given)
        return (result, lse) if config.return_lse else result

    def _transposed(self, out: Tensor | None, q: Tensor, k: Tensor, v: Tensor, given: Any) -> Any:
        view = None if out is None else out.transpose(1, 2)
        result, lse = self._launch(view, *[x.transpose(1, 2) for x in (q, k, v)], *given)
        result = result.transpose(1, 2) if out is None else out
        return (result, lse) if self.config.return_lse else result

    def _given(self, tensors: dict[str, Any]) -> list[Any]:
        """In the order of `TENSORS`."""
        config = self.config
        for name in tensors:
            if name not in TENSORS:
                raise TypeError(f"the operator takes no {name}; options belong in its config")
        for name, field in TENSORS.items():
            wanted = config.layout == "thd" if field == "layout" else bool(getattr(config, field))
            if wanted != (tensors.get(name) is not None):
                found = f"{name} is {'not given' if wanted else 'given'}"
                fields.refuse(config, field, found, TypeError)
        fields.match_dtype(config, "bias", "bias", tensors.get("bias"))
        mask = tensors.get("attn_mask")
        if isinstance(mask, Tensor) and mask.dtype != torch.bool:
            raise TypeError(f"attn_mask is {mask.dtype}; an operator takes bool, or a BlockMask")
        return [tensors.get(name) for name in TENSORS]

    def _run(
        self, out: Tensor | None, *inputs: Any, deterministic: bool = False
    ) -> tuple[Tensor, Any]:
        config, (q, k, v) = self.config, inputs[:3]
        named = {name: x for name, x in zip(TENSORS, inputs[3:], strict=True) if x is not None}
        named |= {name: x for name in _NUMBERS if (x := getattr(config, name))}
        fields = common(
            config.causal, config.scale, config.window, config.deterministic or deterministic
        )
        options = Options(*fields, **named) if named else fields
        if config.layout != "thd":
            result = api.attend(q, k, v, options, config.return_lse, out)
            return result if config.return_lse else (result, None)
        check_offsets(q, named["cu_seqlens_q"], named["cu_seqlens_k"])
        result = api.attend(
            q.unsqueeze(0),
            k.unsqueeze(0),
            v.unsqueeze(0),
            options,
            config.return_lse,
            out if out is None else out[None],
        )
        result, lse = result if config.return_lse else (result, None)
        return result.squeeze(0) if out is None else out, lse if lse is None else lse.squeeze(0)

    def _sizes(self, *inputs: Any) -> dict[str, int]:
        q, k, _, offsets = inputs[:4]
        batch = len(offsets) - 1 if isinstance(offsets, Tensor) and offsets.ndim else len(q)
        return {"batch": batch, "q_len": q.shape[-3], "k_len": k.shape[-3]}

    def _describe(self, choice: Any) -> dict[str, Any]:
        return {"tile": asdict(choice)}

    def _probe(self, dry_run: overrides.DryRun) -> None:
        for inputs in _probes(self.config):
            for tile in self._candidates(inputs):  # a tile brings its own list of blocks
                overrides.overridden(_always(tile), self._run, None, *inputs)
            if self.config.backward:
                self._differentiate(inputs)

    def _differentiate(self, inputs: tuple[Any, ...]) -> None:
        """`torch.use_deterministic_algorithms` can be turned on at any time."""
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        tensors = dict(zip(TENSORS, inputs[3:], strict=True))
        biases = [None]
        if self.config.bias:
            biases = [tensors["bias"].detach().requires_grad_(x) for x in (False, True)]
        for bias, deterministic in product(biases, {self.config.deterministic, True}):
            tensors["bias"] = bias
            result, _ = self._run(None, *leaves, *tensors.values(), deterministic=deterministic)
            torch.autograd.grad(result, leaves, torch.empty_like(result))


def _always(choice: Any) -> overrides.TileOverride:
    def override(rule: Any, candidates: Iterable[Any]) -> Any:
        return choice

    return override


def _probes(config: AttentionConfig) -> Iterator[tuple[Any, ...]]:
    def new(dtype: Any, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def option(name: str, sizes: dict[str, int], is_shared: bool) -> Tensor:
        """One that can broadcast may be the same for all batches and heads."""
        row = OPTIONS[name]
        dtype = config.bias if name == "bias" else KINDS[row.takes].dtypes[0]
        shared = ("batch", "heads") if is_shared and row.shapes == "broadcast" else ()
        return new(dtype, *[sizes[dim] for dim in row.dims if dim not in shared])

    heads, kv_heads, packed = config.heads, config.kv_heads or config.heads, config.layout == "thd"
    sharing = (True, False) if config.bias else (True,)  # its gradient has a kernel for each
    names = list(TENSORS)[2:]
    for batch, q_len, k_len, is_shared in product(BATCHES, Q_LENGTHS, K_LENGTHS, sharing):
        k_len = q_len if config.segment_ids else k_len
        queries, keys = ((batch * n,) if packed else (batch, n) for n in (q_len, k_len))
        sizes = {"batch": batch, "heads": heads, "q_len": q_len, "k_len": k_len, "seq": q_len}
        offsets = new(torch.int32, batch + 1) if packed else None
        yield (
            new(config.dtype, *queries, heads, config.dim),
            new(config.dtype, *keys, kv_heads, config.dim),
            new(config.dtype, *keys, kv_heads, config.v_dim or config.dim),
            offsets,
            offsets,
            *[option(name, sizes, is_shared) if getattr(config, name) else None for name in names],
        )


def _check_operands(config: AttentionConfig, q: Tensor, k: Tensor, v: Tensor) -> None:
    kv_heads = "heads" if config.kv_heads is None else "kv_heads"
    v_dim = "dim" if config.v_dim is None else "v_dim"
    operands = ("q", q, "heads", "dim"), ("k", k, kv_heads, "dim"), ("v", v, kv_heads, v_dim)
    for name, tensor, heads, dim in operands:
        fields.match_dtype(config, "dtype", name, tensor)
        shape = tensor.shape
        if len(shape) != len(config.layout):
            fields.refuse(config, "layout", f"{name} has shape {tuple(shape)}")
        for field, size in (heads, shape[config.layout.index("h")]), (dim, shape[-1]):
            if size != getattr(config, field):
                fields.refuse(config, field, f"{name} has shape {tuple(shape)} as {config.layout}")
