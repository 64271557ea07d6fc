"""A causal language model's loss in training, from `linear_cross_entropy` and with no logits.

The model's own `forward` still runs, so it adds its auxiliary losses as before. Its output layer
gives the loss in place of the logits. Sharding thus sees that layer called, and finds its result.
What the model does to its logits is found by trying it once on numbers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from cute_kernels.gemm.head.api import linear_cross_entropy
from cute_kernels.integrations.transformers.layers import switch_linear
from cute_kernels.integrations.transformers.switching import Left, switch
from cute_kernels.runtime.torch_internals import stand_in

_IGNORED = -100
_TINY, _HUGE = 2.0**-20, 2.0**20  # sums that any cap leaves as they are, and that it cuts off


class Logits(NamedTuple):
    """They are `factor * cap * tanh(sums / cap)`, or without a cap `factor * sums`."""

    factor: float
    cap: float | None

    def of(self, sums: Tensor) -> Tensor:
        return self.factor * (self.cap * (sums / self.cap).tanh() if self.cap else sums)


@dataclass
class Request:
    """From a model to its output layer, for one call."""

    targets: Tensor
    ignored: int
    count: Tensor | int | None  # of the targets in all steps whose gradients are summed
    logits: Logits
    loss: Tensor | None = None

    def serve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.loss = linear_cross_entropy(
            x,
            weight,
            self.targets.to(x.device).reshape(x.shape[:-1]),
            bias=bias,
            ignore_index=self.ignored,
            reduction="mean" if self.count is None else "sum",
            softcap=self.logits.cap,
            temperature=1 / self.logits.factor,
        )
        return self.loss

    def loss_function(self, *arguments: Any, **keywords: Any) -> Any:
        """The model may add to its result in place."""
        if self.loss is None:
            return ForCausalLMLoss(*arguments, **keywords)
        count = self.count.to(self.loss.device) if isinstance(self.count, Tensor) else self.count
        return self.loss.clone() if count is None else self.loss / count


def switch_loss(model: Any) -> bool:
    if "lm_head" not in dict(model.named_children()) or not hasattr(type(model), "loss_function"):
        return False
    if "logits_rule" not in vars(model):
        usual = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
        if vars(model).get("_loss_function", usual) is not ForCausalLMLoss:
            raise Left("its loss is not that of a causal language model")
        rule = _rule_of(model)
        if not (isinstance(model.lm_head, nn.Linear) and switch_linear(model.lm_head, None)):
            raise Left("its output layer is no plain linear layer")
        switch(model, run_model, logits_rule=rule)
    return True


def run_model(model: Any, usual: Any, *arguments: Any, **keywords: Any) -> Any:
    head, labels = model.lm_head, keywords.get("labels")
    if labels is None or not (model.training and _is_served(model, keywords)):
        return usual(model, *arguments, **keywords)
    ignored, targets = keywords.get("ignore_index", _IGNORED), keywords.get("shift_labels")
    targets = pad(labels, (0, 1), value=ignored)[..., 1:] if targets is None else targets
    request = Request(targets, ignored, keywords.get("num_items_in_batch"), model.logits_rule)
    head.request, model._loss_function = request, request.loss_function
    try:
        output = usual(model, *arguments, **keywords)
    finally:
        head.request = None
        del model._loss_function
    if request.loss is None:
        return output
    return type(output)(**{name: x for name, x in output.items() if name != "logits"})


def _is_served(model: Any, keywords: dict[str, Any]) -> bool:
    """An adapter may since have wrapped the output layer, or the user have set another loss."""
    kept, is_dict = keywords.get("logits_to_keep"), keywords.get("return_dict")
    is_whole = kept is None or (isinstance(kept, int) and kept == 0)
    is_dict = model.config.return_dict if is_dict is None else is_dict
    is_ours = hasattr(type(model.lm_head), "is_accelerated") and not hasattr(
        model, "_loss_function"
    )
    return is_whole and is_dict and is_ours


class _Decoder:
    """Stands in for all before the output layer, and for its result."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.ones(1, 2, 1, device="cpu")

    def __call__(self, *arguments: Any, **keywords: Any) -> "_Decoder":
        return self

    def __getitem__(self, index: Any) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else None


class _Head:
    def __init__(self, result: Tensor) -> None:
        self.weight = result  # for its dtype and device

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight


def _rule_of(model: Any) -> Logits:
    try:
        steps = torch.arange(2 * model.lm_head.weight.shape[0], device="cpu").view(1, 2, -1)
        sums = 100 * steps.double().sin()
        sums[0, 0, 0], sums[0, 1, 0] = _TINY, _HUGE
        logits = _tried(model, sums)
        _tried(model, sums.new_ones(()))
        factor, top = logits[0, 0, 0].item() / _TINY, logits[0, 1, 0].item()
        rule = Logits(factor, top / factor if top < factor * _HUGE / 2 else None)
        if factor > 0 and torch.allclose(logits.double(), rule.of(sums), rtol=1e-5, atol=1e-9):
            return rule
    except Exception:  # the model's own code
        pass
    raise Left("it does more with its logits than scale and cap them, for the usual loss")


def _tried(model: Any, sums: Tensor) -> Tensor:
    """What the model's loss function gets, if its output layer gives these."""
    seen, given, loss = [], sums.clone(), torch.full((), 0.375, device="cpu")
    ids = torch.ones(1, 2, dtype=torch.int64, device="cpu")

    def loss_function(logits: Tensor, labels: Tensor, vocab_size: int, **rest: Any) -> Tensor:
        if torch.equal(labels, ids) and rest.get("shift_labels") is None:
            seen.append(logits)
        return loss.clone()

    trial = stand_in(model, **{model.base_model_prefix: _Decoder(), "lm_head": _Head(given)})
    vars(trial).update(_loss_function=loss_function, training=True)
    with torch.enable_grad():
        output = trial.forward(input_ids=ids, attention_mask=ids, labels=ids, return_dict=True)
    (logits,) = seen
    if logits.requires_grad or output.loss != loss or not torch.equal(given, sums):
        raise ValueError("the model changes its logits in place, or adds to its loss")
    return logits
