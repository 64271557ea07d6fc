"""Linear layers, gated MLPs and RMS norms in a model that `accelerate` has switched.

A `switch_` function gives False for a module of another kind, and raises `Left` for one that it
cannot serve. It goes by what a module computes, since names promise nothing.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import rms_norm
from transformers.pytorch_utils import Conv1D

from cute_kernels.gemm import gate
from cute_kernels.gemm.fp8.linear import sharing_codes
from cute_kernels.gemm.kernels.moe.config import GATE_FUNCTIONS
from cute_kernels.gemm.linear import linear
from cute_kernels.integrations.transformers.experts import ACTIVATIONS
from cute_kernels.integrations.transformers.switching import Left, precision_of, switch
from cute_kernels.reference.gemm import ACTIVATIONS as FUNCTIONS
from cute_kernels.runtime.dispatch import PLAIN_TYPES
from cute_kernels.runtime.invariance import MODE
from cute_kernels.runtime.torch_internals import stand_in

SMALL_LAYER = 2**36  # multiplications: Hopper's time for three such covers a slow host's calls


def switch_linear(module: Any, precision: str | None) -> bool:
    if not isinstance(module, nn.Linear | Conv1D):
        return False
    if getattr(type(module).forward, "__wrapped__", type(module).forward) not in _LINEARS:
        raise Left("its class has a forward of its own")
    switch(module, run_linear, precision=precision, request=None)
    return True


_LINEARS = nn.Linear.forward, Conv1D.forward


def run_linear(module: Any, usual: Any, input: Tensor) -> Any:
    weight = module.weight
    if type(weight) not in PLAIN_TYPES or type(input) not in PLAIN_TYPES:  # sharded or quantized
        return usual(module, input)
    if module.request is not None:  # see `loss`
        return module.request.serve(input, weight, module.bias)
    precision = precision_of(module)
    if precision is None and _waits_for_host(input, weight):
        return usual(module, input)
    matrix = weight if usual is nn.Linear.forward else weight.t()
    return linear(input, matrix, module.bias, precision=precision)


def _waits_for_host(x: Tensor, weight: Tensor) -> bool:
    """Whether the layer trains, and is so small that PyTorch's backward in C++ is the faster."""
    if torch.compiler.is_compiling() or MODE.is_on or not (x.is_cuda and torch.is_grad_enabled()):
        return False
    is_small = x.ndim > 0 and x.numel() * weight.numel() < SMALL_LAYER * x.shape[-1]
    return is_small and (x.requires_grad or weight.requires_grad)


class _Children(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def switch_mlp(module: Any) -> bool:
    """Its three layers are still called, so adapters and hooks on them work."""
    names = dict(module.named_children())
    if not ({"gate_proj", "up_proj", "down_proj"} <= set(names) or "gate_up_proj" in names):
        return False
    if not hasattr(module, "gate_activation"):
        module_name = _activation_of(module)
        if (activation := ACTIVATIONS.get(type(names[module_name]).__name__)) is None:
            raise Left("its activation is neither SiLU nor GELU")
        switch(module, run_mlp, gate_activation=GATE_FUNCTIONS[activation])
    return True


def _activation_of(module: Any) -> str:
    """The child `f`, if the module is `down_proj(f(gate_proj(x)) * up_proj(x))` and no more."""
    try:
        *steps, end = _Children().trace(stand_in(module)).nodes
        ((product,),) = [x.args for x in end.args if x.target == "down_proj"]
        activated, up = product.args
        (inner,), (x,) = activated.args, up.args
        layers = [y.target for y in (inner, up)] == ["gate_proj", "up_proj"] and inner.args == (x,)
        is_plain = len(steps) == 6 and x.op == "placeholder" and not any(y.kwargs for y in steps)
        if layers and is_plain and product.target is operator.mul and activated.op == "call_module":
            return str(activated.target)
    except Exception:  # the model's own code, which may do anything with a proxy
        pass
    raise Left("it is not just down_proj(act(gate_proj(x)) * up_proj(x))")


def run_mlp(module: Any, usual: Any, *arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_compiling():  # which fuses the gate by itself
        return usual(module, *arguments, **keywords)
    (x,) = *arguments, *keywords.values()
    halves = sharing_codes(lambda: (module.gate_proj(x), module.up_proj(x)))
    if type(halves[0]) is type(halves[1]) is Tensor and gate.fits(*halves):
        return module.down_proj(gate.gated(*halves, module.gate_activation))
    return module.down_proj(FUNCTIONS[module.gate_activation](halves[0]) * halves[1])


def switch_norm(module: Any) -> bool:
    """To PyTorch's fused kernels, which also save no copy in fp32."""
    if not type(module).__name__.endswith("RMSNorm") or isinstance(module, nn.RMSNorm):
        return False
    if not hasattr(module, "norm_epsilon"):
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not (isinstance(epsilon, float) and _is_rms_norm(module, epsilon)):
            raise Left("it is not just weight * x / rms(x)")
        switch(module, run_norm, norm_epsilon=epsilon)
    return True


def _is_rms_norm(module: Any, epsilon: float) -> bool:
    """By rows that are large, and by rows so small that the epsilon shows."""
    if [name for name, _ in module.named_parameters()] != ["weight"] or module.weight.ndim != 1:
        return False
    width = module.weight.shape[0]
    steps = torch.arange(2 * width, dtype=torch.float32, device="cpu").view(2, width)
    weight, x = steps[0].cos() + 2, steps.sin() * steps.new_tensor([[30], [epsilon**0.5]]) + 1e-4
    try:
        found = stand_in(module, weight=weight).forward(x[None])
        return torch.allclose(found, rms_norm(x, [width], weight, epsilon)[None], atol=1e-4)
    except Exception:  # the model's own code
        return False


def run_norm(module: Any, usual: Any, *arguments: Any, **keywords: Any) -> Any:
    x: Any = (*arguments, None)[0]
    weight = module.weight
    is_plain = len(arguments) == 1 and not keywords and type(x) is Tensor
    if not (is_plain and type(weight) in PLAIN_TYPES and x.dtype == weight.dtype):
        return usual(module, *arguments, **keywords)
    if x.shape[-1:] != weight.shape or torch.compiler.is_compiling():
        return usual(module, x)
    if torch.is_autocast_enabled("cuda"):  # which would widen the result
        with torch.autocast("cuda", enabled=False):
            return rms_norm(x, weight.shape, weight, module.norm_epsilon)
    return rms_norm(x, weight.shape, weight, module.norm_epsilon)
