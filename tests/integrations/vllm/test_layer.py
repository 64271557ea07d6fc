"""The kernels on the batches and the caches that vLLM made. vLLM itself is not needed."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from cute_kernels.integrations.vllm.layer import RECORDS, Cache, Layer, Step
from tests.integrations.vllm.cases import LAYOUTS
from tests.integrations.vllm.replay import RECORDED, Options, Replay
from tests.support.harness import check_equal, check_error, normal, on

everywhere = on("cpu", "native", "sm_80")
LATENT, PLAIN, FP8 = "latent in graphs", Options(), Options("fp8")
CASES = {
    "plain": ("LBNHC", PLAIN),
    "sinks": ("LBHNC", Options(sinks=True)),
    "softcap and alibi": ("LBNHC", Options(dtype=torch.float16, softcap=2.0, alibi=True)),
    "fp8": ("LBNHC", FP8),
    "fp8 by head with sinks": ("BLHNC", Options("fp8_e4m3", by_head=True, sinks=True)),
    "e5m2": ("LBHNC", Options("fp8_e5m2")),
    "latent": (LATENT, PLAIN),
    "latent fp8": (LATENT, FP8),
    "latent records": (LATENT, Options(RECORDS)),
}


def replays(name, options, device):
    return [Replay(layer, options, device) for layer in RECORDED[name]]


def check_eager(replay):
    for step in replay.steps:
        replay.load(step)
        replay.run()
        replay.check_step()
    replay.check_outputs()


def test_the_recording_holds_the_hard_cases():
    windowed, full = RECORDED["LBNHC"]
    counts = [[b - a for a, b in pairwise(step["offsets"])] for step in full["steps"]]
    assert any(1 in x and max(x) > 1 for x in counts), "a prompt beside a decode"
    assert any(0 in x for x in counts) and any(-1 in step["slots"] for step in full["steps"])
    rows = [x for s in windowed["steps"] for x in zip(s["lengths"], s["page_table"], strict=True)]
    assert any(length and not pages[0] for length, pages in rows), "a page freed behind a window"
    assert len({tuple(RECORDED[layout][0]["strides"]) for layout in LAYOUTS}) >= 3


@everywhere
@pytest.mark.parametrize("options", [PLAIN, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("name", ["window", *LAYOUTS])
@pytest.mark.full_except(name="window", options=PLAIN)
def test_every_layout(device, name, options):
    for replay in replays(name, options, device):
        check_eager(replay)


@on("mock")
@pytest.mark.parametrize("case", ["fp8 by head with sinks", "latent"])
@pytest.mark.full
def test_the_calls_keep_to_what_the_kernels_ask(device, case):
    check_eager(replays(*CASES[case], device)[0])


@everywhere
@pytest.mark.parametrize("case", CASES)
@pytest.mark.full_except(case="fp8 by head with sinks")
def test_one_graph_serves_every_mix(device, case):
    for replay in replays(*CASES[case], device):
        first, again = replay.steps[0], replay.run
        # As in vLLM, the capture's batch stores nothing.
        replay.load(first | {"slots": [-1] * len(first["slots"])})
        replay.run()
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replay.run()
            again = graph.replay
        addresses = [x.data_ptr() for x in replay.tensors.values()]
        for step in replay.steps:
            replay.load(step)
            assert addresses == [x.data_ptr() for x in replay.tensors.values()]
            again()
            replay.check_step()
        replay.check_outputs()


@everywhere
@pytest.mark.parametrize("case", ["sinks", "fp8", "latent"])
@pytest.mark.full
def test_an_invariant_token_has_the_bits_of_its_own_decode(device, case):
    name, options = CASES[case]
    replay = replays(name, replace(options, invariant=True), device)[0]
    for step in replay.steps:
        replay.load(step)
        replay.run()
        replay.check_step()
        tensors = replay.tensors
        q, one = replay.split(tensors["fused"])[0], tensors["offsets"].new_tensor([0, 1])
        for i, (start, end) in enumerate(pairwise(step["offsets"])):
            if end > start:
                length = tensors["lengths"][i : i + 1] - (end - start - 1)
                alone = Step(one, length, tensors["page_table"][i : i + 1])
                out = replay.layer.attend(q[start:][:1], replay.cache, alone, None, *replay.by_head)
                # The promise is for the kernels. The reference may differ by a rounding.
                check = check_equal if device == "cuda" else torch.testing.assert_close
                check(out[0], tensors["out"][start])
    replay.check_outputs()


@everywhere
@pytest.mark.parametrize("window", [None, 3])
def test_a_block_that_is_not_causal_on_narrower_values(device, window):
    q, k, v = (normal(20, 2, dim, device=device) for dim in (96, 96, 64))
    one = torch.ones((), device=device)
    cache, layer = Cache(q.new_zeros(3, 2, 16, 160), one, one), Layer(96, 0.1, window=window)
    layer.store(k, v, cache, torch.arange(16, 36, device=device))
    numbers = [0, 8], [20], [[1, 2]]
    step = Step(*[torch.tensor(x, dtype=torch.int32, device=device) for x in numbers], causal=False)
    hidden = (torch.arange(12, 20)[:, None] - torch.arange(20)).abs() >= (window or 20)

    def plain(dtype):
        queries, keys, values = (x.cpu().to(dtype).transpose(0, 1) for x in (q[12:], k, v))
        scores = (queries @ keys.mT * 0.1).masked_fill(hidden, -torch.inf)
        return (scores.softmax(-1) @ values).transpose(0, 1)

    check_error(layer.attend(q[12:], cache, step).cpu(), plain(torch.float64), plain(q.dtype))


@everywhere
@pytest.mark.parametrize("rotated", [64, 0])
def test_a_latent_store_takes_only_the_tokens_that_have_slots(device, rotated):
    k, v = (normal(5, 1, dim, device=device) for dim in (512, rotated))
    one = torch.ones((), device=device)
    cache = Cache(k.new_zeros(3, 16, 512 + rotated), one, one)
    slots = torch.tensor([47, -1, 16], device=device)
    Layer(512 + rotated, 1.0, rank=512).store(k, v, cache, slots)
    wanted, whole = torch.zeros_like(cache.pages), torch.cat([k, v], -1)
    wanted[2, 15], wanted[1, 0] = whole[0, 0], whole[2, 0]
    check_equal(cache.pages, wanted)
