"""The models and steps of `benchmarks.models`. Weights are random, in bf16."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

Inputs = dict[str, Any]
Step = Callable[[Any], Tensor]  # from a model to what the contenders must agree on

# The sizes of Llama 3.2 1B and Whisper small, and some layers of Qwen3-30B-A3B and Qwen2.5-VL-3B.
LLAMA = hf.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
WHISPER = hf.WhisperConfig(
    d_model=768,
    encoder_layers=12,
    decoder_layers=12,
    encoder_attention_heads=12,
    decoder_attention_heads=12,
    encoder_ffn_dim=3072,
    decoder_ffn_dim=3072,
)
QWEN_MOE = hf.AutoConfig.for_model("qwen3_moe", num_hidden_layers=4, head_dim=128)
QWEN_VL = hf.Qwen2_5_VLConfig(
    text_config={
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]},
    },
    vision_config={
        "depth": 8,
        "hidden_size": 1280,
        "out_hidden_size": 2048,
        "fullatt_block_indexes": [7],
    },
)
BERT = hf.BertConfig()
PATCHES = 64  # along each side of an image; four make a token


def training(model: Any, inputs: Inputs) -> Step:
    ids = inputs["input_ids" if "input_ids" in inputs else "decoder_input_ids"]
    labels = ids.masked_fill(inputs.get("attention_mask", ids) == 0, -100)
    # All of the optimizer's work, but each contender meets the same weights.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)
    compared = next(x for name, x in model.named_parameters() if name.endswith("v_proj.weight"))

    def step(contender: Any) -> Tensor:
        contender(**inputs, labels=labels, use_cache=False).loss.backward()
        gradient = compared.grad
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    return step


def encoding(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return torch.inference_mode()(lambda contender: contender(**inputs).last_hidden_state)


def prefill(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return torch.inference_mode()(
        lambda contender: contender(**inputs, use_cache=True, logits_to_keep=1).logits
    )


@dataclass(frozen=True)
class Case:
    title: str
    config: Any
    make_step: Callable[[Any, Inputs], Step]
    batch: int
    length: int
    padding: str | None = None
    precision: str | None = None
    compiled: bool = False  # both contenders
    kind: Any = hf.AutoModelForCausalLM
    # Each layer rounds many times, and two right runs part ways at the first of them.
    tolerance: float = 0.08

    @property
    def name(self) -> str:
        notes = (
            self.padding and f"{self.padding} padding",
            self.precision,
            "compiled" * self.compiled,
        )
        return ", ".join([f"{self.title} b{self.batch} s{self.length}", *filter(None, notes)])

    def model(self) -> Any:
        return self.kind.from_config(self.config, dtype=torch.bfloat16, attn_implementation="sdpa")

    def inputs(self) -> Inputs:
        ids = torch.randint(1, 30000, (self.batch, self.length))
        if isinstance(self.config, hf.WhisperConfig):
            sound = torch.randn(self.batch, 80, 3000, dtype=torch.bfloat16)
            return {"input_features": sound, "decoder_input_ids": ids}
        if isinstance(self.config, hf.Qwen2_5_VLConfig):
            return _with_images(ids, self.config)
        if self.padding is None:
            return {"input_ids": ids}
        # Evenly spaced, because a small batch of random lengths may be a lucky one.
        lengths = torch.linspace(self.length // 8, self.length, self.batch).round()
        valid = (torch.arange(self.length) < lengths[:, None]).long()
        valid = valid.flip(1) if self.padding == "left" else valid
        return {"input_ids": ids * valid, "attention_mask": valid}


def _with_images(ids: Tensor, config: Any) -> Inputs:
    """One in each row."""
    ids[:, 0], ids[:, 1 : 1 + PATCHES**2 // 4] = config.vision_start_token_id, config.image_token_id
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == config.image_token_id).int(),
        "pixel_values": torch.randn(len(ids) * PATCHES**2, 3 * 2 * 14 * 14, dtype=torch.bfloat16),
        "image_grid_thw": torch.tensor([[1, PATCHES, PATCHES]] * len(ids)),
    }


CASES = [
    Case("Llama 1B training", LLAMA, training, 4, 2048),
    Case("Llama 1B training", LLAMA, training, 4, 2048, precision="fp8", tolerance=0.5),
    Case("Llama 1B training", LLAMA, training, 4, 2048, compiled=True),
    Case("Llama 1B training", LLAMA, training, 4, 2048, "right"),
    # A rounding may send a token to another expert.
    Case("Qwen3-MoE training", QWEN_MOE, training, 4, 2048, tolerance=0.25),
    Case("Qwen2.5-VL training", QWEN_VL, training, 2, 2048, kind=hf.AutoModelForImageTextToText),
    Case("Whisper small training", WHISPER, training, 16, 128, kind=hf.AutoModelForSpeechSeq2Seq),
    Case("BERT-base inference", BERT, encoding, 64, 512, "right", kind=hf.AutoModel),
    Case("Llama 1B prefill", LLAMA, prefill, 2, 8192),
    Case("Llama 1B prefill", LLAMA, prefill, 8, 2048, "left"),
]
