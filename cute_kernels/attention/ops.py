"""`flash_attention` as a `torch.library` op, for tracers, modes and tensor subclasses."""

import torch
from torch import Tensor

from cute_kernels.attention import plan


# A Scalar, unlike a float, may be symbolic, as a scale read from a tensor is under tracing.
@torch.library.custom_op(
    "cute_kernels::flash_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, str mask, Scalar? scale, bool return_lse)"
    " -> (Tensor, Tensor)",
)
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: str, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor]:
    out, lse = plan.run(q, k, v, mask, scale, return_lse)
    # The empty LSE belongs to the plan, and an op must return tensors of its own.
    return out, lse if return_lse else torch.empty_like(lse)


@flash_attention.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, mask: str, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor]:
    plan.validate(q, k, v)
    out, lse = plan.result_layouts(q, v, return_lse)
    return q.new_empty_strided(*out), q.new_empty_strided(*lse, dtype=torch.float32)
