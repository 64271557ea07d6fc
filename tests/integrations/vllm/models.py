"""Small models with random weights, each with some of attention's options."""

import torch
import transformers

VOCABULARY = 256
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,  # so that attention is far from uniform
}
_GROUPS = {"num_key_value_heads": 2, "head_dim": 64}
_WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_CONFIGS = {
    "softcap": ("gemma2", _GROUPS | _WINDOW | {"attn_logit_softcapping": 2.0}),
    "window": ("granite_swa", _GROUPS | _WINDOW | {"attention_multiplier": 0.125}),  # and sinks
    "alibi": ("bloom", {}),
    "latent": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2},
    ),
}


def round_weights(model, dtype):
    """Not the buffers, which hold the rotary angles."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def save(name, folder, dtype):
    """Gives the model in fp32, with the weights that `dtype` can hold."""
    torch.manual_seed(0)
    kind, fields = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **_SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            parameter.data.uniform_(1, 4)
    round_weights(model, dtype)
    model.save_pretrained(folder)
    return model.float().eval()
