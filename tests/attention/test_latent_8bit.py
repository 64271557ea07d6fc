"""8-bit latent caches: with a scale for each token, for each 128 channels, or as records."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import plans
from tests.support import kvcache_harness as cached
from tests.support.harness import E4M3, check_equal, on

BF16, FP16 = torch.bfloat16, torch.float16
full = pytest.mark.full

# Queries and cached tokens. More blocks than stages, and ends on both sides of a team's 16 tokens.
STEP = (1, 214), (9, 60), (0, 20), (1, 0), (5, 0), (2, 47), (1, 31)
LATENT = cached.Case(576, 512, latent=True, heads=5, kv_heads=1, page_size=64, added=1)
PAGED = LATENT.mixing(*STEP, margins=(3, 5))


@on("cpu", "mock", "native", "sm_86")
@full
def test_a_scale_for_each_token(device):
    case = PAGED.having(cache_dtype=E4M3, scales="token")
    windowed = case.having(window=(33, None), unseen_nan=True, page_size=5)
    cached.check_cases(device, case, case.having(heads=80), windowed, case.having(scales="tensor"))


@on("mock", "native")
@full
def test_zero_points_in_fp16(device):
    case = PAGED.having(cache_dtype=torch.int8, scales="token", zeros=True, dtype=FP16)
    cached.check_cases(device, case)


@on("cpu", "native")
@full
@pytest.mark.parametrize("v_scale", [2.0**-20, 1e-3, 30.0])
def test_values_with_a_scale_of_their_own_in_fp16(device, v_scale):
    case = PAGED.having(cache_dtype=torch.int8, scales="tensor", zeros=True, dtype=FP16, added=0)
    call = case.draw() | {"v_scale": torch.tensor(v_scale)}
    placed = case.placed(call, device) | {"v_scale": call["v_scale"].to(device)}
    cached.check_results(*ck.flash_attention_kvcache(**placed, return_lse=True), call)


def quantized(latents, kind):
    """The arguments that store 16-bit `latents`, and the 16-bit numbers that they stand for."""
    width = 512 if kind == "records" else latents.shape[3]
    codes, scale, _ = ck.reference.quantize(latents[..., :width], E4M3, block=(1, 128))
    real = latents.clone()
    real[..., :width] = codes.to(real.dtype) * scale.to(real.dtype)[..., torch.arange(width) // 128]
    if kind == "blocks":
        return {"k_cache": codes, "k_scale": scale.contiguous()}, real
    fields = codes, scale, latents[..., 512:]
    raw = [x[..., None].contiguous().view(torch.uint8).flatten(3) for x in fields]
    return {"k_cache": torch.cat(raw, 3)}, real


def uneven(*shape, **kinds):
    """Each 128 channels of each token have a size of their own."""
    sizes = 0.25 + torch.rand(*shape[:-1], 5)[..., torch.arange(shape[-1]) // 128]
    return (torch.randn(shape) * sizes).to(**kinds)


def check_blocks(case, kind, device, **options):
    call = case.draw(uneven)
    v_dim, expected = call["v_cache"].shape[3], cached.appended(call)
    (before, _), (after, real) = (quantized(x["k_cache"], kind) for x in (call, expected))
    placed = case.placed(call | before | cached.values_in_keys(before, v_dim), device)
    options = {name: x.to(device) for name, x in options.items()}
    results = ck.flash_attention_kvcache(**placed, **options, return_lse=True)
    cached.check_cache(placed, after)
    return results, expected | {"k_cache": real, "v_cache": real[..., :v_dim]}


@pytest.mark.memcheck
@on("cpu", "native", "sm_86")
@pytest.mark.parametrize("kind", ["records", "blocks"])
def test_a_scale_for_each_128_channels(device, kind):
    for case in PAGED, PAGED.having(heads=80, page_size=5, pairs=272):
        results, expected = check_blocks(case, kind, device)
        cached.check_results(*results, expected)


@on("cpu", "native")
@full
@pytest.mark.parametrize("kind", ["records", "blocks"])
def test_a_misaligned_cache(device, kind):
    results, expected = check_blocks(PAGED.having(shift=1), kind, device)
    cached.check_results(*results, expected)


@on("cpu", "native")
@full
def test_narrower_blocks_in_fp16(device):
    case = LATENT.having(dim=288, v_dim=256, dtype=FP16, page_size=None, lengths=(130, 0, 31))
    results, expected = check_blocks(case, "blocks", device)
    cached.check_results(*results, expected)


@pytest.mark.memcheck
@on("cpu", "native")
def test_indices_name_records(device):
    """All of a sequence's keys in any order, among others that stand for none."""
    case = LATENT.having(lengths=(214, 0, 31), added=0)
    indices = torch.stack([torch.randperm(260) - 3 for _ in range(3)])[:, None]
    results, expected = check_blocks(case, "records", device, indices=indices)
    cached.check_results(*results, expected)


@on("native")
@full
def test_more_items_than_multiprocessors_repeat(device):
    case = PAGED.mixing(*[(1, 100 + 7 * i % 90) for i in range(300)], added=0)
    results, expected = check_blocks(case, "records", device)
    cached.check_results(*results, expected)
    check_equal(check_blocks(case, "records", device)[0], results)


@on("cpu")
@full
@pytest.mark.parametrize("kind", ["records", "blocks"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_an_append(device, kind, backend):
    def step(q, k, k_cache, k_scale=None):
        scales = {"k_scale": k_scale, "v_scale": k_scale}
        return ck.flash_attention_kvcache(q, k_cache, k_cache[..., :512], 3, k=k, **scales)

    torch.compiler.reset()
    q, k = torch.randn(2, 2, 1, 1, 576).bfloat16()
    ours, eager = (quantized(torch.ones(2, 9, 1, 576).bfloat16(), kind)[0] for _ in "ab")
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    check_equal(compiled(q, k, **ours), step(q, k, **eager))
    check_equal(*([cached.bits(x) for x in call.values()] for call in (ours, eager)))


RECORDS, CODES = torch.zeros(2, 9, 1, 656).byte(), torch.zeros(2, 9, 1, 576).to(E4M3)
SCALES = torch.ones(2, 9, 1, 5)


@pytest.mark.parametrize(
    "k_cache, v_cache, options, words",
    [
        (RECORDS[..., :576], RECORDS[..., :512], {}, "656 bytes for a head dim of 576"),
        (RECORDS, RECORDS[..., :256], {}, r"must be k_cache\[..., :512\]"),
        (RECORDS, RECORDS.clone()[..., :512], {}, r"must be k_cache\[..., :512\]"),
        (RECORDS, RECORDS[..., :512], {"v_scale": SCALES}, "v_scale is given"),
        (CODES, CODES.clone()[..., :512], {"k_scale": SCALES}, "unless the cache is latent"),
        (CODES, CODES[..., :512], {"k_scale": SCALES[..., :4]}, r"heads, 5\)"),
        (CODES, CODES[..., :512], {"k_scale": SCALES}, "v_scale must be the same tensor"),
        (CODES, CODES[..., :512], {"k_scale": SCALES, "v_scale": SCALES[..., :1]}, ":4"),
    ],
)
def test_refusals(k_cache, v_cache, options, words):
    with pytest.raises(ValueError, match=words):
        ck.flash_attention_kvcache(torch.zeros(2, 1, 2, 576).half(), k_cache, v_cache, 4, **options)


def test_a_known_call_with_a_copy_of_the_scales_is_refused():
    plans.PLANS.clear()
    call = torch.zeros(2, 1, 2, 576).half(), CODES, CODES[..., :512], 4
    ck.flash_attention_kvcache(*call, k_scale=SCALES, v_scale=SCALES)
    with pytest.raises(ValueError, match="v_scale must be the same tensor"):
        ck.flash_attention_kvcache(*call, k_scale=SCALES, v_scale=SCALES.clone())
