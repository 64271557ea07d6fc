"""Every text model type of transformers, shrunk: it equals eager attention or is refused in words.

`pytest --full -s -k enough` on this file prints how each type has fared.
"""

import copy
import warnings
from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch

from cute_kernels.integrations.transformers import NAME, accelerate, attention, register
from tests.support import tiny_models
from tests.support.model_runs import RUNS

register()

TOLERANCE = 1e-4  # of the largest value
FEWEST_EQUAL, MOST_REFUSED = 240, 45
# Switches that take a model's attention along another path.
VARIANTS = {
    "falcon": {"alibi": True},
    "deepseek_v3": {"rope_interleave": False},
    "gemma3_text": {"use_bidirectional_attention": True},
    "gpt2": {"reorder_and_upcast_attn": True, "scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {"multi_query": False},
    "longt5": {"encoder_attention_type": "transient-global"},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "layer_types": None}
    | {"max_window_layers": 1},
}
# With right padding, their eager output depends on the tokens under the padding.
LEFT_PADDING_ONLY = ["kolibri1_1"]
# In early releases, eager attention sees the future here unless it is given an `attention_mask`.
AGAINST_SDPA = ["MoshiForCausalLM"]


def outcome_of(run, model):
    """Training must leave no running statistics behind for the next run."""
    torch.manual_seed(0)
    kept = [(x, x.clone()) for name, x in model.named_buffers() if "running_" in name]
    try:
        return run(model)
    finally:
        for buffer, values in kept:
            buffer.copy_(values)


def eager_results(model):
    """A run that fails with eager attention, as a cache does in an encoder, is left out."""
    results, errors = {}, []
    for name, run in RUNS.items():
        if "right padding" in name and model.config.model_type in LEFT_PADDING_ONLY:
            continue
        if "chunks" in name and model.config.is_encoder_decoder:  # it would cut the encoder's mask
            continue
        try:
            result = outcome_of(run, model)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
        else:
            if all(x.isfinite().all() for x in result.values()):
                results[name] = result
    if "unpadded" not in results:
        raise tiny_models.Unshrinkable(f"eager attention fails: {errors[:1] or 'not finite'}")
    return results


def differences(actual, expected):
    """Gradients share one scale, as some are 0 but for rounding."""
    largest = {name: x.abs().max() for name, x in expected.items() if x.numel()}
    gradient = max((x for name, x in largest.items() if name.startswith("gradient")), default=0)
    found = [f"{name} is new" for name in actual.keys() - expected.keys() if actual[name].any()]
    for name, scale in largest.items():
        error = (actual.get(name, 0) - expected[name]).abs().max()
        if not error <= TOLERANCE * (gradient if name.startswith("gradient") else scale):
            found.append(f"{name} is off by {error:.2g} of {scale:.2g}")
    return found


def assert_equal(model, expected):
    for name, result in expected.items():
        found = differences(outcome_of(RUNS[name], model), result)
        assert not found, f"{type(model).__name__}, {name}: {found[:3]}"


def count_calls(model):
    with mock.patch.object(attention, "_masked", wraps=attention._masked) as spy:
        outcome_of(RUNS["unpadded"], model)
    return spy.call_count


def assert_attention_matters(model, expected):
    """The comparison must notice attention that has the wrong keys."""
    right = attention._masked

    def wrong(qkv, *rest):
        return right((qkv[0], qkv[1].roll(1, 2), qkv[2]), *rest)

    with mock.patch.object(attention, "_masked", wrong):
        name = "training" if "training" in expected else "unpadded"
        assert differences(outcome_of(RUNS[name], model), expected[name])


def state_of(model):
    configs = [vars(x)["config"] for x in model.modules() if "config" in vars(x)]
    settings = [{k: v for k, v in vars(x).items() if "_implementation" in k} for x in configs]
    return settings, [(type(x), sorted(vars(x))) for x in model.modules()]


def refusal(call, model):
    """The words with which `call` refuses, which must leave `model` as it was. Else None."""
    before = state_of(model)
    try:
        call()
    except ValueError as error:
        assert type(model).__name__ in str(error) and "use attn_implementation=" in str(error)
        assert state_of(model) == before
        return str(error)
    return None


def check_attention(eager, expected):
    built, switched = [], copy.deepcopy(eager)
    build = tiny_models.construct
    at_build = refusal(lambda: built.append(build(type(eager), eager.config, NAME)), eager)
    if at_switch := refusal(lambda: switched.set_attn_implementation(NAME), switched):
        assert at_build
        return "refused", at_switch
    assert_equal(switched, expected)
    if not (calls := count_calls(switched)):
        assert not any("Attention" in type(x).__name__ for x in switched.modules())
        return "equal", "it has no attention"
    assert_attention_matters(switched, expected)
    for model in built:
        model.load_state_dict(switched.state_dict())
        assert_equal(model, {name: x for name, x in expected.items() if "left" in name})
        assert count_calls(model) == calls
    switched.set_attn_implementation("eager")
    assert not count_calls(switched)
    return "equal", ""


def check_accelerate(eager, expected):
    """What is refused for its attention must be equal without that part."""
    model = copy.deepcopy(eager)
    if words := refusal(lambda: accelerate(model), model):
        accelerate(model, skip=["attention"])
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert state_of(model) != state_of(eager)
    assert_equal(model, expected)
    return ("refused", words) if words else ("equal", "")


CHECKS = {"attention": check_attention, "accelerate": check_accelerate}


def check(way, name, **changes):
    """The verdict on one class, and its reason."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.manual_seed(0)
            baseline = "sdpa" if name in AGAINST_SDPA else "eager"
            eager = tiny_models.construct(*tiny_models.blueprint(name, **changes), baseline)
            expected = eager_results(tiny_models.randomize(eager))
        except tiny_models.Unshrinkable as error:
            return "skipped", " ".join(str(error).split())[:200]
        return CHECKS[way](eager, expected)


@cache
def verdict(way, kind):
    """A type counts as equal if one of its classes does. None of them may differ."""
    names = tiny_models.CLASSES[kind]
    verdicts = [check(way, name) for name in names]
    if kind in VARIANTS:
        verdicts.append(check(way, names[0], **VARIANTS[kind]))
        assert verdicts[-1][0] != "skipped", verdicts[-1]
    return min(verdicts, key=lambda x: ("equal", "refused", "skipped").index(x[0]))


@pytest.mark.full
@pytest.mark.parametrize("kind", tiny_models.CLASSES)
@pytest.mark.parametrize("way", CHECKS)
def test_a_type_is_equal_or_refused(way, kind):
    result, reason = verdict(way, kind)
    if result == "skipped":
        pytest.skip(reason)


@pytest.mark.full
@pytest.mark.parametrize("way", CHECKS)
def test_enough_types_are_compared(way):
    verdicts = {kind: verdict(way, kind) for kind in tiny_models.CLASSES}
    counts = Counter(result for result, _ in verdicts.values())
    print(*(f"{kind}: {' '.join(x)}" for kind, x in verdicts.items()), counts, sep="\n")
    assert counts["equal"] >= FEWEST_EQUAL
    assert counts["refused"] <= MOST_REFUSED


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("T5Gemma2ForConditionalGeneration", {}),
        ("BigBirdPegasusForConditionalGeneration", {}),
        ("FalconForCausalLM", {"alibi": True}),
        ("Qwen4ExpForCausalLM", {}),
    ],
)
@pytest.mark.full_except(name=["T5Gemma2ForConditionalGeneration", "FalconForCausalLM"])
def test_models_that_compute_on_their_masks_get_tensors(name, changes):
    torch.manual_seed(0)
    model = tiny_models.construct(*tiny_models.blueprint(name, **changes), "eager")
    if name == "FalconForCausalLM" and not model._can_set_attn_implementation():
        pytest.skip("in this release Falcon has attention of its own")
    expected = {"left padding": RUNS["left padding"](tiny_models.randomize(model))}
    model.set_attn_implementation(NAME)
    assert_equal(model, expected)
    assert count_calls(model)
