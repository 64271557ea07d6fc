"""`experts_implementation="cute_kernels"`: a layer's experts as one call of `moe`."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from cute_kernels.gemm.kernels.moe.config import CLAMP, SHARPNESS
from cute_kernels.gemm.moe.api import moe
from cute_kernels.integrations.transformers.switching import precision_of

# By the class of a layer's `act_fn`.
ACTIVATIONS = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUActivation": "geglu"}
ACTIVATIONS |= {"GELUTanh": "geglu_tanh", "NewGELUActivation": "geglu_tanh"}


def run_experts(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    """Experts of a kind that `moe` lacks run on transformers' own grouped products."""
    if (activation := activation_of(layer)) is None:
        return grouped_mm_experts_forward(layer, hidden_states, top_k_index, top_k_weights)
    w_gate_up, w_down = (
        x.mT if layer.is_transposed else x for x in (layer.gate_up_proj, layer.down_proj)
    )
    return moe(
        hidden_states,
        w_gate_up,
        w_down,
        top_k_index,
        top_k_weights,
        activation=activation,
        bias_gate_up=layer.gate_up_proj_bias if layer.has_bias else None,
        bias_down=layer.down_proj_bias if layer.has_bias else None,
        interleaved=activation == "clamped_swiglu",
        precision=precision_of(layer) if "precision" in vars(layer) else None,
    )


def activation_of(layer: Any) -> str | None:
    if not layer.has_gate or getattr(layer, "has_post_expert_norm", False):
        return None
    gate = layer._apply_gate.__qualname__
    if gate == "GptOssExperts._apply_gate" and (layer.limit, layer.alpha) == (CLAMP, SHARPNESS):
        return "clamped_swiglu"
    return ACTIVATIONS.get(type(layer.act_fn).__name__) if gate == "_default_apply_gate" else None
