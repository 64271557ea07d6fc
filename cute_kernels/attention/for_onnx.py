"""What stands in for the op while a model is exported to ONNX: the reference, traced through."""

from torch import Tensor

from cute_kernels.attention import scalars
from cute_kernels.attention.arguments import Given, check_given
from cute_kernels.attention.block_mask.api import BlockMask
from cute_kernels.attention.options import MASKS, Options
from cute_kernels.reference import attention as reference
from cute_kernels.runtime.dispatch import refuse_onnx

_CAUSAL = {mask: causal for causal, mask in MASKS.items()}


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, given: Given
) -> tuple[Tensor, Tensor]:
    check_given(q, k, given)
    if given.cu_seqlens_q is not None:
        refuse_onnx("flash_attention_varlen", "use flash_attention with segment_ids")
    if scalars.dropout_p(given.dropout_p) is not None:
        refuse_onnx(
            "attention with dropout", "export the model in eval mode, with a dropout_p of 0"
        )
    if isinstance(given.attn_mask, BlockMask):
        refuse_onnx("a BlockMask", "call prepare_mask inside the model, or pass the tensor")
    rule = reference.Rule(
        causal=_CAUSAL[options.mask],  # type: ignore[arg-type]
        scale=options.scale,
        window=(options.left, options.right),
        q_valid=given.q_valid,
        kv_valid=given.kv_valid,
        segment_ids=given.segment_ids,
        attn_mask=given.attn_mask,
        bias=given.bias,
        alibi_slopes=given.alibi_slopes,
        softcap=scalars.softcap(given.softcap),
        sinks=given.sinks,
    )
    out, lse = reference.attend(q, k, v, rule)
    return out, lse.float()
