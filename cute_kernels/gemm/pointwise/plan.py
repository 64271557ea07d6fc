"""Launching the activation kernels. Results are contiguous."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.gemm.kernels.config import GATES, ActivationKernel
from cute_kernels.gemm.validation import activated_shape
from cute_kernels.reference.gemm import ACTIVATIONS
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.autograd import gradients_of
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.plans import PLANS, dtype_name, remember


def new_result(x: Tensor, activation: str) -> Tensor:
    return x.new_empty(activated_shape(tuple(x.shape), activation))


def run(x: Tensor, activation: str) -> Tensor:
    y = new_result(x, activation)
    if plans.gpu_for(x.device) is None:
        return y.copy_(ACTIVATIONS[activation](_widened(x)))
    _launch(activation, _dense(x), y)
    return y


def run_backward(x: Tensor, dy: Tensor, activation: str) -> Tensor:
    dx = x.new_empty(x.shape)
    if plans.gpu_for(x.device) is None:
        function = ACTIVATIONS[activation]
        return dx.copy_(gradients_of(lambda x: [function(x)], [_widened(x)], [_widened(dy)])[0])
    _launch(activation, _dense(x), _dense(dy), dx)
    return dx


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _dense(x: Tensor) -> Tensor:
    return x.resolve_neg().contiguous()


def _launch(activation: str, *tensors: Tensor) -> None:
    y = tensors[1]  # or dy
    if y.numel() == 0:
        return
    per_vector = ALIGNMENT // y.itemsize
    width = y.shape[-1] if y.ndim else 1
    # Without a gate rows mean nothing, so odd ones are cut anew.
    if width % per_vector and activation not in GATES and y.numel() % per_vector == 0:
        width = per_vector
    vectors = width % per_vector == 0 and not any(t.data_ptr() % ALIGNMENT for t in tensors)
    rows = y.numel() // width
    _kernel(y, activation, vectors, len(tensors) == 3)(*[t.view(rows, -1) for t in tensors])


def _kernel(like: Tensor, activation: str, vectors: bool, backward: bool) -> Callable[..., None]:
    key = "activation", like.device, like.dtype, activation, vectors, backward
    if kernel := PLANS.get(key):
        return kernel
    gpu = plans.gpu_for(like.device)
    assert gpu is not None
    config = ActivationKernel(dtype_name(like.dtype), activation, vectors, backward)
    return remember(key, compiler.load(config, gpu.target))
