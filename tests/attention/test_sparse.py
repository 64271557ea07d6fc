"""`flash_attention_kvcache` with `indices`. Every slot that no query names holds NaN."""

import math
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.max_logits import sparse_with_max_logits
from tests.support.harness import check_equal, check_error, on

LATENT = 576


@dataclass(frozen=True)
class Case:
    dim: int = 128
    heads: int = 8
    kv_heads: int = 2
    q_lens: tuple[int, ...] = (3, 0, 1, 9)
    lengths: tuple[int, ...] = (700, 5, 0, 90)
    count: int = 150  # of indices
    packed: bool = True
    page_size: int | None = 16


def draw(case):
    """The call, and for each token its sequence, or -1."""
    torch.manual_seed(0)
    owners = [i for i, n in enumerate(case.q_lens) for _ in range(n)] + [-1] * 2 * case.packed
    batch, size = len(case.lengths), case.page_size or max(case.lengths) + 1
    width = max(case.lengths) // size + 1
    table = torch.randperm(batch * width) if case.page_size else torch.arange(batch)
    table, reach = table.view(batch, width), torch.tensor([*case.lengths, 0])[owners, None]
    # Some are -1, some lie past the length, and some come twice.
    indices = (torch.rand(len(owners), case.count) * (1.1 * reach + 2)).int() - 1
    indices[0, -1] = 2**31 - 1
    indices[1] = -1
    caches = torch.full((2, batch * width, size, case.kv_heads, case.dim), math.nan).bfloat16()
    for owner, row, end in zip(owners, indices.long(), reach, strict=True):
        named = row[(row >= 0) & (row < end)]
        values = torch.randn(2, len(named), case.kv_heads, case.dim).bfloat16()
        caches[:, table[owner, named // size], named % size] = values
    call = {"q": torch.randn(len(owners), case.heads, case.dim).bfloat16(), "indices": indices}
    call |= {"caches": caches, "cache_seqlens": torch.tensor(case.lengths), "page_table": table}
    return call, owners


def sides(caches):
    return (caches[0], caches[0, ..., :512]) if caches.shape[-1] == LATENT else tuple(caches)


def unfused(case, call, owners, dtype):
    (k, v), outs, lses = sides(call["caches"]), [], []
    for q, row, owner in zip(call["q"], call["indices"].long(), owners, strict=True):
        named = row[(row >= 0) & (row < (*case.lengths, 0)[owner])]
        at = call["page_table"][owner, named // k.shape[1]], named % k.shape[1]
        groups = q.to(dtype).unflatten(0, (case.kv_heads, -1))
        scores = torch.einsum("hgd,khd->hgk", groups, k[at].to(dtype)) * case.dim**-0.5
        outs.append(torch.einsum("hgk,khd->hgd", scores.softmax(2), v[at].to(dtype)).flatten(0, 1))
        lses.append(scores.logsumexp(2).flatten())
    return torch.stack(outs), torch.stack(lses)


def attend(case, call, device):
    """The output, and the LSE as (tokens, heads)."""
    call = {name: x.to(device) for name, x in call.items()}
    call["k_cache"], call["v_cache"] = sides(call.pop("caches"))
    if not case.page_size:
        del call["page_table"]
    if case.packed:
        call["cu_seqlens_q"] = torch.tensor([0, *accumulate(case.q_lens)], device=device)
    else:
        call |= {x: call[x].unflatten(0, (len(case.q_lens), -1)) for x in ("q", "indices")}
    out, lse = ck.flash_attention_kvcache(**call, return_lse=True)
    return out.flatten(0, -3).cpu(), lse.mT.flatten(0, -2).cpu()


def check(case, device):
    call, owners = draw(case)
    (out, lse), (exact, exact_lse) = (
        attend(case, call, device),
        unfused(case, call, owners, torch.float64),
    )
    check_error(out, exact, unfused(case, call, owners, torch.bfloat16)[0])
    torch.testing.assert_close(lse, exact_lse.float(), rtol=1e-5, atol=1e-4)
    assert not out[exact_lse == -math.inf].any()
    check_equal(attend(case, call, device)[0], out)


@pytest.mark.memcheck
@on("cpu", "native", "sm_80")
@pytest.mark.parametrize("count", [1, 128, 150, 1500])
@pytest.mark.full_except(count=150)
def test_packed_tokens(device, count):
    check(Case(count=count), device)


@on("cpu", "native")
def test_a_contiguous_cache_with_a_batch_of_queries(device):
    check(Case(q_lens=(2,) * 4, heads=3, kv_heads=3, packed=False, page_size=None), device)


@on("cpu", "native", "sm_80", "sm_86")
@pytest.mark.parametrize("heads, count", [(5, 33), (128, 300), (16, 1000)])
@pytest.mark.full_except(heads=5)
def test_latent(device, heads, count):
    check(Case(LATENT, heads, 1, count=count, page_size=64), device)


@on("native")
@pytest.mark.parametrize("dim", [128, LATENT])
def test_more_tokens_than_sms(device, dim):
    check(Case(dim, 4, 1, q_lens=(400, 300), lengths=(500, 40), count=70), device)


@on("cpu", "native")
def test_new_tokens_can_be_named_and_no_index_gives_zeros(device):
    q, k, v = torch.randn(3, 2, 1, 2, 128, device=device).bfloat16()
    caches = torch.full((2, 2, 9, 2, 128), math.nan, device=device).bfloat16()
    indices = torch.tensor([[[-1, 4]], [[4, 5]]], device=device)
    check_equal(ck.flash_attention_kvcache(q, *caches, 4, k=k, v=v, indices=indices), v)
    assert not ck.flash_attention_kvcache(q, *caches, 5, indices=indices[..., :0]).any()


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"indices": torch.zeros(2, 1, 4)}, TypeError, "indices is torch.float32"),
        ({"indices": torch.zeros(2, 4).int()}, ValueError, r"indices has shape \(2, 4\)"),
        ({"window": (3, None)}, ValueError, "window is given with indices"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, "alibi_slopes is given with indices"),
        ({"tree_mask": torch.ones(2, 1, 1).bool()}, ValueError, "tree_mask is given with indices"),
    ],
)
def test_refusals(options, error, words):
    q, cache = torch.zeros(2, 1, 2, 8), torch.zeros(2, 9, 2, 8)
    with pytest.raises(error, match=words):
        ck.flash_attention_kvcache(
            q, cache, cache, 4, **{"indices": torch.zeros(2, 1, 4).int(), **options}
        )


@pytest.mark.memcheck
@on("cpu", "native", "sm_86")
@pytest.mark.parametrize("dim, scale", [(LATENT, 0.05), (LATENT, -0.05), (LATENT, 0), (128, 0.1)])
@pytest.mark.full_except(scale=-0.05)
def test_the_largest_score_of_each_row(device, dim, scale):
    """Rows with no key, with one whose score has either sign, and with splits."""
    q, kv = torch.randn(1, 3, 70, dim).bfloat16(), torch.randn(1, 90, 1, dim).bfloat16()
    indices = torch.randint(-5, 95, (1, 3, 700), dtype=torch.int32)
    indices[0, 0], indices[0, 1], indices[0, 1, 333] = -1, 90, 7
    named = (indices[0, :, :, None] == torch.arange(90)).any(1)
    scores = torch.einsum("qhd,kd->hqk", q[0].double(), kv[0, :, 0].double()) * scale
    q, kv, indices = (x.to(device) for x in (q, kv, indices))
    *_, largest = sparse_with_max_logits(q, kv, kv[..., :512], indices, scale)
    expected = scores.masked_fill(~named, -math.inf).amax(2)
    torch.testing.assert_close(largest[0].cpu(), expected.float(), rtol=1e-5, atol=1e-5)
