"""The engines that `scenarios` starts, and the file of those whose batches are kept."""

from pathlib import Path

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = "LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3}
DRAFTS |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}

SCENARIOS = {
    "pretrained": {"model": PRETRAINED},
    "window": {"model": "window"},
    **{x: {"model": "window", "graphs": True, "layout": x} for x in LAYOUTS},
    "fp8": {"model": "window", "kv_cache_dtype": "fp8"},
    "fp8_e5m2": {"model": "window", "kv_cache_dtype": "fp8_e5m2"},
    "softcap": {"model": "softcap", "dtype": "bfloat16"},
    "alibi": {"model": "alibi"},
    "latent": {"model": "latent"},
    "latent in graphs": {"model": "latent", "graphs": True},
    "latent fp8": {"model": "latent", "kv_cache_dtype": "fp8"},
    "latent records": {"model": "latent", "kv_cache_dtype": "fp8_ds_mla"},
    "drafts": {"model": "window", "speculative_config": DRAFTS},
    "invariant": {"model": "window", "invariant": True},
}

RECORDED = "window", *LAYOUTS, "latent in graphs"
STEPS = Path(__file__).with_name("steps.json")
