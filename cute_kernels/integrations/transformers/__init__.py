"""Our kernels for the models of Hugging Face's transformers."""

from collections.abc import Collection
from functools import partial

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from cute_kernels.attention.quantized.worth import check_precision
from cute_kernels.integrations.transformers import refusals
from cute_kernels.integrations.transformers.accelerating import Report, switch_all
from cute_kernels.integrations.transformers.attention import attend
from cute_kernels.integrations.transformers.batching import NAME, install
from cute_kernels.integrations.transformers.experts import run_experts
from cute_kernels.integrations.transformers.masks import make_mask
from cute_kernels.reference.attention import Precision

__all__ = ["NAME", "Report", "accelerate", "register"]


def register(*, precision: Precision | None = None) -> None:
    """Call it before a model is loaded with, or set to, "cute_kernels".

    That name is then an `attn_implementation`, and an `experts_implementation`.

    Args:
        precision: for the calls that need no gradient, and are long enough to gain from 8 bits.
            It holds for all models, until the next `register`.
    """
    check_precision(precision)
    AttentionInterface.register(NAME, partial(attend, registered_precision=precision))
    AttentionMaskInterface.register(NAME, make_mask)
    ExpertsInterface.register(NAME, run_experts)
    install()
    refusals.install()


def accelerate(
    model: nn.Module, *, precision: str | None = None, skip: Collection[str] = ()
) -> Report:
    """Switches a model to our kernels, in place. Its state dict stays as it is.

    Args:
        model: a model of transformers, or a module that holds one, as PEFT's does.
        precision: "fp8" for the linear layers and experts of its blocks, when they train.
        skip: the parts to leave, of "attention", "vision", "rotary", "linear", "mlp", "norm",
            "experts" and "loss". With the loss, a call with labels gives no logits in training.

    Returns:
        What was changed, and what was left and why. It prints as a few lines.
    """
    if NAME not in AttentionInterface():
        register()
    return switch_all(model, precision, skip)
