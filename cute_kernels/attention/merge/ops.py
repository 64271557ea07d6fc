"""`merge_attention` as `torch.library` ops. `stacks` is as in `plan`."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.merge import plan
from cute_kernels.runtime.autograd import no_second_derivative


@torch.library.custom_op("cute_kernels::merge_attention", mutates_args=())
def merge_attention(stacks: list[Tensor]) -> tuple[Tensor, Tensor]:
    return plan.run(stacks)


@torch.library.custom_op("cute_kernels::merge_attention_backward", mutates_args=())
def merge_attention_backward(stacks: list[Tensor], dout: Tensor, dlse: Tensor) -> list[Tensor]:
    return plan.run_backward(stacks, dout, dlse)


def _save(ctx: Any, inputs: tuple[list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, dout: Tensor, dlse: Tensor) -> list[Tensor]:
    return merge_attention_backward(list(ctx.saved_tensors), dout, dlse)


merge_attention.register_fake(plan.new_results)
merge_attention.register_autograd(_backward, setup_context=_save)
merge_attention_backward.register_fake(lambda stacks, dout, dlse: plan.new_gradients(stacks))
merge_attention_backward.register_autograd(no_second_derivative("merge_attention"))
