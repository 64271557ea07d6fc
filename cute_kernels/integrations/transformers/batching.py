"""Lets transformers' continuous batching run on our attention.

It has no interface for other implementations, so some of its functions are wrapped. A wrapper takes
the original first, and changes nothing for a model with other attention.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.generation import continuous_batching as theirs

from cute_kernels.integrations.transformers import steps
from cute_kernels.integrations.transformers.masks import Mask

NAME = "cute_kernels"

Original = Callable[..., Any]
Wrapper = Callable[..., Any]


@cache
def install() -> None:
    needed: dict[str, Wrapper] = {
        "continuous_api.ContinuousBatchingManager.switch_to_cb_friendly_attn": _switch,
        "model_runner.ModelRunner._forward_process_and_sample": _forward,
        "cache.group_layers_by_attn_type": _group_layers,
    }
    faster: dict[str, Wrapper] = {  # each release has only some of these
        "initialization.group_layers_by_attn_type": _group_layers,
        "initialization.is_flash_attention_requested": _needs_no_mask,
        "cache.is_flash_attention_requested": _needs_no_mask,
        "initialization.ensure_block_table_is_available": _keep_the_table,
        "initialization.ensure_decode_fast_path_is_available": _keep_the_table,
        "input_outputs.ContinuousBatchingIOs.prepare_batch_tensors": _prepare_batch,
    }
    missing = [path for path, wrapper in needed.items() if not _wrap(path, wrapper)]
    for path, wrapper in faster.items():
        _wrap(path, wrapper)

    def start(original: Original, *arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(original).bind(*arguments, **keywords)
        manager, model = call.arguments["self"], call.arguments["model"]
        manager._is_for_cute_kernels = _is_ours(model.config)
        if manager._is_for_cute_kernels:
            _check(model, missing)
            name = "continuous_batching_config"
            call.arguments[name] = _for_device(call.arguments[name], model.device)
        original(*call.args, **call.kwargs)

    _wrap("continuous_api.ContinuousBatchingManager.__init__", start)


def _wrap(path: str, wrapper: Wrapper) -> bool:
    """False if this release has no such function."""
    *parents, name = path.split(".")
    owner = theirs
    for parent in parents:
        owner = getattr(owner, parent, None)
    if owner is None or (original := getattr(owner, name, None)) is None:
        return False

    @wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)
    return True


def _is_ours(config: Any) -> bool:
    return config is not None and config.get_text_config()._attn_implementation == NAME


def _check(model: Any, missing: list[str]) -> None:
    """What fails later does so in transformers' own thread, which only logs it."""
    if missing:
        raise RuntimeError(
            f'continuous batching with "{NAME}" needs {", ".join(missing)}, which transformers '
            f'{transformers.__version__} lacks; use attn_implementation="sdpa" or an older release'
        )
    if getattr(model.config.get_text_config(), "kv_lora_rank", None) is not None:
        raise ValueError(
            f'{type(model).__name__} caches latents (kv_lora_rank), which "{NAME}" cannot attend '
            'to in continuous batching; use attn_implementation="sdpa" for it'
        )
    if model.device.type == "cuda" and model.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(
            f'the model is in {model.dtype}; on a GPU, continuous batching with "{NAME}" needs '
            "torch.float16 or torch.bfloat16"
        )


def _for_device(options: Any, device: torch.device) -> Any:
    """transformers would capture graphs wherever there is a GPU, even for a model on the CPU."""
    if device.type == "cpu" and options.use_cuda_graph is None:
        options = copy.copy(options)
        options.use_cuda_graph = False
    return options


def _switch(original: Original, manager: Any, model: Any, *rest: Any, **keywords: Any) -> None:
    """Ours is neither refused nor replaced by FlashAttention."""
    is_ours = _is_ours(model.config)
    if is_ours != getattr(manager, "_is_for_cute_kernels", False):
        raise ValueError(
            "the model's persistent manager was made for another attn_implementation than "
            f'"{model.config._attn_implementation}"; call '
            "destroy_cached_continuous_batching_manager() first"
        )
    if not is_ours:
        original(manager, model, *rest, **keywords)


def _needs_no_mask(original: Original, config: Any = None, *rest: Any, **keywords: Any) -> bool:
    """Like FlashAttention, ours gets CUDA graphs by default, and no memory set aside for masks."""
    return (not rest and not keywords and _is_ours(config)) or original(config, *rest, **keywords)


def _keep_the_table(original: Original, config: Any, *rest: Any, **keywords: Any) -> None:
    if not _is_ours(config):
        original(config, *rest, **keywords)


def _group_layers(original: Original, config: Any) -> Any:
    """Sliding layers get the pages of full ones, and the kernel applies their window.

    In transformers' ring of one window, a chunk's keys overwrite some that its first queries see.
    """
    if not _is_ours(config):
        return original(config)
    types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    types = ["full_attention" if name == "sliding_attention" else name for name in types]
    return original(SimpleNamespace(layer_types=types))


def _prepare_batch(original: Original, inputs: Any, *rest: Any, **keywords: Any) -> None:
    """Mixed steps take the page table too, so that the host need not list the row of every key."""
    if not _is_ours(inputs.config):
        return original(inputs, *rest, **keywords)
    call = inspect.signature(original).bind(inputs, *rest, **keywords)
    requests = call.arguments["requests_in_batch"]
    room = inputs.cache.max_blocks_per_request * steps.page_size(inputs.cache)
    if all(x.state.position_offset + x.query_length <= room for x in requests):
        for name in call.arguments.keys() & {"use_block_table", "use_decode_fast_path"}:
            call.arguments[name] = True
    original(*call.args, **call.kwargs)
    if inputs.compute_stream is not None:  # a step starts by reading what was written last
        inputs.compute_stream.wait_stream(torch.cuda.current_stream(inputs.device))


def _forward(original: Original, runner: Any, model: Any, arguments: Any, *rest: Any) -> Any:
    """The step travels as the mask, which every layer hands to its attention function.

    The model gets no cache, or its layers would gather their keys from it.
    """
    if _is_ours(model.config):
        tokens, step = arguments["input_ids"].shape[1], steps.step_of(arguments)
        arguments = {name: x for name, x in arguments.items() if name not in steps.REPLACED}
        arguments["attention_mask"] = Mask((1, 1, tokens, tokens), causal=True, step=step)
    return original(runner, model, arguments, *rest)
