"""A tiny random model for each of transformers' model types that reads text."""

import copy
import dataclasses
import inspect

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

VOCAB, WINDOW, LAYERS = 128, 8, 2
MOST_PARAMETERS = 40_000_000

_HEADS = [
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
]
# A type with none of those heads gets the first of these.
_OTHER_HEADS = [
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    {kind: name for kind, name in auto.MODEL_MAPPING_NAMES.items() if "TextModel" in name},
]


def _classes():
    """The names of each type's classes."""
    found = {}
    for head in _HEADS + _OTHER_HEADS:
        for kind, name in head.items():
            if kind not in found or (head in _HEADS and name not in found[kind]):
                found.setdefault(kind, []).append(name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


CLASSES = _classes()

_FIELDS_BY_SIZE = {
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim d_embed
        word_embed_proj_dim input_embedding_size output_embedding_size pooler_hidden_size
        cross_attention_hidden_size lru_width true_hidden_size intra_bottleneck_size out_hidden_size
        projection_dim text_hidden_size audio_hidden_size decoder_dmodel""",
    48: """intermediate_size d_ff ffn_dim n_inner d_inner dff hidden_dim encoder_ffn_dim
        decoder_ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff
        feed_forward_size prefix_dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size share_expert_dim
        shared_experts_intermediate_size mlp_only_intermediate_size""",
    16: """head_dim d_kv d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size state_size mamba_head_dim
        mamba_d_head""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_chunk_size
        chunk_size index_n_heads mamba_n_heads mamba_num_heads""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_sliding_attention_heads swa_num_attention_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts
        moe_num_experts zero_expert_num""",
    2: """num_experts_per_tok moe_topk moe_k top_k_experts o_groups swa_num_key_value_heads
        num_global_key_value_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_FIELDS_OF_DEPTH = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
    num_decoder_layers num_encoder_layers depth""".split()
_FIELDS_OF_WINDOW = """sliding_window sliding_window_size attention_chunk_size local_attention
    attention_window_size window_size index_topk""".split()
SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}

# Some configs have no default for these.
_NEEDED = "head_dim", "num_experts_per_tok", "n_routed_experts"
# Their rotation is cut into sections that must add up to half a head.
_MROPE = """cosmos3_edge_text ernie4_5_vl_moe_text glm4v_text glm4v_moe_text glm_image_text
    glm_ocr_text hunyuan_vl_text hy_v4_vl_text paddleocr_vl_text qwen2_5_omni_text qwen2_5_vl_text
    qwen2_vl_text""".split()
_HYBRID = ["linear_attention", "full_attention"]
# What the rules by name get wrong, by model type.
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB},
    "chameleon": {"vocabulary_map": {"<image>": VOCAB - 1}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "esmc": {"vocab_size": VOCAB},
    "falcon_h1": {"mamba_d_ssm": 128},
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0, "head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hy_v4_vl_text": {"qk_rope_head_dim": 16, "head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_compression": 2}
    | {"index_num_heads": 2},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "led": {"attention_window": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"qk_head_dim": 16},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 2},
    "molmo2_adapter": {"vision_feature_layer": [0, 1]},
    "molmo3_adapter": {"vision_feature_layer": [0, 1]},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False},
    "sam3_lite_text_text_model": {"num_hidden_layers": 4},
    "step3p5": {"sliding_window": WINDOW},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention"] + ["hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


class Unshrinkable(Exception):
    pass


def shrunk(config):
    """The arguments that make a config of this class tiny. Its switches stay as they are."""
    names = [field.name for field in dataclasses.fields(config)]
    old = {name: vars(config).get(name) for name in names}
    depth = next((old[name] for name in _FIELDS_OF_DEPTH if type(old.get(name)) is int), None)
    layers = _one_of_each_kind(old, depth)
    new = {}
    for name, value in old.items():
        if isinstance(value, hf.PreTrainedConfig):
            new[name] = type(value)(**shrunk(value))
        elif isinstance(value, list | tuple) and len(value) == depth and name != "architectures":
            new[name] = [_field(name, value[layer], layers) for layer in layers]
        elif (smaller := _field(name, value, layers)) != value:
            new[name] = smaller
    if "num_key_value_heads" in old:
        is_grouped = old["num_key_value_heads"] not in (None, old.get("num_attention_heads"))
        new["num_key_value_heads"] = 2 if is_grouped and "kv_lora_rank" not in old else 4
    new |= {name: SIZES[name] for name in _NEEDED if name in old and old[name] is None}
    if "qk_rope_head_dim" in old and "head_dim" in old:
        new["head_dim"] = SIZES["qk_rope_head_dim"]
    if config.model_type in _MROPE:
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
        new["rope_parameters"] = rope | {"mrope_section": [3, 3, 2]}
    return new | copy.deepcopy(_CHANGES.get(config.model_type, {}))


def _one_of_each_kind(fields, depth):
    """Layers that differ in the config's lists of layer types."""
    lists = [x for x in fields.values() if isinstance(x, list | tuple) and x and len(x) == depth]
    kinds = list(zip(*(x for x in lists if isinstance(x[0], str)), strict=True))
    firsts = sorted({kinds.index(kind) for kind in kinds})
    return (firsts or [0]) * LAYERS if len(firsts) < LAYERS else firsts


def _field(name, value, layers):
    if isinstance(value, float) and any(x in name for x in ("drop", "jitter", "noise")):
        return 0.0
    if name.endswith(("token_id", "token_index")) and isinstance(value, list):
        return VOCAB - 1
    if type(value) is not int or value <= 0:
        return value
    if name.endswith(("token_id", "token_index")):
        return value if value < 3 else VOCAB - 1 - value % 16
    if "vocab_size" in name:
        return min(value, VOCAB)
    if name in _FIELDS_OF_DEPTH:
        return len(layers)
    return WINDOW if name in _FIELDS_OF_WINDOW else SIZES.get(name, value)


def blueprint(name, **changes):
    """The class of this name, and a tiny config for it."""
    try:
        model_class = getattr(hf, name)
        if "input_ids" not in inspect.signature(model_class.forward).parameters:
            raise ValueError("it reads no tokens")
        config_class = model_class.config_class
        default = config_class()
        if hasattr(default, "is_decoder") and name in _HEADS[2].values():
            changes = {"is_decoder": True} | changes
        config = config_class(**shrunk(default) | changes)
        with torch.device("meta"):
            count = construct(model_class, config, "eager").num_parameters()
    except Exception as error:
        raise Unshrinkable(f"{type(error).__name__}: {error}") from error
    if count > MOST_PARAMETERS:
        raise Unshrinkable(f"{count:,} parameters are left")
    return model_class, config


def construct(model_class, config, attention):
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    return model_class._from_config(copy.deepcopy(config), dtype=torch.float32, **options)


@torch.no_grad()
def randomize(model):
    """Scores of about 1, and no gate or projection left at 0, so that attention matters."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            if isinstance(module, torch.nn.Embedding):
                parameter.normal_(std=0.3)
            elif parameter.ndim > 1:
                parameter.normal_(std=max(parameter.shape[-1], 16) ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model
