"""Real weights, which give scores that random ones never do, against SDPA in fp32."""

import pytest
import torch
import transformers as hf

from cute_kernels.integrations.transformers import NAME, accelerate, attention, register
from tests.integrations.test_transformers_sweep import differences

register()

pytestmark = pytest.mark.full

HEADS = {
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": hf.AutoModelForMaskedLM,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.AutoModelForCausalLM,
}
TEXTS = [
    "The river runs past the old mill, and in spring it floods the meadows below the village.",
    "Two and two make",
]


def load(name, implementation):
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        options = {"attn_implementation": implementation, "dtype": torch.float32}
        model = HEADS[name].from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for module in model.modules():  # so that a training step draws no random numbers
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return tokenizer, model


def results(tokenizer, model):
    """Logits, a training step's loss and gradients, and greedy text with its logits."""
    inputs = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")
    kept = inputs["attention_mask"].bool()
    labels = inputs["input_ids"].masked_fill(~kept, -100)
    with torch.no_grad():
        found = {"logits": model.eval()(**inputs, labels=labels).logits[kept]}
    loss = model.train()(**inputs, labels=labels).loss
    loss.backward()
    found["loss"] = loss.detach()
    found |= {f"gradient of {n}": x.grad for n, x in model.named_parameters() if x.grad is not None}
    if model.can_generate():
        inputs = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.eval().generate(**inputs, max_new_tokens=6, **options)
        found |= {"tokens": output.sequences, "logits on a cache": torch.stack(output.logits)}
    return found


@pytest.mark.parametrize("way", ["attention", "accelerate"])
@pytest.mark.parametrize("name", HEADS)
def test_the_outputs_are_those_of_sdpa(name, way, monkeypatch):
    expected = results(*load(name, "sdpa"))
    tokenizer, model = load(name, NAME if way == "attention" else "sdpa")
    if way == "accelerate":
        assert {"attention", "linear"} <= set(accelerate(model).changed)
    calls, masked = [], attention._masked
    monkeypatch.setattr(attention, "_masked", lambda *x: calls.append(1) or masked(*x))
    actual = results(tokenizer, model)
    assert calls and actual.keys() == expected.keys()
    if "tokens" in expected:
        assert torch.equal(actual["tokens"], expected["tokens"])
    assert not differences(actual, expected)
