"""`linear` on a packed weight for tracers, modes and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.int4 import plan

int4_linear = torch.library.custom_op("cute_kernels::int4_linear", plan.run, mutates_args=())


@int4_linear.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(plan.result_shape(x, *rest))
