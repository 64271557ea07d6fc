"""A model that cannot use our attention is refused by the call that asks for it."""

import copy
import warnings

import pytest
import torch
import transformers as hf

from cute_kernels.integrations.transformers import NAME, accelerate, register
from tests.integrations.test_transformers_sweep import assert_equal, count_calls, state_of
from tests.support import tiny_models
from tests.support.model_runs import RUNS

register()

REFUSED = {
    "BloomForCausalLM": 'BloomAttention computes attention in code of its own; use .*"eager"',
    "DebertaV2ForMaskedLM": "DisentangledSelfAttention computes attention in code of its own",
    "GPTNeoForCausalLM": "GPTNeoAttention takes its attention from a fixed table",
    "SamModel": 'SamVisionLayer takes .* fixed table .* leaves out "vision_config"',
    "DogeForCausalLM": 'DogeAttention makes a mask of its own .*; use attn_implementation="sdpa"',
    "MiniMaxM3VLForCausalLM": "MiniMaxM3VLIndexer selects keys by block_indices",
    "InformerModel": "InformerProbSparseAttention computes on the attention mask",
}


def tiny(name):
    torch.manual_seed(0)
    if name == "SamModel":
        vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = hf.SamConfig(vision_config=vision | {"mlp_dim": 16, "image_size": 32})
    elif name == "InformerModel":
        config = hf.InformerConfig(prediction_length=4)
    elif name == "MiniMaxM3VLForCausalLM":
        _, config = tiny_models.blueprint(name, layer_types=["minimax_m3_sparse"] * 2)
    else:
        _, config = tiny_models.blueprint(name)
    return tiny_models.randomize(tiny_models.construct(getattr(hf, name), config, "eager"))


@pytest.mark.parametrize("name", REFUSED)
def test_each_way_in_refuses_and_changes_nothing(name, tmp_path):
    model = tiny(name)
    model.save_pretrained(tmp_path)
    before = state_of(model)
    for call in (
        lambda: type(model)._from_config(model.config, attn_implementation=NAME),
        lambda: type(model).from_pretrained(tmp_path, attn_implementation=NAME),
        lambda: model.set_attn_implementation(NAME),
        lambda: accelerate(model),
    ):
        with pytest.raises(ValueError, match=f'^{name} cannot use .*"{NAME}": {REFUSED[name]}'):
            call()
        assert state_of(model) == before


def test_a_config_that_was_refused_can_be_used_again():
    _, config = tiny_models.blueprint("BloomForCausalLM")
    with pytest.raises(ValueError, match="BloomForCausalLM cannot use"):
        hf.AutoModelForCausalLM.from_config(config, attn_implementation=NAME)
    assert hf.AutoModelForCausalLM.from_config(config).config._attn_implementation == "eager"


def test_the_advised_dict_serves_the_other_parts():
    model, request = tiny("SamModel"), {"": NAME, "mask_decoder_config": NAME}
    built = hf.AutoModel.from_config(copy.deepcopy(model.config), attn_implementation=request)
    model.set_attn_implementation(request)
    for each in built, model:
        assert each.config.mask_decoder_config._attn_implementation == NAME
        assert each.config.vision_config._attn_implementation != NAME


def test_accelerate_changes_none_of_several_models_if_one_is_refused():
    models = torch.nn.ModuleList([tiny("LlamaForCausalLM"), tiny("BloomForCausalLM")])
    before = state_of(models)
    with pytest.raises(ValueError, match=r'BloomForCausalLM .* skip=\["attention"\]'):
        accelerate(models)
    assert state_of(models) == before
    assert "attention" not in accelerate(models, skip=["attention"]).changed


@pytest.mark.parametrize("is_switched", [False, True])
def test_a_part_with_attention_of_its_own_keeps_its_masks_and_is_named(is_switched):
    configs = [tiny_models.blueprint(x)[1] for x in ("MPNetForMaskedLM", "BertLMHeadModel")]
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(*configs)
    eager = tiny_models.randomize(tiny_models.construct(hf.EncoderDecoderModel, config, "eager"))
    with pytest.warns(UserWarning, match=f'MPNetModel does not use "{NAME}"'):
        if is_switched:
            (model := copy.deepcopy(eager)).set_attn_implementation(NAME)
        else:
            model = tiny_models.construct(hf.EncoderDecoderModel, config, NAME)
    model.load_state_dict(eager.state_dict())
    assert_equal(model, {"left padding": RUNS["left padding"](eager)})
    assert count_calls(model) == 2 * tiny_models.LAYERS


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("MambaForCausalLM", 0),  # no attention
        ("AriaForConditionalGeneration", 2),  # a projector with attention of its own
        ("LongT5ForConditionalGeneration", 4),  # an encoder with attention and masks of its own
    ],
)
def test_models_that_are_right_with_our_name_are_not_refused(name, calls):
    model = tiny(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        built = tiny_models.construct(type(model), model.config, NAME)
        model.set_attn_implementation(NAME)
    assert built.config._attn_implementation == model.config._attn_implementation == NAME
    assert count_calls(built) == count_calls(model) == calls


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "T5Gemma2ForConditionalGeneration"])
def test_a_switch_reaches_copied_and_nested_configs_every_time(name):
    model = tiny(name)
    model.set_attn_implementation("sdpa")
    expected = count_calls(tiny_models.construct(type(model), model.config, NAME))
    for implementation in NAME, "eager", NAME:
        model.set_attn_implementation(implementation)
        assert count_calls(model) == (expected if implementation == NAME else 0)


def test_a_model_that_transformers_cannot_switch_is_refused(monkeypatch):
    """As is one that a notebook defines, whose source transformers cannot read."""
    model = tiny("LlamaForCausalLM")
    monkeypatch.setattr(type(model), "_can_set_attn_implementation", lambda self: False)
    with pytest.raises(ValueError, match=r"LlamaForCausalLM .* from_pretrained"):
        model.set_attn_implementation(NAME)
