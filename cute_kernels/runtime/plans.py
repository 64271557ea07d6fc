"""The cache of launch plans: all that a call's shapes, strides and options decide, worked out once.

A key holds everything that validation and planning read, so a hit needs no checks.
Neither keys nor plans hold a caller's tensor.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cute_kernels.runtime.gpu import Gpu, current_gpu, plan_cache
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.overrides import DRY_RUN

MAX_PLANS = 4096
PLANS: dict[Hashable, Any] = plan_cache()

Plan = TypeVar("Plan")


def signature(t: Tensor) -> Hashable:
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT, t.is_neg()


def remember(key: Hashable, plan: Plan) -> Plan:
    if DRY_RUN.get():  # its kernels do nothing
        return plan
    # Starting over costs no compile, and spares every hit the bookkeeping of an LRU.
    if len(PLANS) >= MAX_PLANS:
        PLANS.clear()
    PLANS[key] = plan
    return plan


def gpu_for(device: torch.device) -> Gpu | None:
    """The GPU to plan for, or None where the reference runs."""
    if dry_run := DRY_RUN.get():
        return dry_run.gpu
    return current_gpu(device.index) if device.type == "cuda" else None


def is_placeholder(tensor: Tensor) -> bool:
    """A meta tensor needs no kernel, unless a rehearsal is asking which it would get."""
    return tensor.is_meta and not DRY_RUN.get()


def dtype_name(dtype: torch.dtype) -> Any:
    """A dtype as kernel configs, which know nothing of torch, spell it."""
    return str(dtype).removeprefix("torch.")
