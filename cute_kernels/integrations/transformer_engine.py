"""An attention module with TransformerEngine's signature and conventions."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.integrations import te_padding
from cute_kernels.integrations.conventions import as_window, refuse, unbind
from cute_kernels.integrations.te_padding import Hidden
from cute_kernels.reference.attention import Causal
from cute_kernels.runtime.checks import check_tensors

FORMATS = {"sbhd": "seq, batch", "bshd": "batch, seq", "thd": "tokens"}
CAUSAL: dict[str, Causal] = {
    "no_mask": False,
    "padding": False,
    "arbitrary": False,
    "causal": "top_left",
    "padding_causal": "top_left",
    "causal_bottom_right": True,
    "padding_causal_bottom_right": True,
}
BIASES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAXES = ("vanilla", "off-by-one", "learnable")
DISPATCHES = ("auto", "grouped")
POLICY_KEYS = ("sequence_ids", "mask_type", "window_size")


class DotProductAttention(torch.nn.Module):
    """Masks are True where hidden, and the output's heads are merged into one dimension."""

    softmax_offset: Tensor | None
    softcap = 0.0  # for a module that was pickled without one

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",  # means nothing without a group
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
        *,
        softcap: float = 0.0,
    ) -> None:
        super().__init__()
        context = {"cp_group": cp_group, "cp_global_ranks": cp_global_ranks, "cp_stream": cp_stream}
        refuse("this module has no context parallelism", **context)
        refuse("no score is ever stored", return_max_logit=return_max_logit)
        dim, v_dim = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels,) * 2
        ranks = tp_size if tp_group is None else tp_group.size()
        heads = num_attention_heads // ranks
        kv_heads = (num_gqa_groups or num_attention_heads) // ranks
        self.head_shapes = [(heads, dim), (kv_heads, dim), (kv_heads, v_dim)]
        self.name, self.layer_number = name, 1 if layer_number is None else layer_number
        self.attention_type = _one_of("attention_type", attention_type, ("self", "cross"))
        self.attention_dropout = attention_dropout
        self.qkv_format = _one_of("qkv_format", qkv_format, FORMATS)
        self.attn_mask_type = _mask_type(attn_mask_type)
        self.window_size = _window_size(self.attn_mask_type, window_size or (-1, -1))
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_scale = dim**-0.5 if softmax_scale is None else softmax_scale
        self.softcap = _softcap(softcap) or 0.0
        self.deterministic = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
        tracker = None if sequence_parallel else get_rng_state_tracker
        self.rng_states_tracker: Any = tracker and tracker()
        if _one_of("softmax_type", softmax_type, SOFTMAXES) == "learnable":
            device = "cuda" if torch.cuda.is_available() else None  # as TransformerEngine does
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, device=device))
        else:
            self.softmax_offset = None
        self.softmax_type = softmax_type

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Hidden = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,  # a hint: the scores are always recomputed
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,  # a hint
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,  # always so, without fp8
        num_splits: int | None = 1,  # a hint
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        *,
        softcap: float | None = None,
        thd_attention_policies: Sequence[dict[str, Any]] | None = None,
        thd_attention_policy_dispatch: str = "auto",  # a hint
    ) -> Tensor:
        """An option given here replaces the module's for this call."""
        refuse("use cute_kernels.flash_attention_kvcache", inference_params=inference_params)
        refuse("use cute_kernels.quantize on the result", fp8_output=fp8_output)
        refuse(
            "use core_attention_bias",
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        _one_of("thd_attention_policy_dispatch", thd_attention_policy_dispatch, DISPATCHES)
        layout = _one_of("qkv_format", qkv_format or self.qkv_format, FORMATS)
        kind = _mask_type(attn_mask_type or self.attn_mask_type)
        layers = query_layer, key_layer, value_layer
        q, k, v = _unpacked(layers, qkv_layer, kv_layer, FORMATS[layout], qkv_interleave_dim)
        self._check_shapes(layout, query_layer=q, key_layer=k, value_layer=v)
        options = self._options(q, softcap)
        if options["softcap"] and core_attention_bias_type == "pre_scale_bias":
            raise ValueError(
                "softcap is not supported here with a 'pre_scale_bias', which would lie inside the "
                "cap; a 'post_scale_bias' is added after it"
            )
        options |= self._bias(q, core_attention_bias_type, core_attention_bias, alibi_slopes)
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        if thd_attention_policies is None:
            window_size = window_size or self.window_size
            options = self._masked(q, k, options, kind, window_size, bottom_right_diagonal)
        else:
            if layout != "thd":
                raise ValueError(f"thd_attention_policies needs qkv_format 'thd', not {layout!r}")
            refuse(
                "each of thd_attention_policies has its own",
                attn_mask_type=attn_mask_type,
                window_size=window_size,
                attention_mask=attention_mask,
            )
            groups = self._groups(q, k, options, thd_attention_policies, bottom_right_diagonal)

        starts = cu_seqlens_q, cu_seqlens_kv
        forks = self.rng_states_tracker is not None and options["dropout_p"] > 0
        with self.rng_states_tracker.fork() if forks else nullcontext():
            if layout != "thd":
                return _attend_dense(q, k, v, layout, kind, attention_mask, starts, options)
            gaps = cu_seqlens_q_padded, cu_seqlens_kv_padded
            gaps = (None, None) if pad_between_seqs is False else gaps
            if thd_attention_policies is not None:
                return te_padding.attend_groups(q, k, v, starts, gaps, groups).flatten(-2)
            if "padding" not in kind:
                raise ValueError(f"qkv_format 'thd' needs a padding attn_mask_type, not {kind!r}")
            options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_kv}
            return te_padding.attend_packed(q, k, v, starts, gaps, options).flatten(-2)

    def _options(self, q: Tensor, softcap: float | None) -> dict[str, Any]:
        off_by_one = self.softmax_type == "off-by-one"
        return {
            "scale": self.softmax_scale,
            "softcap": _softcap(self.softcap if softcap is None else softcap),
            "sinks": q.new_zeros(q.shape[-2]) if off_by_one else self.softmax_offset,
            "dropout_p": self.attention_dropout if self.training else 0.0,
            "deterministic": self.deterministic,
        }

    def _bias(
        self, q: Tensor, kind: str, bias: Tensor | None, slopes: Tensor | None
    ) -> dict[str, Tensor]:
        advice = (
            f"core_attention_bias_type is {_one_of('core_attention_bias_type', kind, BIASES)!r}"
        )
        if kind != "alibi":
            refuse(advice, alibi_slopes=slopes)
        if kind in ("no_bias", "alibi"):
            refuse(advice, core_attention_bias=bias)
            if kind == "no_bias":
                return {}
            return {"alibi_slopes": _default_slopes(q) if slopes is None else slopes}
        if bias is None:
            raise ValueError(f"{advice}, which needs core_attention_bias")
        return {"bias": bias.float() * self.softmax_scale if kind == "pre_scale_bias" else bias}

    def _masked(
        self,
        q: Tensor,
        k: Tensor,
        options: dict[str, Any],
        kind: str,
        window_size: Sequence[int],
        bottom_right: bool | None,
    ) -> dict[str, Any]:
        window = as_window(_window_size(kind, window_size))
        options = options | {"causal": CAUSAL[kind], "window": window}
        if bottom_right is False and not options["causal"]:
            self._check_one_diagonal(q, k, options)
        return options

    def _groups(
        self,
        q: Tensor,
        k: Tensor,
        options: dict[str, Any],
        policies: Sequence[dict[str, Any]],
        bottom_right: bool | None,
    ) -> list[te_padding.Group]:
        if not isinstance(policies, (list, tuple)) or not policies:
            raise ValueError("thd_attention_policies must be a list of one or more dicts")
        groups = []
        for i, policy in enumerate(policies):
            name = f"thd_attention_policies[{i}]"
            keys = set(policy) if isinstance(policy, dict) else set()
            if keys - {"bottom_right_diagonal"} != set(POLICY_KEYS):
                raise ValueError(
                    f"{name} must be a dict of {', '.join(POLICY_KEYS)} and, "
                    "optionally, bottom_right_diagonal"
                )
            kind = _mask_type(policy["mask_type"], f"{name}'s mask_type")
            if "padding" not in kind:
                raise ValueError(f"{name} needs a padding mask_type, not {kind!r}")
            window, own = policy["window_size"] or (-1, -1), policy.get("bottom_right_diagonal")
            masked = self._masked(q, k, options, kind, window, bottom_right if own is None else own)
            groups.append((policy["sequence_ids"], masked))
        return groups

    def _check_one_diagonal(self, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        square = self.attention_type == "self" and q.shape[:-2] == k.shape[:-2]
        if not square and te_padding.has_diagonal(options):
            raise ValueError(
                "bottom_right_diagonal=False is not supported here for cross attention with a "
                "window or ALiBi, unless attn_mask_type is causal"
            )

    def _check_shapes(self, layout: str, **tensors: Tensor) -> None:
        check_tensors(**tensors)
        for (name, x), (heads, dim) in zip(tensors.items(), self.head_shapes, strict=True):
            if x.ndim != len(layout) or x.shape[-2:] != (heads, dim):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; it must be {layout!r}, "
                    f"with {heads} heads of dim {dim}"
                )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(f"{prefix}_extra_state", None)  # TransformerEngine's fp8 statistics
        super()._load_from_state_dict(state, prefix, *rest)


def _attend_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    kind: str,
    hidden: Hidden,
    starts: te_padding.Starts,
    options: dict[str, Any],
) -> Tensor:
    if layout == "sbhd":
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    if "padding" in kind:
        out = te_padding.attend_padded(q, k, v, hidden, starts, options)
    elif kind == "arbitrary":
        if not isinstance(hidden, Tensor):
            raise ValueError("attn_mask_type 'arbitrary' needs one tensor as attention_mask")
        out = ck.flash_attention(q, k, v, attn_mask=hidden == 0, **options)
    else:
        out = ck.flash_attention(q, k, v, **options)
    return (out.transpose(0, 1) if layout == "sbhd" else out).flatten(-2).contiguous()


def _unpacked(
    layers: Sequence[Any], qkv: Tensor | None, kv: Tensor | None, leading: str, dim: int
) -> Sequence[Tensor]:
    if qkv is None and kv is None:
        return layers
    if dim not in (-3, -2):
        raise ValueError(f"qkv_interleave_dim is {dim}; it must be -3 or -2")
    refuse("qkv_layer or kv_layer holds it", key_layer=layers[1], value_layer=layers[2])
    if qkv is not None:
        refuse("qkv_layer holds it", query_layer=layers[0], kv_layer=kv)
        return unbind("qkv_layer", qkv, 3, leading, dim)
    return [layers[0], *unbind("kv_layer", kv, 2, leading, dim)]


def _default_slopes(q: Tensor) -> Tensor:
    """ALiBi's geometric series for a power of two; further heads lie between its terms."""
    heads = q.shape[-2]
    whole = 1 << heads.bit_length() - 1
    head = torch.arange(heads, device=q.device)
    return 2 ** (-8 / whole * torch.where(head < whole, head + 1, head - whole + 0.5))


def _softcap(cap: float) -> float | None:
    if not 0 <= cap < math.inf:
        raise ValueError(f"softcap is {cap}; it must be positive and finite, or 0 for no cap")
    return cap or None


def _mask_type(kind: str, name: str = "attn_mask_type") -> str:
    kind = str(kind).replace(",", "_")
    return _one_of(name, "padding_causal" if kind == "causal_padding" else kind, CAUSAL)


def _window_size(kind: str, window_size: Sequence[int]) -> tuple[int, int]:
    """(-1, 0) is no window but the causal mask, which only the mask's type turns on."""
    left, right = as_window(window_size) or (None, None)
    if CAUSAL[kind]:
        return (-1, -1) if left is None else (left, 0)
    if left is None and right == 0:
        return -1, -1
    return -1 if left is None else left, -1 if right is None else right


def _one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return value
