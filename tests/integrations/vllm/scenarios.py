"""Generates in vLLM with these backends, and reports what happened.

python -m tests.integrations.vllm.scenarios REPORT.json [NAME ...]
python -m tests.integrations.vllm.scenarios --record   # rewrites `steps.json`
"""

from tests.integrations.vllm import cpu_engine  # isort: skip  # before vLLM is imported

import json
import os
import re
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from cute_kernels.integrations.vllm import common, startup
from cute_kernels.integrations.vllm.layer import Layer
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.integrations.vllm import models
from tests.integrations.vllm.cases import PRETRAINED, RECORDED, SCENARIOS, STEPS

SHARED = "The quick brown fox jumps over the lazy dog, and then it runs far away into the woods. "
TEXTS = [
    SHARED + "There it meets an old bear, who asks it where it comes from and why it is",
    "The capital of France is",
    "def fibonacci(n):",
    "One, two, three, four,",
    SHARED + "The moral of the story is",
]


def random_prompts():
    """More than run at once. The last starts with a page of the first."""
    generator = torch.Generator().manual_seed(0)
    lengths = 70, 3, 1, 21, 9
    prompts = [torch.randint(3, models.VOCABULARY, (n,), generator=generator) for n in lengths]
    prompts[-1] = torch.cat([prompts[0][:16], prompts[-1]])
    return [x.tolist() for x in prompts]


@contextmanager
def watched(report):
    """Notes the calls of each layer, and the kernels that they would launch on an H100."""
    store, attend, dry_run = Layer.store, Layer.attend, DryRun(TARGETS["sm_90"])
    layers = {}

    def steps_of(layer, cache):
        pages = cache.pages
        about = {"window": layer.window, "shape": pages.shape, "strides": pages.stride()}
        about["invariant"] = layer.batch_invariant
        return layers.setdefault(id(layer), about | {"steps": []})["steps"]

    def storing(layer, k, v, cache, slots):
        steps_of(layer, cache).append({"tokens": len(k), "slots": slots.tolist()})
        with dry_run.active():
            store(layer, k, v, cache, slots)
        store(layer, k, v, cache, slots)

    def attending(layer, q, cache, step, *others, **named):
        noted = {name: getattr(step, name).tolist() for name in step._fields[:3]}
        steps_of(layer, cache)[-1].update(noted)
        with dry_run.active():
            attend(layer, q, cache, step, *others, **named)
        return attend(layer, q, cache, step, *others, **named)

    with patch.object(Layer, "store", storing), patch.object(Layer, "attend", attending):
        yield
    report["layers"] = list(layers.values())
    report["launched"] = sorted(map(repr, dry_run.kernels))


def built_at_start_up(runner):
    """What vLLM's warm-up builds of ours. Its own kernels need a GPU."""
    registry, dry_run = runner.jit_warmup_registry, DryRun(TARGETS["sm_90"])
    registry._registrations = {common.WARMUP: registry._registrations[common.WARMUP]}
    with patch.object(startup, "build", startup.rehearse), dry_run.active():
        registry.warmup()
    return sorted(map(repr, dry_run.kernels))


def run(name, folder):
    options, report = dict(SCENARIOS[name]), {}
    kind, invariant = options.pop("model"), options.pop("invariant", False)
    dtype = getattr(torch, options.get("dtype", "float16"))
    if kind == PRETRAINED:
        model = AutoModelForCausalLM.from_pretrained(kind, dtype=torch.float32)
        prompts, path = AutoTokenizer.from_pretrained(kind)(TEXTS).input_ids, kind
    else:
        model, prompts, path = models.save(kind, folder, dtype), random_prompts(), folder
        options["skip_tokenizer_init"] = True
    backend = "CUTE_KERNELS_MLA" if kind == "latent" else "CUTE_KERNELS"
    counts = [12] * 5 if kind == PRETRAINED else [4, 7, 3, 5, 4]
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    sampling = [SamplingParams(max_tokens=count, **greedy) for count in counts]
    with (
        patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(invariant))),
        cpu_engine.engine(path, backend, **options) as (llm, runner),
    ):
        report["built"] = built_at_start_up(runner)
        with watched(report):
            inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
            results = llm.generate(inputs, sampling, use_tqdm=False)
    report["cached"] = sum(result.num_cached_tokens for result in results)
    return report | compared(model, dtype, prompts, [result.outputs[0] for result in results])


def compared(model, dtype, prompts, outputs):
    """With transformers in fp32. The `baseline` is its own largest error in `dtype`."""
    tokens = [list(output.token_ids) for output in outputs]

    @torch.no_grad()
    def log_probabilities():
        rows = [
            model(torch.tensor([a + b])).logits[0] for a, b in zip(prompts, tokens, strict=True)
        ]
        rows = [x[len(prompt) - 1 : -1] for x, prompt in zip(rows, prompts, strict=True)]
        return torch.cat(rows).float().log_softmax(-1)

    exact, chosen = log_probabilities(), [token for row in tokens for token in row]
    models.round_weights(model, dtype)
    listed = [entry for output in outputs for entry in output.logprobs]
    found = torch.tensor([x[token].logprob for x, token in zip(listed, chosen, strict=True)])
    return {
        "tokens": chosen,
        "expected": exact.argmax(-1).tolist(),
        "errors": (found - exact[range(len(chosen)), chosen]).abs().tolist(),
        "baseline": (log_probabilities() - exact).abs().max().item(),
    }


def attempt(name):
    with TemporaryDirectory() as folder:
        try:
            return run(name, folder)
        except Exception:
            return {"failure": traceback.format_exc()}


def record():
    reports = {name: attempt(name) for name in RECORDED}
    text = json.dumps({name: x["layers"] for name, x in reports.items()}, separators=(",", ":"))
    STEPS.write_text(re.sub(r'(?={"(tokens|window)":(\d|null))', "\n", text) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        record()
    else:
        Path(sys.argv[1]).write_text(json.dumps({x: attempt(x) for x in sys.argv[2:] or SCENARIOS}))
