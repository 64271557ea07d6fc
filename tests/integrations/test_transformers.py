"""Whole transformers models with our attention, against the same weights with eager attention.

In fp32 the two must agree. In bf16 our error against fp32 may be twice eager's own.
"""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from cute_kernels.integrations.transformers import NAME, attention, register, rules, selection
from cute_kernels.integrations.transformers.masks import Mask
from tests.support import harness

register()

VOCAB, LENGTH, WINDOW = 96, 40, 12
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "vocab_size": VOCAB,
    "initializer_range": 0.15,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODER = SIZES | {"num_key_value_heads": 2}
ENCODER = SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SLIDING = DECODER | {"sliding_window": WINDOW}
INDEXED = SIZES | {
    **{"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "mlp_layer_types": ["dense"] * 2},
    **{"index_topk": 10, "index_head_dim": 16, "index_n_heads": 8},
}
CONFIGS = {
    "llama": partial(hf.LlamaConfig, **DECODER),
    "qwen3": partial(hf.Qwen3Config, **SLIDING, use_sliding_window=True, max_window_layers=1),
    "gemma2": partial(
        hf.Gemma2Config, **SLIDING, attn_logit_softcapping=2.0, query_pre_attn_scalar=9
    ),
    "gemma4": partial(
        hf.Gemma4TextConfig,
        **SLIDING | {"num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        **{"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
        **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
        num_kv_shared_layers=2,
    ),
    "deepseek_v32": partial(hf.DeepseekV32Config, **INDEXED),
    "glm_moe_dsa": partial(hf.GlmMoeDsaConfig, **INDEXED, indexer_types=["full", "shared"]),
    "hy_v4": partial(hf.AutoConfig.for_model, "hy_v4", **INDEXED),
    "deepseek_v4": partial(
        hf.DeepseekV4Config,
        **SLIDING | {"num_key_value_heads": 1, "head_dim": 32},
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        **{"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "moe_intermediate_size": 16},
        **{"n_routed_experts": 2, "num_experts_per_tok": 2},
        **{"index_topk": 4, "index_head_dim": 32, "index_n_heads": 8},
    ),
    # Every token takes both experts, so that rounding cannot change its route.
    "gpt_oss": partial(hf.GptOssConfig, **SLIDING, num_local_experts=2, num_experts_per_tok=2),
    "mistral": partial(hf.MistralConfig, **SLIDING),
    "llama4": partial(hf.Llama4TextConfig, **DECODER, attention_chunk_size=WINDOW, moe_layers=[]),
    "bert": partial(hf.BertConfig, **ENCODER),
    "modernbert": partial(
        hf.ModernBertConfig, **SIZES, local_attention=WINDOW, cls_token_id=1, sep_token_id=2
    ),
    "vit": partial(hf.ViTConfig, **ENCODER, image_size=24, patch_size=4, num_labels=VOCAB),
    "t5": partial(
        hf.T5Config,
        **{"vocab_size": VOCAB, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4},
        **{"num_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
}
HEADS = {
    "bert": hf.AutoModelForMaskedLM,
    "modernbert": hf.AutoModelForMaskedLM,
    "vit": hf.AutoModelForImageClassification,
    "t5": hf.AutoModelForSeq2SeqLM,
}
DECODERS = ["llama", "qwen3", "gemma2", "gpt_oss"]

everywhere = harness.on("cpu", "mock", "native")
also_on_ampere = harness.on("cpu", "mock", "native", "sm_86")
on_cpu = harness.on("cpu")


def build(name, device, **changes):
    """An eager fp32 model whose weights bf16 holds exactly."""
    options = {"experts_implementation": "eager"} if name in ("gpt_oss", "deepseek_v4") else {}
    model = HEADS.get(name, hf.AutoModelForCausalLM).from_config(
        CONFIGS[name](**changes), attn_implementation="eager", **options
    )
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.data.normal_(mean=2)
        if name == "gemma4" and parameter_name.endswith("q_norm.weight"):
            parameter.data.fill_(len(parameter) ** -0.5)  # its scores have no other scale
    return model.bfloat16().float().to(device)


def with_ours(model):
    model = copy.deepcopy(model)
    for module in model.modules():  # T5's two stacks have their own copies of the config
        if isinstance(module, hf.PreTrainedModel):
            module.set_attn_implementation(NAME)
    return model


@pytest.fixture
def compare(request, device, calls):
    """`compare(model, run)` checks the tensors of `run(model)` against eager attention's."""

    def compare(model, run, run_eager=None):
        run_eager = run_eager or run
        exact = run_eager(copy.deepcopy(model))
        if request.node.callspec.params["device"] == "cpu":
            torch.testing.assert_close(run(with_ours(model)), exact, rtol=1e-4, atol=1e-4)
        else:
            actual, baseline = run(with_ours(model).bfloat16()), run_eager(model.bfloat16())
            for ours, theirs, right in zip(actual, baseline, exact, strict=True):
                assert (ours - right).norm() <= 2 * (theirs - right).norm()
        assert calls

    return compare


@pytest.fixture
def calls(monkeypatch):
    """The names of the tensors and the window that each call to our attention gets."""
    seen = []

    def record(module, function, *kind):
        def recorded(*tensors, **options):
            given = [name for name, x in options.items() if isinstance(x, torch.Tensor)]
            seen.append({*kind, *given, *[x for x in ("window", "attn_mask") if options.get(x)]})
            return function(*tensors, **options)

        monkeypatch.setattr(module, function.__name__, recorded)

    record(attention, attention.flash_attention)
    record(attention.heads_first, attention.heads_first.flash_attention)
    record(attention, attention.flash_attention_varlen, "varlen")
    record(selection, selection.flash_attention_kvcache)
    return seen


def tokens(device, rows=3, length=LENGTH):
    return torch.randint(1, VOCAB, (rows, length)).to(device)


def padding(device, side):
    valid = torch.arange(LENGTH) < torch.tensor([LENGTH, 7, 29])[:, None]
    valid[2, 5] = False
    return (valid.flip(1) if side == "left" else valid).long().to(device)


def train(model, inputs, kept=...):
    """The logits that `kept` selects, and all parameters' gradients as one vector."""
    logits = model.train()(**inputs).logits[kept].float()
    return differentiate(model, logits)


def differentiate(model, logits):
    targets = torch.arange(logits.numel() // VOCAB, device=logits.device) % VOCAB
    torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets, reduction="sum").backward()
    gradients = [p.grad.flatten().float() for p in model.parameters() if p.grad is not None]
    return logits.detach(), torch.cat(gradients) / len(targets)


def train_padded(device, side="right", **more):
    valid = padding(device, side)
    inputs = {"input_ids": tokens(device), "attention_mask": valid, **more}
    return partial(train, inputs=inputs, kept=valid.bool())


def generate_forced(device, steps=5, **options):
    """Gives each step's logits. The tokens are fixed beforehand, so a near tie changes nothing."""
    prompt, valid = tokens(device), padding(device, "left")
    forced = tokens("cpu", length=steps).tolist()

    def run(model):
        output = model.eval().generate(
            prompt,
            attention_mask=valid,
            max_new_tokens=steps,
            prefix_allowed_tokens_fn=lambda row, ids: [forced[row][len(ids) % steps]],
            output_logits=True,
            return_dict_in_generate=True,
            **{"disable_compile": True, **options},
        )
        return [torch.stack(output.logits)]

    return run


# Training.


@also_on_ampere
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.slow
@pytest.mark.full_except(device="mock", side="left")
def test_decoders_train_on_padded_batches(device, compare, calls, name, side):
    compare(build(name, device), train_padded(device, side))
    assert all(call - {"window", "sinks"} == {"q_valid", "kv_valid"} for call in calls)
    assert sum("window" in call for call in calls) == (name != "llama")


@everywhere
@pytest.mark.slow
@pytest.mark.full_except(device="mock")
def test_gemma4_trains_with_heads_of_512(device, compare, calls):
    model = build("gemma4", device)
    assert [layer.self_attn.head_dim for layer in model.model.layers] == [16, 512] * 2
    compare(model, train_padded(device, "left"))
    assert calls == [{"q_valid", "kv_valid", "window"}, {"q_valid", "kv_valid"}] * 2


@also_on_ampere
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_encoders_are_right_at_padded_positions_too(device, compare, calls, name):
    valid = padding(device, "right")
    valid[:, ::5] = 1  # every window holds a key
    inputs = {"input_ids": tokens(device), "attention_mask": valid}
    compare(build(name, device), partial(train, inputs=inputs))
    assert all(call - {"window"} == {"kv_valid"} for call in calls)


@everywhere
def test_vit_trains(device, compare, calls):
    pixels = harness.normal(8, 3, 24, 24, device=device)
    compare(build("vit", device), lambda m: train(m, {"pixel_values": pixels.to(m.dtype)}))
    assert calls == [set(), set()]


@harness.on("cpu", "mock")
@pytest.mark.parametrize("length", [9, LENGTH])
def test_cross_attention_and_position_bias(device, compare, length):
    inputs = {
        "input_ids": tokens(device),
        "attention_mask": padding(device, "right"),
        "decoder_input_ids": tokens(device, length=length),
    }
    compare(build("t5", device), partial(train, inputs=inputs))


@on_cpu
def test_a_decoder_made_bidirectional(device, compare):
    inputs = {"input_ids": tokens(device), "is_causal": False}
    compare(build("qwen3", device), partial(train, inputs=inputs))


@on_cpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, compare, reentrant):
    model = build("gemma2", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(model, train_padded(device))


@harness.on("mock", "native")
def test_autocast(device):
    model, run = build("llama", device), train_padded(device)
    exact = run(copy.deepcopy(model))
    ours = with_ours(model)
    for each in ours, model:
        each.forward = torch.autocast(device, torch.bfloat16)(each.forward)
    for actual, baseline, right in zip(run(ours), run(model), exact, strict=True):
        assert (actual - right).norm() <= 2 * (baseline - right).norm()


@on_cpu
def test_dropout_is_for_training(device):
    model, ids = with_ours(build("llama", device, attention_dropout=0.5)), tokens(device)
    assert not torch.allclose(model.train()(ids).logits, model(ids).logits)
    assert torch.equal(model.eval()(ids).logits, model(ids).logits)


# Packing.


def flattened(device, **options):
    """A collated batch, and a function that trains on its documents one by one."""
    documents = [tokens(device, 1, length) for length in (17, 1, 22)]
    collate = hf.DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": document[0]} for document in documents])
    del batch["labels"]
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}

    def train_apart(model):
        logits = [model.train()(document).logits for document in documents]
        return differentiate(model, torch.cat(logits, 1).float())

    return batch, train_apart


@everywhere
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["segment_ids", "varlen"])
def test_flattened_batches(device, compare, calls, kind, use_cache):
    batch, train_apart = flattened(device, return_flash_attn_kwargs=kind == "varlen")
    run = partial(train, inputs=batch | {"use_cache": use_cache})
    compare(build("qwen3", device), run, train_apart)
    assert calls == [{kind}, {kind, "window"}]


@on_cpu
def test_flattened_batch_in_a_model_whose_masks_get_no_positions(device, compare):
    batch, train_apart = flattened(device)
    compare(build("gpt_oss", device), partial(train, inputs=batch), train_apart)


@on_cpu
def test_offsets_together_with_padding(device, compare):
    batch, train_apart = flattened(device, return_flash_attn_kwargs=True)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    compare(build("llama", device), partial(train, inputs=batch), train_apart)


def packed_rows(device):
    positions = torch.arange(LENGTH) % torch.tensor([LENGTH, 15, 23])[:, None]
    return {"input_ids": tokens(device), "position_ids": positions.to(device), "use_cache": False}


@on_cpu
def test_several_packed_rows(device, compare, calls):
    compare(build("gemma2", device), partial(train, inputs=packed_rows(device)))
    assert calls == [{"segment_ids", "window"}, {"segment_ids"}]


@on_cpu
@pytest.mark.parametrize("kept", [1, 25])
@pytest.mark.parametrize("kind", ["padded", "rows", "positions", "offsets", "overlaid"])
@pytest.mark.full_except(kept=25)
def test_layers_that_reuse_keys_may_attend_for_the_last_tokens_alone(device, kind, kept):
    model = with_ours(build("gemma4", device, global_head_dim=32))
    inputs = {"input_ids": tokens(device), "attention_mask": padding(device, "left")}
    if kind == "rows":
        inputs = packed_rows(device)
    elif kind in ("positions", "offsets"):
        inputs, _ = flattened(device, return_flash_attn_kwargs=kind == "offsets")
    elif kind == "overlaid":
        arguments = model.config, torch.empty(3, LENGTH, 0), inputs["attention_mask"], None
        mask = masking_utils.create_causal_mask(*arguments, **OVERLAYS["or"])
        inputs["attention_mask"] = dict.fromkeys(model.config.layer_types, mask)
    expected = train(copy.deepcopy(model), inputs, (slice(None), slice(-kept, None)))
    actual = train(model, inputs | {"logits_to_keep": kept})
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


# Masks that need a tensor.


@on_cpu
def test_chunked_attention(device, compare):
    compare(build("llama4", device), train_padded(device, "left"))
    compare(build("llama4", device), generate_forced(device, steps=7))


OVERLAYS = {
    "or": {"or_mask_function": lambda batch, head, q, k: k < 9},
    "and": {"and_mask_function": lambda batch, head, q, k: (q - k) % 3 != 1},
    "image tokens": {"block_sequence_ids": (torch.arange(LENGTH) // 8 % 3 - 1).expand(3, -1)},
}


def overlaid(device, overlay):
    """A forward pass as multimodal models make it: the outer one builds the mask."""
    ids, valid = tokens(device), padding(device, "right")
    overlay = {name: x if callable(x) else x.to(device) for name, x in overlay.items()}

    def forward(model):
        embeds = model.get_input_embeddings()(ids)
        mask = masking_utils.create_causal_mask(model.config, embeds, valid, None, **overlay)
        return model(inputs_embeds=embeds, attention_mask=mask, use_cache=False).logits

    return forward


@everywhere
@pytest.mark.parametrize("kind", OVERLAYS)
def test_composed_masks(device, compare, calls, kind):
    forward = overlaid(device, OVERLAYS[kind])
    compare(build("llama", device), lambda model: differentiate(model, forward(model).float()))
    assert calls == [{"attn_mask"}] * 2


@harness.on("cpu", "mock")
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_users_square_mask(device, compare, kind):
    ids, visible = tokens(device), torch.rand(3, 1, LENGTH, LENGTH, device=device) < 0.4
    visible[:, :, :4] = visible[..., :4] = False

    def run(model, kind):
        added = torch.where(visible, 0, torch.finfo(model.dtype).min).to(model.dtype)
        inputs = {"input_ids": ids, "attention_mask": visible if kind == "bool" else added}
        return train(model, inputs, kept=(slice(None), slice(4, None)))

    compare(build("llama", device), partial(run, kind=kind), partial(run, kind="float"))


# Generation.


@also_on_ampere
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.full_except(device="mock", name=["llama", "gemma2"])
def test_generate_with_left_padding(device, compare, calls, name, cache):
    compare(build(name, device), generate_forced(device, cache_implementation=cache))
    assert not any("attn_mask" in call for call in calls)


@everywhere
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.full_except(device="mock", cache="dynamic")
def test_gemma4_generates_with_heads_of_512(device, compare, calls, cache):
    compare(build("gemma4", device), generate_forced(device, cache_implementation=cache))
    assert not any("attn_mask" in call for call in calls)


@on_cpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("mistral", {"sliding_window": LENGTH + 2}, {}),  # the cache fills on the way
        ("qwen3", {}, {"prefill_chunk_size": 9}),
        ("t5", {}, {}),
    ],
)
def test_generate_in_other_ways(device, compare, cache, name, changes, options):
    run = generate_forced(device, cache_implementation=cache, **options)
    compare(build(name, device, **changes), run)


@on_cpu
def test_a_window_over_a_cache_that_keeps_everything(device, compare):
    ids, valid = tokens(device), padding(device, "left")

    def run(model):
        cache = hf.DynamicCache()
        model(ids[:, :-1], valid[:, :-1], past_key_values=cache)
        return model(ids[:, -1:], valid, past_key_values=cache).logits

    compare(build("mistral", device), run)


@pytest.mark.full
def test_a_pretrained_model_writes_the_same_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = hf.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=NAME, dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    prompts = ["The capital of France is", "Water is made of two elements, which are hydrogen and"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**inputs, **options)
    model.set_attn_implementation("eager")
    eager = model.generate(**inputs, **options)
    torch.testing.assert_close(ours.logits, eager.logits, rtol=0, atol=1e-3)
    first, second = tokenizer.batch_decode(ours.sequences)
    assert "Paris" in first and "oxygen" in second


# torch.compile, and the host.


def compiled(function, masks):
    """One graph, whose tensor masks are listed in `masks`."""

    def backend(graph, inputs):
        masks.extend(node for node in graph.graph.nodes if "pack_mask" in str(node.target))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@on_cpu
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3", "padded"),
        ("qwen3", "packed"),
        ("gemma4", "padded"),
        ("modernbert", "padded"),
        ("llama4", "padded"),
        ("llama", "overlaid"),
    ],
)
@pytest.mark.full_except(name="modernbert")
def test_compile(device, name, kind):
    model, masks, valid = build(name, device), [], padding(device, "right")
    inputs = {"input_ids": tokens(device), "attention_mask": valid}
    inputs = packed_rows(device) if kind == "packed" else inputs
    forward = overlaid(device, OVERLAYS["and"]) if kind == "overlaid" else lambda m: m(**inputs)[0]
    ours = with_ours(model)
    actual = differentiate(ours, compiled(forward, masks)(ours)[valid.bool()])
    expected = differentiate(model, forward(model)[valid.bool()])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert len(masks) == (name in ("llama4", "llama"))


def test_compiled_windows_on_both_sides_keep_their_packing():
    ids = torch.tensor([[0, 0, 0, 1, 1, 2]])
    call = {
        **dict.fromkeys(["use_vmap", "allow_is_causal_skip", "allow_is_bidirectional_skip"], False),
        **{"batch_size": 1, "q_length": 6, "kv_length": 6, "device": "cpu", "attention_mask": None},
        **{"local_size": 2, "config": hf.MistralConfig(sliding_window=2)},
    }

    def recognise():
        window = masking_utils.sliding_window_bidirectional_mask_function(2)
        packing = masking_utils.packed_sequence_mask_function(ids)
        return tuple(rules.recognise(masking_utils.and_masks(window, packing), call))

    causal, window, segment_ids = compiled(recognise, [])()
    assert not causal and window == (2, 2) and segment_ids.tolist() == ids.tolist()


@on_cpu
@pytest.mark.full
def test_compiled_decoding_from_a_static_cache(device):
    config = hf.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    model, options = build("gemma2", device), {"cache_implementation": "static"}
    torch.compiler.reset()
    torch.manual_seed(1)
    run = generate_forced(device, compile_config=config, disable_compile=False, **options)
    torch.manual_seed(1)
    expected = generate_forced(device, **options)(copy.deepcopy(model))
    torch.testing.assert_close(run(with_ours(model)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "bert", "llama4"])
def test_no_value_is_read_on_the_host(name):
    model = with_ours(build(name, "meta")).bfloat16()
    logits = model(tokens("meta"), attention_mask=padding("meta", "left")).logits
    assert logits.shape == (3, LENGTH, VOCAB)


@on_cpu
def test_a_mask_moves_to_another_device(device):
    config, embeds = with_ours(build("llama", device)).config, torch.empty(3, LENGTH, 0)
    make = partial(masking_utils.create_causal_mask, config, embeds, padding(device, "left"), None)
    padded, composed = make().to("meta"), make(**OVERLAYS["or"]).to("meta", non_blocking=True)
    assert padded.causal and padded.q_valid.is_meta and padded.kv_valid.is_meta
    assert composed.attn_mask.bits.is_meta and composed.attn_mask.cells.is_meta


# Errors.


def test_a_mask_that_is_taken_for_a_tensor_says_so():
    mask = Mask((1, 1, 4, 5))
    with pytest.raises(TypeError, match="computes on its attention mask"):
        torch.zeros(1) + mask
    with pytest.raises(AttributeError, match="computes on its attention mask"):
        mask.size()
    assert not hasattr(mask, "dtype")


def test_a_mask_gives_no_slice_but_its_last_queries():
    mask, every = Mask((1, 1, 4, 5)), slice(None)
    assert mask[:, :, -9:, :] is mask and mask[:, :, -3:, :][:, :, -1:, :].skipped == 3
    others = (0, every), (slice(2), every), (slice(1, None), every), (every, slice(3)), (every,)
    for index in others:
        with pytest.raises(TypeError, match="computes on its attention mask"):
            mask[(every, every, *index)]


@pytest.mark.parametrize(
    ("cause", "mask", "options"),
    [
        ("output_attentions", None, {"output_attentions": True}),
        ("selects keys by block_indices", None, {"block_indices": torch.zeros(1)}),
        ("indices that are no int32", None, {"indices": torch.zeros(1, 4, 2)}),
        (r"starting with \(1, 4\)", None, {"indices": torch.zeros(1, 2, 4, 2).int()}),
        ("indices with a mask that", Mask((1, 1, 4, 6)), {"indices": torch.zeros(1, 4, 2).int()}),
        ("made for 5 keys", Mask((1, 1, 4, 5)), {}),
        (
            "as many queries as keys",
            torch.ones(1, 1, 4, 6, dtype=torch.bool),
            {"cu_seq_lens_q": torch.tensor([0, 4]), "cu_seq_lens_k": torch.tensor([0, 6])},
        ),
    ],
)
def test_errors_name_their_cause(cause, mask, options):
    q, k = torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 6, 8)
    with pytest.raises(ValueError, match=cause):
        attention.attend(torch.nn.Identity(), q, k, k, mask, **options)
