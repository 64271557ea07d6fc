"""What models hand the attention function: positions, keywords, and batches of one."""

import ast
import inspect
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils import TransformersKwargs

from cute_kernels.integrations.transformers import keywords
from cute_kernels.integrations.transformers.attention import attend
from cute_kernels.integrations.transformers.masks import Mask
from tests.integrations import test_transformers as models
from tests.integrations.test_transformers import (
    build,
    compiled,
    differentiate,
    everywhere,
    on_cpu,
    tokens,
    train,
    with_ours,
)
from tests.support import harness

calls, compare = models.calls, models.compare  # fixtures
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


# Positions.

SEQUENCES = {
    "jump": [[*range(16), *range(66, 82)]],
    "repeat": [[0, 1, 2, 2, 2, 3, 4]],
    "restart at 2": [[2, 3, 4], [2], [2, 3]],
    "restart above the lowest": [[0, 1, 2, 3], [2, 3, 4]],
    "begun in the row before": [[5, 6, 7], [0, 1, 2]],
    "all of them": [[0], [0, 1, 9, 10], [0, 1, 1, 2], [0]],
}


def one_row(device, kind, **more):
    positions = torch.tensor([[x for sequence in SEQUENCES[kind] for x in sequence]], device=device)
    return {"input_ids": tokens(device, 1, positions.shape[1]), "position_ids": positions, **more}


@on_cpu
@pytest.mark.parametrize("kind", SEQUENCES)
def test_only_a_restart_begins_a_sequence(device, compare, kind):
    inputs, lengths = one_row(device, kind), [len(sequence) for sequence in SEQUENCES[kind]]
    apart = list(zip(*(x.split(lengths, 1) for x in inputs.values()), strict=True))

    def train_apart(model):
        logits = [model.train()(ids, position_ids=positions).logits for ids, positions in apart]
        return differentiate(model, torch.cat(logits, 1))

    compare(
        build("llama", device), partial(train, inputs=inputs | {"use_cache": True}), train_apart
    )


@on_cpu
@pytest.mark.parametrize("kind", SEQUENCES)
def test_sequences_that_transformers_finds_are_eagers(device, compare, kind):
    inputs = one_row(device, kind, use_cache=False)
    compare(build("qwen3", device), partial(train, inputs=inputs))


@on_cpu
def test_a_jump_is_eagers_whether_or_not_the_mask_gets_positions(device, compare):
    inputs = one_row(device, "jump", use_cache=False)
    compare(build("gpt_oss", device), partial(train, inputs=inputs))  # it does, in later releases


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.full
def test_a_compiled_jump_is_eagers(use_cache):
    model = build("llama", "cpu", num_hidden_layers=1).train()
    inputs = one_row("cpu", "jump", use_cache=use_cache)
    with torch.no_grad():
        actual = compiled(lambda m: m(**inputs).logits, [])(with_ours(model))
        assert_close(actual, model(**inputs).logits)


# Keywords.


def fragments(text, pattern, end):
    """Parses just what follows each match, since all models' whole files would take a minute."""
    for match in re.finditer(pattern, text):
        for stop in re.compile(end).finditer(text, match.start()):
            try:
                yield ast.parse(text[match.start() : stop.end()]).body[0]
                break
            except SyntaxError:
                continue


def test_every_keyword_of_the_installed_models_is_classified():
    passed, read = (
        {*TransformersKwargs.__annotations__, *FlashAttentionKwargs.__annotations__},
        set(),
    )
    for path in Path(hf.__file__).parent.glob("models/*/modeling_*.py"):
        text = path.read_text(encoding="utf-8")
        for call in fragments(text, r"attention_interface\(", r"\)"):
            passed |= {keyword.arg for keyword in call.value.keywords if keyword.arg}
        # What only flows through **kwargs matters if an eager function reads it.
        for function in fragments(text, r"def \w*eager_attention_forward\(", r"\n\n\n"):
            names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            parameters = function.args.args[5:] + function.args.kwonlyargs
            read |= names & {parameter.arg for parameter in parameters}
            assert not function.args.kwarg or function.args.kwarg.arg not in names, path
    served = set(inspect.signature(attend).parameters)
    assert {"s_aux", "sliding_window", "indices"} <= passed and "softcap" in read
    assert passed - served - {*keywords.HARMLESS, *keywords.REFUSED} == set()
    assert read - served - {*keywords.REFUSED} == set()


def layer(eager):
    """A layer of a new class, from a file whose eager attention is the lambda `eager`."""
    scope = {} if eager is None else {"eager_attention_forward": eval(eager)}
    return type("Layer", (torch.nn.Module,), {"forward": eval("lambda self: None", scope)})()


def attend_once(module, is_compiled=False, **options):
    q = torch.linspace(-1, 1, 64).view(1, 2, 4, 8)

    def run(q):
        return attend(module, q, q, q, None, **options)[0]

    return (compiled(run, []) if is_compiled else run)(q)


@pytest.mark.filterwarnings("ignore:.*does not apply task")
@pytest.mark.parametrize(
    "eager",
    [
        "lambda q, gate=None, **kwargs: q * gate",
        "lambda q, *, gate: [x * gate for x in q]",
        "lambda q, **kwargs: q * kwargs.get('gate')",
    ],
)
def test_a_keyword_that_eager_reads_is_refused(eager):
    module = layer(eager)
    with pytest.raises(ValueError, match="Layer uses gate"):
        attend_once(module, gate=2.0)
    with pytest.raises(RuntimeError, match="Layer uses gate"):
        attend_once(module, is_compiled=True, task="a", gate=2.0)
    assert torch.equal(attend_once(module, gate=None), attend_once(module))


@pytest.mark.parametrize("eager", ["lambda q, **kwargs: q", "lambda q, gate=None: q"])
def test_a_keyword_that_eager_ignores_is_ignored(eager):
    module = layer(eager)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(attend_once(module, gate=2.0), attend_once(module))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("eager", "name"),
    [
        (None, "gate"),
        ("lambda q, **kwargs: print(q, **kwargs)", "gate"),
        ("lambda q, sliding_window: q[:sliding_window]", "sliding_window"),
    ],
)
def test_a_keyword_in_doubt_warns_once(eager, name, is_compiled):
    module = layer(eager)
    with pytest.warns(UserWarning, match=f"does not apply {name}") as caught:
        results = [attend_once(module, is_compiled, **{name: 2}) for _ in range(2)]
    assert sum("does not apply" in str(warning.message) for warning in caught) == 1
    assert_close(results, [attend_once(module)] * 2)


@pytest.mark.filterwarnings("error:.*does not apply")
def test_a_callers_own_keywords_pass_through_a_model():
    model, ids = build("llama", "cpu", num_hidden_layers=1), tokens("cpu")
    own = {"num_items_in_batch": torch.tensor(9), "task": "a", "weights": ids, "sinks": 4}

    def forward(model):
        return model(ids, use_cache=False, output_attentions=False, **own).logits

    with torch.no_grad():
        assert_close(forward(with_ours(model)), forward(model))
        assert_close(compiled(forward, [])(with_ours(model)), forward(model))


# Sinks for each token.


def inkling2(device):
    if not hasattr(hf, "Inkling2TextConfig"):
        pytest.skip("this release of transformers has no Inkling2")
    sizes = {name: x for name, x in models.DECODER.items() if name != "intermediate_size"}
    config = hf.Inkling2TextConfig(
        **sizes,
        **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16},
        **{"moe_intermediate_size": 32, "n_routed_experts": 2, "num_experts_per_tok": 2},
        **{"sliding_window_size": 12, "rel_extent": 16, "unpadded_vocab_size": models.VOCAB},
        layer_types=["hybrid_sliding", "hybrid"],
    )
    model = hf.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    return model.bfloat16().float().to(device)


@on_cpu
def test_inkling2_trains_and_generates(device, compare):
    compare(inkling2(device), models.train_padded(device, "left"))
    compare(inkling2(device), models.generate_forced(device, steps=2))


def with_sinks(q, k, v, sinks, visible):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    scores = (q @ k.mT / 4).masked_fill(~visible, -torch.inf)
    return (torch.cat([scores, sinks], 3).softmax(3)[..., :-1] @ v).transpose(1, 2)


@everywhere
@pytest.mark.parametrize("kind", ["padded", "one token", "offsets"])
def test_a_sink_for_each_token(device, kind):
    q_len, at = 1 if kind == "one token" else 24, torch.arange(24, device=device)
    shapes = (2, 4, q_len, 16), (2, 2, 24, 16), (2, 2, 24, 16), (2, 4, q_len, 1)
    inputs = [harness.normal(*shape, device=device).bfloat16() for shape in shapes]
    valid, options = torch.stack([at >= 0, at >= 5]), {}  # five causal queries see no key
    mask, visible = Mask((2, 1, q_len, 24), q_len > 1, kv_valid=valid), valid[:, None, None]
    if kind == "offsets":
        offsets = torch.tensor([0, 9, 24, 33, 48], device=device)
        options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        mask, visible = Mask(mask.shape, True), (at[:, None] < 9) == (at < 9)
    visible = visible & (at[-q_len:, None] >= at)
    dout = harness.normal(2, q_len, 4, 16, device=device)

    def ours(q, k, v, sinks):
        return attend(torch.nn.Identity(), q, k, v, mask, sinks=sinks, **options)[0]

    def results(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        assert out.dtype == dtype
        return out, *torch.autograd.grad(out, leaves, dout.to(dtype))

    plain = partial(with_sinks, visible=visible)
    exact, baseline = results(plain, torch.float32), results(plain, torch.bfloat16)
    for actual, theirs, right in zip(results(ours, torch.bfloat16), baseline, exact, strict=True):
        assert (actual - right).norm() <= 2 * (theirs - right).norm()


def test_compiled_sinks():
    module, sinks = layer("lambda q, sinks: q + sinks"), torch.randn(1, 2, 4, 1)
    expected = attend_once(module, sinks=sinks)
    assert not torch.allclose(expected, attend_once(module))
    assert_close(attend_once(module, is_compiled=True, sinks=sinks), expected)


@pytest.mark.parametrize("sinks", [torch.zeros(2), torch.zeros(1, 2, 4, 3), 4])
def test_sinks_of_another_shape_are_refused(sinks):
    with pytest.raises(ValueError, match="passes sinks that are no"):
        attend_once(layer("lambda q, sinks: q + sinks"), sinks=sinks)


# Batches of one.


@everywhere
@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize(
    ("q_rows", "k_rows", "mask_rows"), [(1, 3, None), (1, 3, 3), (1, 3, 1), (3, 1, 1), (3, 3, 1)]
)
def test_a_batch_of_one_broadcasts(device, q_len, q_rows, k_rows, mask_rows):
    shapes = (q_rows, 4, q_len, 16), (k_rows, 4, 24, 16), (k_rows, 4, 24, 16)
    inputs = [harness.normal(*shape, device=device).bfloat16() for shape in shapes]
    dout, mask, visible = harness.normal(3, q_len, 4, 16, device=device), None, None
    if mask_rows:
        valid = (torch.arange(24) < torch.tensor([9, 24, 17])[:mask_rows, None]).to(device)
        mask, visible = Mask((mask_rows, 1, q_len, 24), kv_valid=valid), valid[:, None, None]

    def results(function, mask, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out, _ = function(torch.nn.Identity(), *leaves, mask, is_causal=False)
        return out, *torch.autograd.grad(out, leaves, dout.to(dtype))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = results(sdpa_attention_forward, visible, torch.float32)
    baseline = results(unfused, visible, torch.bfloat16)
    actual = results(attend, mask, torch.bfloat16)
    for ours, theirs, right in zip(actual, baseline, exact, strict=True):
        assert ours.shape == right.shape and (ours - right).norm() <= 2 * (theirs - right).norm()


def unfused(module, q, k, v, visible, is_causal):
    scores = q @ k.mT / 4
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(3) @ v).transpose(1, 2), None
