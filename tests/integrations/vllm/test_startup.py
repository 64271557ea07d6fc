"""What is built at start-up is all that any batch launches."""

import random
from dataclasses import replace

import pytest
import torch

from cute_kernels.integrations.vllm import startup
from cute_kernels.integrations.vllm.layer import Layer
from cute_kernels.integrations.vllm.startup import Limits, Outline, Workload
from cute_kernels.operators.api import target_gpu
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.integrations.vllm.replay import HEADS, RECORDED, Options, Replay
from tests.support.harness import param


def workload(layer, heads, *shape):
    stored = torch.bfloat16 if layer.cache_type == "auto" else torch.uint8
    cache = torch.empty(5000, *shape, dtype=stored, device="meta"), *torch.ones(2)
    limits = Limits(tokens=8192, requests=256, pages=512)
    return Workload(layer, heads, torch.bfloat16, tuple(map(Outline.of, cache)), limits)


WORKLOADS = {
    "dim 128": workload(Layer(128, 1.0), 32, 8, 16, 256),
    "fp8": workload(Layer(128, 1.0, "fp8"), 28, 4, 16, 256),
    "dim 64": replace(workload(Layer(64, 1.0, window=128), 64, 8, 16, 128), has_sinks=True),
    "invariant": workload(Layer(64, 1.0, batch_invariant=True), 12, 12, 16, 128),
    "latent": workload(Layer(576, 1.0, rank=512), 16, 64, 576),
}


def kernels(gpu, function, *arguments):
    with DryRun(gpu).active() as dry_run:
        function(*arguments)
    return set(dry_run.kernels)


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_89"])
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.full_except(name="fp8", target="sm_90")
def test_no_batch_needs_another_kernel(name, target):
    work, gpu, draw = WORKLOADS[name], TARGETS[target], random.Random(0).uniform
    tokens, most, _ = work.limits
    batches = [(n, n) for n in range(1, most + 1)]
    batches += [(int(n * (tokens / n) ** draw(0, 1)), n) for _, n in batches * 2]
    assert kernels(gpu, work.attend, batches) <= kernels(gpu, startup.rehearse, [work])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.full), param("native")], indirect=True
)
def test_recorded_batches_find_their_kernels_built(device):
    replay = Replay(RECORDED["LBNHC"][0], Options("fp8", sinks=True), device)
    cache, step = tuple(map(Outline.of, replay.cache)), replay.steps[0]
    limits = Limits(step["tokens"], len(step["lengths"]), len(step["page_table"][0]))
    target = "sm_90" if device == "cpu" else None
    startup.build([Workload(replay.layer, HEADS, torch.bfloat16, cache, limits, True)], target)
    replay.load(step)
    launched = kernels(gpu := target_gpu(target), replay.run)
    assert len(launched) >= 2, "one stores, and one attends"
    assert all(compiler.is_cached(kernel, gpu.target) for kernel in launched)
