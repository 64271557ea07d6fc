"""`flex_attention` and FlexAttention's `BlockMask`, against PyTorch's own."""

import inspect
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import cute_kernels as ck
from cute_kernels.attention.block_mask import evaluate
from cute_kernels.runtime import plans
from tests.support import functions
from tests.support.harness import check_equal, check_error, normal, on
from tests.support.option_harness import Case, Expected, run

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
BATCH, HEADS, LENGTH = 2, 8, 300


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def as_flex(q, k, v, score_mod=None, mask_mod=None, captured=None, size=128, **options):
    """`option_harness.attend`, by `flex_attention`."""
    score_mod = score_mod if captured is None else partial(score_mod, captured)
    shape = len(q), None, q.shape[1], k.shape[1]
    blocks = mask_mod and pytorch.create_block_mask(mask_mod, *shape, q.device, BLOCK_SIZE=size)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = ck.flex_attention(*heads_first, score_mod, blocks, None, True, True)
    return out.transpose(1, 2), lse


def problem_of(name, device):
    problem = Case("plain", LENGTH, heads=HEADS).draw(device)
    variant = functions.variant(name, BATCH, HEADS, LENGTH, device)
    return problem.having(
        **{key: x for key, x in variant._asdict().items() if x is not None}
    ), variant


@on("cpu", "native")
@pytest.mark.parametrize("name", functions.VARIANTS)
@pytest.mark.full_except(name=["relative"])
def test_variants_and_their_gradients(device, name):
    problem, _ = problem_of(name, device)
    Expected(problem).check(run(problem, as_flex))


@on("cpu", "native")
@pytest.mark.parametrize("name", functions.VARIANTS)
@pytest.mark.full
def test_variants_equal_pytorchs(device, name):
    problem, (own, mask_mod, table) = problem_of(name, device)
    score_mod = own if table is None else lambda s, b, h, i, j: own(table, s, b, h, i, j)
    blocks = mask_mod and pytorch.create_block_mask(mask_mod, BATCH, None, LENGTH, LENGTH, device)
    inputs = [x.transpose(1, 2).contiguous() for x in (problem.q, problem.k, problem.v)]
    options = {"score_mod": score_mod, "block_mask": blocks, "enable_gqa": True}
    torch.compiler.reset()
    exact = pytorch.flex_attention(*[x.float() for x in inputs], **options).double()
    baseline = pytorch.flex_attention(*inputs, **options)
    check_error(ck.flex_attention(*inputs, **options), exact, baseline)
    check_error(ck.reference.flex_attention(*inputs, **options), exact, baseline)


@pytest.fixture(params=["shared", "in_each_head"])
def either_way(request, monkeypatch):
    """Of evaluating a mask."""
    monkeypatch.setattr(evaluate, "MIN_SHARERS", 1 if request.param == "shared" else 2**30)
    plans.PLANS.clear()
    yield
    plans.PLANS.clear()


def random_blocks(size, batch, heads, lengths, device):
    """Lists that disagree with their function, in any order, with junk past their counts."""
    rows, cols = (-(-n // side) for n, side in zip(lengths, size, strict=True))
    states, lists = torch.randint(3, (batch, heads, rows, cols)), []
    for state in 1, 2:
        order = (torch.rand(states.shape) + (states != state)).argsort(3)
        lists += [(states == state).sum(3).int().to(device), order.int().to(device)]
    blocks = pytorch.BlockMask.from_kv_blocks(*lists, size, causal, lengths)
    i, j = torch.arange(lengths[0])[:, None], torch.arange(lengths[1])
    state = states[:, :, i // size[0], j // size[1]]
    return blocks, ((state == 2) | ((state == 1) & (i >= j))).to(device)


@on("cpu", "native")
@pytest.mark.parametrize(("size", "batch", "heads"), [((50, 24), 2, 2), ((256, 128), 1, 1)])
def test_the_lists_decide_at_any_block_size(device, either_way, size, batch, heads):
    problem = Case("plain", 290, 333, heads=2, kv_heads=1).draw(device)
    blocks, dense = random_blocks(size, batch, heads, (290, 333), device)
    expected = Expected(problem.having(attn_mask=dense))
    expected.check(run(problem, attn_mask=blocks))
    if device == "cpu":
        expected.check(run(problem, attn_mask=blocks, library=ck.reference))


@on("cpu", "native", "sm_80")
@pytest.mark.parametrize("lengths", [(290, 333), (1, 130), (70, 1)])
@pytest.mark.memcheck
def test_prepare_mask_packs_a_block_mask(device, lengths):
    blocks, dense = random_blocks((50, 24), 2, 2, lengths, device)
    found, expected = ck.prepare_mask(blocks), ck.prepare_mask(dense)
    assert found.shape == expected.shape
    check_equal([found.bits, found.cells], [expected.bits, expected.cells])


def test_a_block_mask_intersects_with_the_other_masks():
    problem = Case("plain", 70, heads=2).draw("cpu").having(window=(30, None))
    problem = problem.having(mask_mod=lambda b, h, i, j: (i + j) % 2 == h)
    blocks, dense = random_blocks((16, 16), 2, 1, (70, 70), "cpu")
    Expected(problem.having(attn_mask=dense)).check(run(problem, attn_mask=blocks))


def test_masks_without_full_lists_and_joined_functions():
    q = normal(1, 2, 64, 16, device="cpu")
    counts, order = torch.tensor([1, 2]), torch.tensor([[0, 0], [1, 0]])
    both = pytorch.and_masks(causal, pytorch.or_masks(lambda b, h, i, j: i - j < 9, causal))
    blocks = pytorch.BlockMask.from_kv_blocks(counts, order, BLOCK_SIZE=32, mask_mod=both)
    expected = ck.scaled_dot_product_attention(q, q, q, is_causal=True)
    check_equal(ck.flex_attention(q, q, q, block_mask=blocks), expected)


def test_the_signature_is_pytorchs():
    def outline(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert outline(ck.flex_attention) == outline(ck.reference.flex_attention)
    assert outline(ck.flex_attention) == outline(pytorch.flex_attention)


def test_one_batch_of_keys_and_the_requested_lse():
    q, k = normal(3, 2, 9, 16, device="cpu"), normal(1, 2, 20, 16, device="cpu")
    expected = ck.flex_attention(q, *[k.repeat(3, 1, 1, 1)] * 2, return_lse=True)
    out, aux = ck.flex_attention(q, k, k, return_aux=pytorch.AuxRequest(lse=True))
    check_equal([out, aux.lse], expected)
    assert ck.flex_attention(q, k, k, return_aux=pytorch.AuxRequest())[1] == (None, None)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be a torch.Tensor"),
        ({"query": torch.zeros(2, 4, 9, 8)}, ValueError, "enable_gqa=True"),
        ({"block_mask": torch.ones(9, 9)}, TypeError, "block_mask must be FlexAttention's"),
        ({"block_mask": (1, 1, 9, 10)}, ValueError, r"block_mask was made for .* \(1, 1, 9, 10\)"),
        ({"block_mask": (3, 1, 9, 9)}, ValueError, r"must be \(2, 2, 9, 9\)"),
        ({"return_aux": pytorch.AuxRequest(max_scores=True)}, ValueError, "max_scores"),
        ({"return_aux": pytorch.AuxRequest(), "return_lse": True}, ValueError, "only one"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = dict.fromkeys(("query", "key", "value"), torch.zeros(2, 2, 9, 8)) | changes
    if type(shape := changes.get("block_mask")) is tuple:
        arguments["block_mask"] = random_blocks((8, 8), *shape[:2], shape[2:], "cpu")[0]
    with pytest.raises(error, match=message):
        ck.flex_attention(**arguments)
