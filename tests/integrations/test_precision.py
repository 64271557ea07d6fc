"""Which of a model's calls run in 8 bits when an integration is asked for them."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import scaled_dot_product_attention as sdpa

import cute_kernels as ck
from cute_kernels.attention.quantized import op, worth
from cute_kernels.integrations.sdpa import disable_routing, enable_routing, route_sdpa
from cute_kernels.integrations.transformers import NAME, register
from tests.support.harness import check_equal, normal, on
from tests.support.harness_8bit import relative_error


@pytest.fixture
def precisions(monkeypatch):
    """Those of the 8-bit calls so far. Here 50 tokens break even."""
    seen, checked = [], op.checked
    monkeypatch.setattr(op, "checked", lambda *a: seen.append(a[2]) or checked(*a))
    monkeypatch.setattr(worth, "BREAK_EVEN", {64: 50, 128: 50})
    monkeypatch.setattr(worth, "LEAST_SCORES", 0)
    yield seen
    register()


@on("cpu", "native")
def test_a_route_rounds_long_calls_without_gradients(device, precisions):
    q, k, v = normal(3, 2, 2, 120, 128, device=device).unbind()
    tokens = [x.transpose(1, 2) for x in (q, k, v)]
    expected = ck.flash_attention(*tokens, causal=True, scale=0.1, precision="int8")
    with route_sdpa(precision="int8"):
        check_equal(sdpa(q, k, v, is_causal=True, scale=0.1), expected.transpose(1, 2))
        assert precisions == ["int8"] * 2
        sdpa(q, k[:, :, :10], v[:, :, :10])
        sdpa(q[:, :, :80], k, v, is_causal=True)
        sdpa(q, k, v.requires_grad_())
        sdpa(q, k, v.detach().repeat(1, 1, 1, 4))
    assert len(precisions) == 2


def test_the_latest_block_gives_the_precision(precisions):
    x, tags = normal(1, 1, 60, 32, device="cpu"), []

    def attend():
        sdpa(x, x, x)
        tags.append(torch.compiler.config.cache_key_tag)

    enable_routing(precision="int8")
    with route_sdpa():
        attend()
        route_sdpa(precision="fp8")(attend)()
        route_sdpa(precision="int8")(attend)()
        attend()
    attend()
    disable_routing()
    attend()
    assert precisions == ["fp8", "int8", "int8"]
    assert [tags.index(tag) for tag in tags] == [0, 1, 2, 0, 2, 5]


def test_a_compiled_function_takes_the_precision(precisions):
    x = normal(1, 1, 60, 32, device="cpu")
    attend = route_sdpa(precision="int8")(lambda x: sdpa(x, x, x))
    check_equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(x), attend(x))


@on("cpu", "native")
def test_a_model_rounds_its_prompt_alone(device, precisions):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 90}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    register(precision="int8")
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation=NAME)
    model, ids = model.to(device, torch.bfloat16), torch.randint(1, 90, (2, 130), device=device)
    mask = torch.arange(130, device=device) >= torch.tensor([[0], [9]], device=device)

    exact = model(ids, attention_mask=mask).logits[mask].double()
    assert not precisions
    with torch.no_grad():
        assert relative_error(model(ids, attention_mask=mask).logits[mask], exact) < 0.045
    model.generate(ids, attention_mask=mask, max_new_tokens=3, pad_token_id=0)
    assert precisions == ["int8"] * 4


@pytest.mark.parametrize("ask", [route_sdpa, enable_routing, register])
def test_an_unknown_precision_is_refused(ask):
    with pytest.raises(ValueError, match="precision is 'bf16'"):
        ask(precision="bf16")


@pytest.mark.parametrize(
    ("q_len", "k_len", "dim", "causal", "window", "gains"),
    [
        (32768, 32768, 128, False, None, True),
        (16384, 16384, 256, True, None, True),
        (4608, 4608, 128, False, None, True),
        (4608, 4608, 128, True, None, False),
        (4608, 4608, 64, False, None, False),
        (32768, 77, 256, False, None, False),
        (16, 32768, 256, True, None, False),
        (32768, 32768, 256, True, (1024, None), False),
    ],
)
def test_what_is_worth_rounding(q_len, k_len, dim, causal, window, gains):
    q, k = (torch.empty(1, 24, n, dim, device="meta") for n in (q_len, k_len))
    assert worth.gains(q, k, k, [], worth.keys_seen(q_len, k_len, causal, window)) == gains


def test_a_bias_needs_more_keys_to_gain():
    x, bias = torch.empty(1, 8, 8192, 128, device="meta"), torch.empty(8192, 8192, device="meta")
    assert [worth.gains(x, x, x, [y], 8192) for y in (bias, bias > 0)] == [False, True]
