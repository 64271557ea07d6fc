"""An operator's list holds every kernel that a call can ask for, by the plans' own rules."""

import contextvars
import random
from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.operators.api import operator_for
from cute_kernels.runtime import overrides
from cute_kernels.runtime.gpu import TARGETS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
COLUMNS = "column_major"

GEMMS = [
    ("sm_90", ck.GemmConfig()),
    ("sm_90", ck.GemmConfig(b_layout=COLUMNS, bias=BF16, activation="gelu", backward=True)),
    ("sm_90", ck.GemmConfig(a_layout=COLUMNS, batched=True, out_dtype=FP32, c=FP32, alpha=2)),
    ("sm_80", ck.GemmConfig(a_layout=COLUMNS, dtype=FP16, c=FP16, beta=0.5, backward=True)),
    ("sm_86", ck.GemmConfig(b_layout=COLUMNS, activation="swiglu", aligned=False, backward=True)),
    ("sm_89", ck.GemmConfig(aligned=False, bias=FP32, activation="relu", backward=True)),
    ("sm_86", ck.GemmConfig(aligned=False, batched=True, b_layout=COLUMNS, backward=True)),
]
ATTENTIONS = [
    ("sm_90", ck.AttentionConfig(heads=8, dim=64, kv_heads=2, causal=True, backward=True)),
    ("sm_90", ck.AttentionConfig(heads=12, dim=128, kv_heads=1, window=(900, 0), backward=True)),
    ("sm_90", ck.AttentionConfig(heads=2, dim=96, causal="top_left", backward=True)),
    ("sm_90", ck.AttentionConfig(heads=4, dim=40, kv_valid=True, attn_mask=True, backward=True)),
    ("sm_90", ck.AttentionConfig(heads=6, dim=64, kv_heads=3, layout="thd", backward=True)),
    ("sm_90", ck.AttentionConfig(heads=2, dim=256, segment_ids=True, bias=FP32, backward=True)),
    ("sm_90", ck.AttentionConfig(heads=8, dim=64, bias=BF16, backward=True)),
    ("sm_80", ck.AttentionConfig(heads=8, dim=192, v_dim=128, kv_heads=4, sinks=True, softcap=9)),
    ("sm_86", ck.AttentionConfig(heads=4, dim=20, q_valid=True, dropout_p=0.1, backward=True)),
    ("sm_89", ck.AttentionConfig(heads=4, dim=64, layout="bhsd", alibi_slopes=True, dtype=FP16)),
]


def length(rng, most=2**16):
    return rng.choice([0, 1, 1, 2, 8, 16]) if rng.random() < 0.15 else int(most ** rng.random())


def view(rng, dtype, *shape, columns=False, aligned=False):
    """Dense, or a slice of something wider."""
    if columns:
        return view(rng, dtype, *shape[:-2], shape[-1], shape[-2]).mT
    before, after = rng.choice([(0, 0), (0, 0), (0, 8), (8, 8), *[(0, 3), (1, 7)] * (not aligned)])
    wide = torch.empty(*shape[:-1], before + shape[-1] + after, dtype=dtype, device="meta")
    return wide[..., before : before + shape[-1]]


def gemm_inputs(rng, config):
    def size(contiguous):
        return 8 * max(length(rng, 2**12), 1) if contiguous and config.aligned else length(rng)

    a_columns, b_columns = config.a_layout == COLUMNS, config.b_layout == COLUMNS
    m, n, k = size(a_columns), size(True), size(b_columns or not a_columns)
    batch = [length(rng, 32) for _ in range(rng.choice([1, 2]) * config.batched)]
    wide = 2 * n if config.activation == "swiglu" else n
    return {
        "a": view(rng, config.dtype, *batch, m, k, columns=a_columns),
        "b": view(rng, config.dtype, *batch, k, wide, columns=b_columns),
        "bias": config.bias and view(rng, config.bias, wide),
        "c": config.c and view(rng, config.c, *batch, m, n),
    }


def attention_inputs(rng, config):
    batch, q_len, k_len = length(rng, 512), length(rng), length(rng)
    k_len = q_len if config.segment_ids else k_len
    heads, kv_heads = config.heads, config.kv_heads or config.heads

    def operand(tokens, heads, dim):
        sizes = {"b": batch, "s": tokens, "t": batch * tokens, "h": heads, "d": dim}
        return view(rng, config.dtype, *[sizes[letter] for letter in config.layout])

    scores = [rng.choice([1, size]) for size in (batch, heads, q_len, k_len)]
    options = {
        "q_valid": (torch.bool, batch, q_len),
        "kv_valid": (torch.int64, batch, k_len),
        "segment_ids": (torch.int64, batch, q_len),
        "attn_mask": (torch.bool, *scores),
        "bias": (config.bias, *scores),
        "alibi_slopes": (BF16, heads),
        "sinks": (FP32, heads),
    }
    inputs = {name: view(rng, *form) for name, form in options.items() if getattr(config, name)}
    if config.layout == "thd":
        inputs["cu_seqlens_q"] = inputs["cu_seqlens_k"] = view(rng, torch.int64, batch + 1)
    return inputs | {
        "q": operand(q_len, heads, config.dim),
        "k": operand(k_len, kv_heads, config.dim),
        "v": operand(k_len, kv_heads, config.v_dim or config.dim),
    }


def call(rng, op, inputs):
    config, result = op.config, op(**inputs)
    aligned = getattr(config, "aligned", False)
    columns = not aligned and rng.random() < 0.3
    op(**inputs, out=view(rng, result.dtype, *result.shape, columns=columns, aligned=aligned))
    if config.backward:
        names = [name for name in (*"abcqkv", "bias", "sinks") if inputs.get(name) is not None]
        for name in rng.sample(names, rng.randint(1, len(names))):
            inputs[name].requires_grad_()
        op(**inputs).backward(result.new_empty(result.shape))


def asked_for(gpu, function, *arguments):
    dry_run, context = overrides.DryRun(gpu), contextvars.copy_context()
    context.run(overrides.DRY_RUN.set, dry_run)
    context.run(function, *arguments)
    return set(dry_run.kernels)


@pytest.mark.parametrize(("target", "config"), GEMMS + ATTENTIONS)
@pytest.mark.full_except(config=[config for _, config in (GEMMS[0], GEMMS[3], *ATTENTIONS)])
def test_plans_ask_for_nothing_outside_the_list(target, config):
    op, rng = operator_for(config, TARGETS[target]), random.Random(0)
    make_inputs = gemm_inputs if isinstance(config, ck.GemmConfig) else attention_inputs
    listed, seen = set(op.kernels), set()
    for _ in range(100):
        gpu = replace(TARGETS[target], sm_count=rng.randrange(20, 200))
        inputs = make_inputs(rng, config)
        kernels = asked_for(gpu, call, rng, op, inputs)
        shapes = {name: (x.shape, x.stride()) for name, x in inputs.items() if x is not None}
        assert [kernel.name for kernel in kernels - listed] == [], (shapes, gpu)
        seen |= kernels
    assert len(seen) >= min(len(listed) / 2, 12)  # the sample is no trivial one


def programs(config):
    return {kernel.program for kernel in operator_for(config, TARGETS["sm_90"]).kernels}


def test_the_backward_is_listed_on_request_only():
    config = ck.AttentionConfig(heads=2, dim=64)
    assert not any("backward" in program for program in programs(config))
    assert any("backward" in program for program in programs(replace(config, backward=True)))


def test_the_list_serves_deterministic_algorithms():
    op = operator_for(ck.AttentionConfig(heads=2, dim=64, backward=True), TARGETS["sm_80"])
    listed = set(op.kernels)
    q = torch.empty(1, 4096, 2, 64, dtype=BF16, device="meta", requires_grad=True)
    usual = asked_for(TARGETS["sm_80"], lambda: op(q, q, q).sum().backward())
    torch.use_deterministic_algorithms(True)
    try:
        fixed = asked_for(TARGETS["sm_80"], lambda: op(q, q, q).sum().backward())
    finally:
        torch.use_deterministic_algorithms(False)
    assert fixed != usual and fixed <= listed


def test_the_callers_modes_and_earlier_calls_do_not_change_the_list():
    config = ck.AttentionConfig(heads=2, dim=64, attn_mask=True, dropout_p=0.5, backward=True)
    expected, state = operator_for(config, TARGETS["sm_90"]).kernels, torch.get_rng_state()
    for tokens in 1, 1024, 65536:
        ck.prepare_mask(torch.empty(1, tokens, dtype=torch.bool, device="meta"))
    with torch.inference_mode(), torch.autocast("cpu", FP16), torch.device("meta"):
        assert operator_for(config, TARGETS["sm_90"]).kernels == expected
    assert torch.equal(torch.get_rng_state(), state)
