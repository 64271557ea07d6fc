"""What stands in for the kernels on the CPU: the reference, given the same options."""

from typing import Any

from torch import Tensor

from cute_kernels.attention.block_mask.api import unpack_bits
from cute_kernels.attention.kernels.params import OPEN, Extras
from cute_kernels.attention.options import Options
from cute_kernels.reference.attention import Rule, attend, attend_packed
from cute_kernels.runtime.autograd import gradients_of


def results(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    extras, window = options.extras or Extras(), options.window
    rule = Rule(
        causal=False if window.bottom_right else "top_left",
        scale=options.scale,
        window=[None if side == OPEN else side for side in (window.left, window.right)],
        q_valid=extras.q_valid,
        kv_valid=extras.kv_valid,
        segment_ids=extras.segment_ids,
        attn_mask=None if extras.mask_bits is None else unpack_bits(extras.mask_bits, k.shape[1]),
        bias=extras.bias,
        alibi_slopes=extras.alibi_slopes,
        softcap=extras.softcap,
        sinks=extras.sinks,
        dropout_p=extras.dropout_p,
        seed=extras.seed,
    )
    if extras.cu_seqlens_q is None:
        return attend(q, k, v, rule)
    return attend_packed(q, k, v, extras.cu_seqlens_q, extras.cu_seqlens_k, rule)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, dout: Tensor, dlse: Tensor | None, options: Options
) -> dict[str, Tensor]:
    """By name, for q, k and v, and for bias and sinks where the call has them."""
    named = {"q": q, "k": k, "v": v, **(options.extras or Extras())._asdict()}
    names = [name for name in ("q", "k", "v", "bias", "sinks") if named[name] is not None]

    def function(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Any:
        extras = (options.extras or Extras())._replace(**dict(zip(names[3:], others, strict=True)))
        return results(q, k, v, options._replace(extras=extras))

    found = gradients_of(function, [named[name] for name in names], (dout, dlse))
    return dict(zip(names, found, strict=True))
