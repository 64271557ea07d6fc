"""An attention module with TransformerEngine's conventions."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.reference.attention import Causal
from cute_kernels.runtime.checks import check_tensors

FORMATS = ("sbhd", "bshd", "thd")
CAUSAL: dict[str, Causal] = {
    "no_mask": False,
    "padding": False,
    "arbitrary": False,
    "causal": "top_left",
    "padding_causal": "top_left",
    "causal_bottom_right": True,
    "padding_causal_bottom_right": True,
}

Hidden = Tensor | Sequence[Tensor] | None


class DotProductAttention(torch.nn.Module):
    """Masks are True where hidden, and the output's heads are merged into one dimension."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        *,
        softmax_scale: float | None = None,
    ) -> None:
        super().__init__()
        dim, v_dim = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels,) * 2
        kv_heads = num_gqa_groups or num_attention_heads
        self.head_shapes = [(num_attention_heads, dim), (kv_heads, dim), (kv_heads, v_dim)]
        self.attention_dropout = attention_dropout
        self.qkv_format = _one_of("qkv_format", qkv_format, FORMATS)
        self.attn_mask_type = _one_of("attn_mask_type", attn_mask_type, CAUSAL)
        self.window_size = window_size
        self.softmax_scale = softmax_scale

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Hidden = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        *,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
    ) -> Tensor:
        """An option given here replaces the module's for this call."""
        layout = _one_of("qkv_format", qkv_format or self.qkv_format, FORMATS)
        kind = _one_of("attn_mask_type", attn_mask_type or self.attn_mask_type, CAUSAL)
        q, k, v = query_layer, key_layer, value_layer
        self._check_shapes(layout, query_layer=q, key_layer=k, value_layer=v)
        window = tuple(None if x < 0 else x for x in window_size or self.window_size or (-1, -1))
        options: dict[str, Any] = {
            "causal": CAUSAL[kind],
            "window": None if window == (None, None) else window,
            "scale": self.softmax_scale,
            "dropout_p": self.attention_dropout if self.training else 0.0,
        }

        if layout == "thd":
            if "padding" not in kind or cu_seqlens_q is None or cu_seqlens_kv is None:
                raise ValueError(
                    "qkv_format 'thd' needs cu_seqlens_q, cu_seqlens_kv and a padding "
                    f"attn_mask_type, which is {kind!r}"
                )
            options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_kv}
            out = ck.flash_attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_kv, **options)
            return out.flatten(-2)

        if layout == "sbhd":
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        if "padding" in kind:
            valid = _valid_tokens(q, k, attention_mask, cu_seqlens_q, cu_seqlens_kv)
            out = _attend_padded(q, k, v, *valid, options)
        elif kind == "arbitrary":
            if not isinstance(attention_mask, Tensor):
                raise ValueError("attn_mask_type 'arbitrary' needs one tensor as attention_mask")
            out = ck.flash_attention(q, k, v, attn_mask=attention_mask == 0, **options)
        else:
            out = ck.flash_attention(q, k, v, **options)
        return (out.transpose(0, 1) if layout == "sbhd" else out).flatten(-2).contiguous()

    def _check_shapes(self, layout: str, **tensors: Tensor) -> None:
        check_tensors(**tensors)
        for (name, x), (heads, dim) in zip(tensors.items(), self.head_shapes, strict=True):
            if x.ndim != len(layout) or x.shape[-2:] != (heads, dim):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; it must be {layout!r}, "
                    f"with {heads} heads of dim {dim}"
                )


def _valid_tokens(
    q: Tensor, k: Tensor, hidden: Hidden, q_starts: Tensor | None, kv_starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """(batch, seq) masks of the queries and of the keys: one object, where one mask was given."""
    if q_starts is not None and kv_starts is not None:
        return _right_padded(q, q_starts), _right_padded(k, kv_starts)
    if hidden is None:
        raise ValueError("a padding attn_mask_type needs attention_mask, or both cu_seqlens")
    pair = (hidden, hidden) if isinstance(hidden, Tensor) else hidden
    shapes, wanted = [tuple(x.shape) for x in pair], [(len(x), 1, 1, x.shape[1]) for x in (q, k)]
    if shapes != wanted:
        raise ValueError(
            f"attention_mask gives shapes {shapes} for the queries and the keys; "
            f"they must be {wanted}"
        )
    q_valid = pair[0][:, 0, 0] == 0
    return q_valid, q_valid if pair[1] is pair[0] else pair[1][:, 0, 0] == 0


def _right_padded(x: Tensor, starts: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device) < starts.diff()[:, None]


def _attend_padded(
    q: Tensor, k: Tensor, v: Tensor, q_valid: Tensor, kv_valid: Tensor, options: dict[str, Any]
) -> Tensor:
    out: Tensor
    if q_valid is kv_valid or not (options["causal"] or options["window"]):
        out = ck.flash_attention(q, k, v, q_valid=q_valid, kv_valid=kv_valid, **options)
        return out
    # The diagonal follows each sequence's own two lengths, which only packing gives the kernel.
    queries, q_starts, places = ck.pack(q, q_valid)
    (keys, kv_starts, _), (values, _, _) = ck.pack(k, kv_valid), ck.pack(v, kv_valid)
    options = options | {"max_seqlen_q": q.shape[1], "max_seqlen_k": k.shape[1]}
    out = ck.flash_attention_varlen(queries, keys, values, q_starts, kv_starts, **options)
    return ck.unpack(out, places, *q.shape[:2])


def _one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return value
