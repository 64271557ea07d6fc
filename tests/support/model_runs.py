"""The ways in which the sweep runs a model. Each gives the tensors to compare, by name."""

import inspect

import torch

ROWS, LENGTH, TARGET_LENGTH = 3, 20, 13


def _tokens(length):
    """None of them is special in a tiny model."""
    return torch.randint(4, 96, (ROWS, length), generator=torch.Generator().manual_seed(length))


def _valid(length, side):
    lengths = [length] * ROWS if side is None else [length, length - 7, length - 3]
    valid = torch.arange(length) < torch.tensor(lengths)[:, None]
    return valid.flip(1) if side == "left" else valid


def _takes(model, name):
    return name in inspect.signature(type(model).forward).parameters


def _batch(model, side):
    """The inputs, and which of the output's positions are no padding."""
    inputs, kept = {"input_ids": _tokens(LENGTH)}, _valid(LENGTH, side)
    if side is not None:
        inputs["attention_mask"] = kept.long()
    if _takes(model, "decoder_input_ids"):
        inputs["decoder_input_ids"] = _tokens(TARGET_LENGTH)
        kept = _valid(TARGET_LENGTH, side and "right")
        if side is not None:
            inputs["decoder_attention_mask"] = kept.long()
        if side is not None and hasattr(model.config, "canvas_length"):  # it covers the prompt too
            inputs["decoder_attention_mask"] = torch.cat([inputs["attention_mask"], kept], 1)
    return inputs, kept


def _first(output, kept):
    x = next(x for name, x in output.items() if "loss" not in name)
    return x[kept] if x.shape[:2] == kept.shape else x


def _gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {f"gradient of {name}": x for name, x in found.items()}


@torch.no_grad()
def infer(model, side):
    inputs, kept = _batch(model, side)
    output = model.eval()(**inputs, output_hidden_states=True)
    states = output.get("hidden_states") or output.get("decoder_hidden_states") or ()
    states = [x for x in states if torch.is_tensor(x) and x.shape[:2] == kept.shape]
    return {"output": _first(output, kept), **{f"state {i}": x[kept] for i, x in enumerate(states)}}


def train(model, side):
    inputs, kept = _batch(model, side)
    output = _first(model.train()(**inputs), kept)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return {"output": output.detach(), **_gradients(model, (output * weights).mean())}


def train_on_labels(model, side):
    inputs, kept = _batch(model, side)
    if hasattr(model.config, "output_router_logits"):  # which adds the routers' loss
        inputs["output_router_logits"] = True
    labels = inputs.get("decoder_input_ids", inputs["input_ids"]).masked_fill(~kept, -100)
    loss = model.train()(**inputs, labels=labels).loss
    return {"loss": loss.detach(), **_gradients(model, loss)}


@torch.no_grad()
def decode(model, side, **options):
    """A prompt and two steps on its cache. The tokens are forced, so a near tie changes nothing."""
    output = model.eval().generate(
        input_ids=_tokens(LENGTH),
        attention_mask=_valid(LENGTH, side).long(),
        prefix_allowed_tokens_fn=lambda row, ids: [4 + row + len(ids)],
        **{"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "use_cache": True},
        **{"pad_token_id": 0, "eos_token_id": None, "forced_eos_token_id": None},
        **{"decoder_start_token_id": 2, "disable_compile": True},
        **{"output_logits": True, "return_dict_in_generate": True},
        **options,
    )
    return {"logits": torch.stack(output.logits)}


RUNS = {
    "unpadded": lambda model: infer(model, None),
    "left padding": lambda model: infer(model, "left"),
    "training": lambda model: train(model, None),
    "training with right padding": lambda model: train(model, "right"),
    "labels": lambda model: train_on_labels(model, None),
    "labels with right padding": lambda model: train_on_labels(model, "right"),
    "cache": lambda model: decode(model, None),
    "cache with left padding": lambda model: decode(model, "left"),
    "prompt in chunks": lambda model: decode(model, "left", prefill_chunk_size=12),
    "static cache": lambda model: decode(model, "left", cache_implementation="static"),
}
