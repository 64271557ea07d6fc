"""`experts_implementation="cute_kernels"` equals eager."""

import pytest
import torch
import transformers as hf

from cute_kernels.integrations.transformers import NAME, experts, register
from tests.support.harness import check_error, on

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 48},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": DEEPSEEK | {"moe_intermediate_size": 48, "kv_lora_rank": 16, "q_lora_rank": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32},
}


def build(name, **changes):
    register()
    config = hf.AutoConfig.for_model(name, **SIZES | MODELS[name] | changes, initializer_range=0.2)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def step(model, implementation):
    """The logits, and every gradient."""
    model.set_experts_implementation(implementation)
    ids = torch.arange(80, device=model.device).view(2, 40) * 7 % 64
    found = model(ids, labels=ids)
    return [
        found.logits,
        *torch.autograd.grad(found.loss, [*model.parameters()], materialize_grads=True),
    ]


@pytest.fixture
def calls(monkeypatch):
    seen, moe = [], experts.moe
    monkeypatch.setattr(experts, "moe", lambda *x, **named: (seen.append(1), moe(*x, **named))[1])
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name, calls):
    model = build(name)
    torch.testing.assert_close(step(model, NAME), step(model, "eager"), rtol=1e-4, atol=1e-4)
    assert len(calls) == 1


@on("native")
@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_in_a_model(device, name):
    """Only the experts differ, and they come after all that decides the routing."""
    model = build(name).to(device, torch.bfloat16)
    layer, given = model.model.layers[0].mlp.experts, []
    layer.register_forward_hook(lambda _, inputs, out: given.append((inputs, out)))
    logits = [step(model, implementation)[0] for implementation in (NAME, "eager")]
    (inputs, ours), (_, eager) = given
    exact = layer.double()(*[x.double() if x.is_floating_point() else x for x in inputs])
    check_error(ours, exact, eager)
    torch.testing.assert_close(*logits, rtol=0, atol=logits[1].abs().max().item() / 16)


def test_another_activation_runs_on_transformers_own_products(calls):
    model = build("mixtral", hidden_act="relu")
    torch.testing.assert_close(step(model, NAME), step(model, "eager"), rtol=1e-4, atol=1e-4)
    assert not calls
