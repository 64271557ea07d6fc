"""Models whose indexer picks each query's keys, such as DeepSeek-V3.2, against eager attention."""

import copy
import math
from functools import partial

import pytest
import torch
from transformers import CompileConfig, DynamicCache

from cute_kernels.integrations.transformers.attention import attend
from tests.integrations import test_transformers as models
from tests.integrations.test_transformers import (
    LENGTH,
    VOCAB,
    build,
    compiled,
    differentiate,
    everywhere,
    flattened,
    generate_forced,
    on_cpu,
    packed_rows,
    padding,
    tokens,
    train,
    train_padded,
    with_ours,
)
from tests.support import harness

calls, compare = models.calls, models.compare
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture
def deepseek(request, device):
    """Rounding would change a top-k, so the copies in bf16 take that of the first to run."""
    model, chosen = build("deepseek_v32", device), {}

    def repeat(indexer, inputs, indices):
        indexer.runs = getattr(indexer, "runs", 0) + 1
        return chosen.setdefault((indexer.layer_idx, indexer.runs), indices)

    if request.node.callspec.params["device"] != "cpu":
        for layer in model.model.layers:
            layer.self_attn.indexer.register_forward_hook(repeat)
    return model


@everywhere
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.slow
@pytest.mark.full_except(device="cpu", side="left")
def test_deepseek_v32_trains_on_padded_batches(device, compare, calls, deepseek, side):
    compare(deepseek, train_padded(device, side))
    assert calls == [{"attn_mask"}] * 2


@harness.on("cpu", "native")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.full_except(cache="dynamic")
def test_deepseek_v32_decodes_by_indices(device, compare, calls, deepseek, cache):
    """The second row has fewer keys than indices at first."""
    compare(deepseek, generate_forced(device, cache_implementation=cache))
    assert calls == [{"attn_mask"}] * 2 + [{"indices"}] * 8


@on_cpu
@pytest.mark.full
def test_a_short_cache_is_read_whole(device, compare, calls):
    compare(build("deepseek_v32", device, index_topk=LENGTH + 2), generate_forced(device))
    assert calls == [{"attn_mask"}] * 2 + [{"kv_valid"}] * 8


@on_cpu
@pytest.mark.full
def test_a_few_queries_see_no_later_key(device, compare, calls):
    ids, valid = tokens(device), padding(device, "left")

    @torch.no_grad()
    def run(model):
        cache = DynamicCache(config=model.config)
        model(ids[:, :-2], valid[:, :-2], None, cache)
        return model(ids[:, -2:], valid, None, cache).logits

    compare(build("deepseek_v32", device), run)
    assert calls[2:] == [{"indices"}] * 2


@on_cpu
@pytest.mark.parametrize("name", ["glm_moe_dsa", "hy_v4", "deepseek_v4"])
@pytest.mark.full
def test_other_models_with_an_indexer(device, compare, name):
    compare(build(name, device), train_padded(device, "left"))
    compare(build(name, device), generate_forced(device))


@on_cpu
@pytest.mark.full
def test_packed_sequences(device, compare):
    model = build("deepseek_v32", device)
    compare(model, partial(train, inputs=packed_rows(device)))
    batch, train_apart = flattened(device, return_flash_attn_kwargs=True)
    compare(model, partial(train, inputs=batch | {"use_cache": False}), train_apart)


@pytest.mark.full
def test_compile():
    model, valid = build("deepseek_v32", "cpu"), padding("cpu", "right")
    inputs = {"input_ids": tokens("cpu"), "attention_mask": valid, "use_cache": False}
    ours = with_ours(model)
    actual = differentiate(ours, compiled(lambda m: m(**inputs)[0], [])(ours)[valid.bool()])
    assert_close(actual, differentiate(model, model(**inputs)[0][valid.bool()]))


@pytest.mark.full
def test_compiled_decoding():
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    model, options = build("deepseek_v32", "cpu"), {"cache_implementation": "static"}
    torch.compiler.reset()
    torch.manual_seed(1)
    run = generate_forced("cpu", compile_config=config, disable_compile=False, **options)
    torch.manual_seed(1)
    assert_close(run(with_ours(model)), generate_forced("cpu", **options)(copy.deepcopy(model)))


@pytest.mark.full
@torch.no_grad()
def test_no_value_is_read_on_the_host(calls):
    model = with_ours(build("deepseek_v32", "meta")).bfloat16()
    cache, valid = DynamicCache(config=model.config), padding("meta", "left")
    model(tokens("meta")[:, 1:], valid[:, 1:], None, cache)
    assert model(tokens("meta")[:, :1], valid, None, cache).logits.shape == (3, 1, VOCAB)
    assert calls[2:] == [{"indices"}] * 2


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("kind", ["none", "bool", "per head", "float", "position_bias"])
def test_a_key_counts_once_if_it_is_named_and_visible(calls, kind, needs_gradient):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 4, 2, 8, requires_grad=needs_gradient), torch.randn(2, 2, 4, 30, 8)
    indices = torch.tensor([[[3, 0, 3, -1, 29, 30, 7], [8, 8, 8, 0, -5, 99, 1]]] * 2)
    visible = torch.rand(2, 4 if kind == "per head" else 1, 2, 30) < 0.6
    visible[..., 0] = True
    added = torch.randn(1, 4, 2, 30) * (kind in ("float", "position_bias"))
    added = added if kind == "none" else added.masked_fill(~visible, -math.inf)
    mask = {"none": None, "float": added}.get(kind, visible)
    bias = added if kind == "position_bias" else None
    out, _ = attend(torch.nn.Identity(), q, k, v, mask, indices=indices, position_bias=bias)
    named = (indices[..., None] == torch.arange(30)).any(2)[:, None]
    scores = (q @ k.mT * 8**-0.5 + added).masked_fill(~named, -math.inf)
    assert_close(out, (scores.softmax(3) @ v).transpose(1, 2))
    assert ("indices" in calls[0]) == (kind in ("none", "bool") and not needs_gradient)
