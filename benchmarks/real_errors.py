"""The error of attention in 8 bits, on the queries, keys and values of pretrained models.

`python -m benchmarks.real_errors` downloads them. Without a GPU it measures `ck.reference`.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from matplotlib import cbook, image
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import cute_kernels as ck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 2048, "openai-community/gpt2": 1024}
VIT = "google/vit-base-patch16-224"
PRECISIONS: tuple[Any, ...] = None, "int8", "fp8"


def inputs() -> Iterator[tuple[str, Tensor]]:
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    for name, count in TOKENS.items():
        tokenizer = AutoTokenizer.from_pretrained(name)
        yield (
            name,
            tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids,
        )
    photo = torch.tensor(image.imread(str(cbook.get_sample_data("grace_hopper.jpg", False))))
    yield VIT, interpolate(photo.permute(2, 0, 1)[None] / 127.5 - 1, 224, mode="area")


def layer_errors(name: str, given: Tensor) -> list[list[float]]:
    """For each layer and precision. Every layer gets the inputs of the model in fp32."""
    errors = []

    def attend(module: Any, *tensors: Any, scaling: float, **others: Any) -> Any:
        qkv = [x.transpose(1, 2).to(DEVICE, torch.bfloat16) for x in tensors[:3]]
        options: dict[str, Any] = {"causal": module.is_causal, "scale": scaling}
        exact: Any = ck.reference.flash_attention(*[x.double() for x in qkv], **options)
        outs = [ck.flash_attention(*qkv, precision=x, **options) for x in PRECISIONS]
        errors.append([float((out - exact).norm() / exact.norm()) for out in outs])
        return sdpa_attention_forward(module, *tensors, scaling=scaling, **others)

    AttentionInterface.register("measured", attend)
    with torch.no_grad():
        AutoModel.from_pretrained(name, attn_implementation="measured", dtype=torch.float32)(given)
    return errors


def main() -> None:
    table = Table("model", *[x or "bf16" for x in PRECISIONS], box=box.MARKDOWN)
    for name, given in inputs():
        columns = zip(*layer_errors(name, given), strict=True)
        table.add_row(name, *[f"{median(x):.1%} ({max(x):.1%})" for x in columns])
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
