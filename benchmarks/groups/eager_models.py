"""Whole models in bf16 with our attention and with PyTorch's, without a CUDA graph.

The timm models take a training step (forward, loss and backward) under `route_sdpa` and without it.
They have no stochastic depth, and Swin's call of SDPA, which timm leaves off by default, is on.
`generate` is that of transformers, on eight layers of Llama 1B's size, with
`attn_implementation="cute_kernels"` and with `"sdpa"`. The weights are random.
"""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

import benchmarks.row
from benchmarks.eager import wall_times
from benchmarks.row import Arguments, Row, normal
from cute_kernels.integrations.sdpa import route_sdpa
from cute_kernels.runtime.timing import Inputs

TOLERANCE = 0.1  # Each layer rounds to bf16 many times.


def training_step(model: Any, images: Tensor, labels: Tensor, watched: Tensor) -> Tensor:
    """Gives the gradient of the parameter `watched`."""
    model.zero_grad()
    cross_entropy(model(images), labels).backward()
    assert watched.grad is not None
    return watched.grad


def routed_step(*inputs: Any) -> Tensor:
    with route_sdpa(strict=True):
        return training_step(*inputs)


def first_projection(model: Any) -> Tensor:
    """Its gradient has passed through every layer's attention."""
    return next(x for name, x in model.named_parameters() if name.endswith("attn.qkv.weight"))


def exact_step(model: Any, images: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    model = deepcopy(model).float()
    return training_step(model, images.float(), labels, first_projection(model)).flatten()


def timm_row(name: str, batch: int) -> Row:
    def make_inputs() -> Arguments:
        import timm

        with torch.device(benchmarks.row.DEVICE):
            model = timm.create_model(name, drop_path_rate=0.0)
            labels = torch.randint(model.num_classes, (batch,))
        model.to(labels.device, torch.bfloat16).train()
        for module in model.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = True
        images = normal(batch, *model.pretrained_cfg["input_size"])
        return model, images, labels, first_projection(model)

    return Row(
        name=f"{name} b{batch} train",
        make_inputs=make_inputs,
        ours={"ours": routed_step},
        peers={"torch": training_step},
        expected=exact_step,
        sample=torch.flatten,
        tolerance=TOLERANCE,
        eager=wall_times,
        needs="timm",
        routes_sdpa=True,
    )


class Dictation:
    """A logits processor that picks given tokens. Two right runs could otherwise part ways."""

    def __init__(self, tokens: Tensor, start: int, vocabulary: int) -> None:
        self.start = start
        self.scores = one_hot(tokens[:, start:], vocabulary).float().unbind(1)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.scores[input_ids.shape[1] - self.start]


def generate(name: str, models: dict[str, Any], tokens: Tensor, options: dict[str, Any]) -> Inputs:
    """Gives the logits of each new token."""
    return tuple(models[name].generate(**options).logits)


def generate_row(prompt: int, new: int, **sizes: int) -> Row:
    """`sizes` replace those of Llama 1B's config."""

    def make_inputs() -> Arguments:
        import transformers

        from benchmarks.model_cases import LLAMA
        from cute_kernels.integrations.transformers import NAME, register

        register()
        config = deepcopy(LLAMA)
        config.update(sizes)
        with torch.device(benchmarks.row.DEVICE):
            peer = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="sdpa"
            ).eval()
            tokens = torch.randint(3, config.vocab_size, (1, prompt + new))  # no special token
        ours = deepcopy(peer)  # Switching one model's attention would be timed.
        ours.set_attn_implementation(NAME)
        dictation = Dictation(tokens, prompt, config.vocab_size)
        options = {
            "input_ids": tokens[:, :prompt],
            "attention_mask": torch.ones_like(tokens[:, :prompt]),
            "max_new_tokens": new,
            "do_sample": False,
            "pad_token_id": 0,
            "logits_processor": transformers.LogitsProcessorList([dictation]),
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        return {"ours": ours, "torch": peer}, tokens, options

    @torch.no_grad()
    def expected(models: dict[str, Any], tokens: Tensor, _: dict[str, Any]) -> Tensor:
        model = deepcopy(models["torch"]).float()
        return model(tokens[:, :-1], use_cache=False, logits_to_keep=new).logits[0]

    return Row(
        name=f"generate b1 {prompt}+{new}",
        make_inputs=make_inputs,
        ours={"ours": partial(generate, "ours")},
        peers={"torch": partial(generate, "torch")},
        expected=expected,
        sample=torch.cat,
        tolerance=TOLERANCE,
        eager=wall_times,
        needs="transformers",
    )


ROWS = [
    timm_row("vit_base_patch16_224", 32),
    timm_row("swin_tiny_patch4_window7_224", 128),
    generate_row(1024, 8, num_hidden_layers=8),
]
