"""Both forms of attention over a sharded sequence equal one process, or fail on every rank."""

import math
from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cute_kernels as ck
from cute_kernels.integrations.distributed import (
    all_to_all_attention,
    ring_attention,
    shard_sequence,
    unshard_sequence,
)
from tests.integrations.distributed.dtensors import R, normal, placed
from tests.integrations.distributed.world import collectives, mesh, on_every_rank, with_ranks
from tests.support import mock_kernels
from tests.support.option_harness import Case, Expected, padding, run

LENGTH = 24
FORMS = pytest.mark.parametrize("form", [ring_attention, all_to_all_attention], ids=["ring", "a2a"])
LAYOUTS = pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
BY_TOKEN = "q_valid", "kv_valid", "segment_ids"
# The LSE is fp32 even for fp64 inputs, and the ring's weights come from it.
check_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def qkv(heads=4, kv_heads=2, batch=3, q_len=LENGTH, k_len=LENGTH):
    keys = batch, k_len, kv_heads
    return normal(batch, q_len, heads, 4), normal(*keys, 4), normal(*keys, 3)


def check(form, inputs, layout="zigzag", group=None, **options):
    """The output, the LSE, and the gradients through both."""
    shard = partial(shard_sequence, group=group, layout=layout)
    own = {name: shard(x) if name in BY_TOKEN else x for name, x in options.items()}
    leaves = [shard(x.detach()).requires_grad_() for x in inputs]
    actual = form(*leaves, group=group, layout=layout, return_lse=True, **own)
    out, lse = ck.flash_attention(*inputs, return_lse=True, **options)
    check_close(actual, (shard(out), shard(lse, dim=2)))

    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    sinks = [options["sinks"]] if "sinks" in options else []
    wanted = torch.autograd.grad((out, lse), [*inputs, *sinks], (dout, dlse))
    found = torch.autograd.grad(actual, [*leaves, *sinks], (shard(dout), shard(dlse, dim=2)))
    for dsinks in found[3:]:
        dist.all_reduce(dsinks, group=group)
    check_close(found, (*map(shard, wanted[:3]), *wanted[3:]))


@with_ranks(2, 4)
@FORMS
@LAYOUTS
@pytest.mark.parametrize("causal", [False, True])
@on_every_rank
def test_equals_one_process(world, form, layout, causal):
    for heads in (4, 4), (8, 4), (8, 2), (4, 1), (12, 3):
        check(form, qkv(*heads), layout, causal=causal)
    check(form, qkv(), layout, causal=causal, scale=-0.7, softcap=1.5, deterministic=True)
    for style in "right", "left", "holes":
        q_valid, kv_valid = padding(style, 3, LENGTH), padding(style, 3, LENGTH)
        inputs = [
            x.detach().masked_fill(~valid[..., None, None], math.nan).requires_grad_()
            for x, valid in zip(qkv(), (q_valid, kv_valid, kv_valid), strict=True)
        ]
        check(form, inputs, layout, causal=causal, q_valid=q_valid, kv_valid=kv_valid.int())
    check(form, qkv(), layout, causal=causal, kv_valid=padding("left", 1, LENGTH))


@with_ranks(2, 3, 4)
@FORMS
@on_every_rank
def test_odd_sizes(world, form):
    check(form, qkv(12, 2, q_len=2 * world, k_len=2 * world), causal=True)
    check(form, qkv(12, 2, q_len=world, k_len=5 * world), "contiguous")
    check(form, qkv(12, 2, batch=0), causal=True)
    check(form, qkv(12, 2, q_len=0, k_len=0), causal=True)
    check(form, qkv(12, 2, k_len=0))


@with_ranks(4)
@FORMS
@on_every_rank
def test_subgroups(world, form):
    for axis in "outer", "inner":
        check(form, qkv(), group=mesh(2, 2).get_group(axis), causal=True)
    check(form, qkv(), group=mesh(4, 1).get_group("inner"), causal=True)


@with_ranks(2, 4)
@LAYOUTS
@on_every_rank
def test_options_of_all_to_all(world, layout):
    ids = torch.randint(3, (3, LENGTH)).sort().values.short()
    options = {"segment_ids": ids, "alibi_slopes": torch.rand(3, 4), "sinks": normal(4)}
    check(all_to_all_attention, qkv(), layout, causal=True, window=(5, None), **options)
    check(all_to_all_attention, qkv(q_len=8), layout, causal="top_left", alibi_slopes=torch.rand(4))


@with_ranks(4)
@on_every_rank
def test_dropout_differs_between_heads(world):
    zeros, one_hot = torch.zeros(1, 16, 4, 16), torch.eye(16)[None, :, None].expand(1, 16, 4, 16)
    out = all_to_all_attention(*map(shard_sequence, (zeros, zeros, one_hot)), dropout_p=0.5)
    kept = unshard_sequence(out)
    assert kept.unique().tolist() == [0, 2 / 16]
    assert not any(a.equal(b) for a, b in combinations(kept.unbind(2), 2))


@with_ranks(2, 4)
@FORMS
@on_every_rank
def test_planned_as_for_a_gpu(world, form):
    """Unlike the reference, the kernels' backward reads the output and the LSE that it is given."""

    def attend(q, k, v, q_valid, kv_valid, **options):
        masks = {"q_valid": shard_sequence(q_valid), "kv_valid": shard_sequence(kv_valid)}
        return form(*map(shard_sequence, (q, k, v)), return_lse=True, **masks, **options)

    problem = Case("padding", q_len=64, batch=3, causal=True, padding="holes").draw("cpu")
    incoming = {"dout": shard_sequence(problem.dout), "dlse": shard_sequence(problem.dlse, dim=2)}
    with mock_kernels.installed():
        results = run(replace(problem, **incoming), attend)
    for name in "dq", "dk", "dv":  # zeros outside this rank's tokens
        dist.all_reduce(results[name])
    results["out"], results["lse"] = map(unshard_sequence, (results["out"], results["lse"].mT))
    Expected(problem).check(results | {"lse": results["lse"].mT})


@with_ranks(2)
@FORMS
@on_every_rank
def test_inside_a_model(world, form):
    inputs = [shard_sequence(x.detach()).float().requires_grad_() for x in qkv()]
    attend = partial(form, causal=True, window=None, dropout_p=0)
    expected = torch.autograd.grad(attend(*inputs).sum(), inputs)
    for wrapped in (
        partial(checkpoint, attend, use_reentrant=False),
        torch.compile(lambda *inputs: attend(*inputs) + 1, backend="eager"),
        lambda *inputs: attend(*[x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]),
    ):
        check_close(torch.autograd.grad(wrapped(*inputs).sum(), inputs), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(*inputs).dtype == torch.bfloat16
    with torch.inference_mode():
        out = attend(*inputs)
    check_close(attend(*inputs).mul_(2), 2 * out)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq, *_ = torch.autograd.grad(attend(*inputs).sum(), inputs, create_graph=True)
        dq.sum().backward()


@with_ranks(2, 4)
@on_every_rank
def test_no_tensor_is_gathered(world):
    inputs = [shard_sequence(x.detach()).requires_grad_() for x in qkv()]
    with collectives():  # which does not count the ring's sends
        ring_attention(*inputs, causal=True, check_ranks=False).sum().backward()
    with collectives(all_to_all=8):
        all_to_all_attention(*inputs, causal=True, check_ranks=False).sum().backward()


@with_ranks(2, 4)
@on_every_rank
def test_sharding_a_sequence(world):
    positions, rank = torch.arange(4 * world), dist.get_rank()
    last = 4 * world - 2 * rank
    assert shard_sequence(positions, dim=0).tolist() == [2 * rank, 2 * rank + 1, last - 2, last - 1]
    assert shard_sequence(positions, dim=0, layout="contiguous").equal(positions.chunk(world)[rank])
    for layout in "zigzag", "contiguous":
        for x, dim in (torch.randn(2, LENGTH, 3), 1), (torch.rand(2, 3, LENGTH) < 0.5, -1):
            where = {"dim": dim, "layout": layout}
            assert unshard_sequence(shard_sequence(x, **where), **where).equal(x)
    with pytest.raises(ValueError, match=f"pad it to a multiple of {2 * world}"):
        shard_sequence(torch.zeros(1, 3 * world))
    with pytest.raises(ValueError, match="dim is 1, but x has shape"):
        shard_sequence(positions)
    with pytest.raises(ValueError, match="x requires a gradient"):
        unshard_sequence(normal(1, 2))
    with pytest.raises(ValueError, match=r"x is \(1, 2\) .* but \(1, 4\) .* on rank 1"):
        unshard_sequence(torch.zeros(1, 4 if rank == 1 else 2))


def arguments(**changed):
    return dict(zip("qkv", qkv(12), strict=True)) | changed


@with_ranks(2, 4)
@FORMS
@on_every_rank
def test_ranks_that_disagree(world, form):
    is_odd = dist.get_rank() == world - 1
    for changed, fact in (
        (
            dict(zip("qkv", qkv(12, q_len=8), strict=True)),
            r"q is \(3, 24, 12, 4\).*\(3, 8, 12, 4\)",
        ),
        ({"v": normal(3, LENGTH, 2, 5)}, "v is"),
        ({name: x.float() for name, x in arguments().items()}, "q is .*float64.*float32"),
        ({"causal": True}, "causal is False .* but True"),
        ({"scale": 1}, "scale is None .* but 1.0"),
        ({"softcap": 3.0}, "softcap is"),
        ({"return_lse": True}, "return_lse is"),
        ({"layout": "contiguous"}, "layout is"),
        ({"kv_valid": torch.ones(3, LENGTH, dtype=torch.bool)}, "kv_valid is None"),
        ({name: x.detach() for name, x in arguments().items()}, "what needs a gradient is"),
    ):
        with pytest.raises(ValueError, match=f"{fact}.* on rank {world - 1}; all ranks must agree"):
            form(**arguments(**changed if is_odd else {}))
    with pytest.raises(ValueError, match="the function is"):
        (ring_attention if is_odd else all_to_all_attention)(**arguments())
    check(form, qkv())  # the group is still in step


@with_ranks(2, 4)
@FORMS
@on_every_rank
def test_one_invalid_rank(world, form):
    is_odd = dist.get_rank() == 1
    for changed, kind, cause in (
        ({"k": None}, TypeError, "k must be a torch.Tensor"),
        ({"k": normal(3, LENGTH, 2, 5)}, ValueError, "q and k must have the same head dim"),
        ({"q": placed(normal(3, LENGTH, 4, 4), mesh(), R)}, TypeError, "q is a DTensor"),
        ({"q_valid": torch.ones(3, 5).bool()}, ValueError, "q_valid has shape"),
        ({"scale": math.inf}, ValueError, "scale is inf"),
        ({"layout": "striped"}, ValueError, "layout is 'striped'"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"bias": normal(LENGTH)}, ValueError, "does not take bias"),
        ({"attn_mask": torch.ones(LENGTH).bool()}, ValueError, "does not take attn_mask"),
    ):
        error = (kind, cause) if is_odd else (ValueError, f"on rank 1 .* is invalid: .*{cause}")
        with pytest.raises(error[0], match=error[1]):
            form(**arguments(**changed if is_odd else {}))
    check(form, qkv())


@with_ranks(4)
@on_every_rank
def test_refusals(world):
    for name, value in (
        ("window", (3, 0)),
        ("dropout_p", 0.1),
        ("sinks", normal(4)),
        ("alibi_slopes", torch.rand(4)),
        ("segment_ids", torch.zeros(3, LENGTH).long()),
    ):
        with pytest.raises(ValueError, match=f"ring_attention does not take {name}"):
            ring_attention(*qkv(), **{name: value})
    with pytest.raises(ValueError, match="as many queries as keys"):
        ring_attention(*qkv(q_len=8), causal=True)
    for form in ring_attention, all_to_all_attention:
        with pytest.raises(ValueError, match="needs two equal chunks"):
            form(*qkv(q_len=5, k_len=5), causal=True)
    with pytest.raises(ValueError, match="6 heads, which 4 ranks cannot share"):
        all_to_all_attention(*qkv(6))
    first_two = dist.new_group([0, 1])
    if dist.get_rank() >= 2:
        with pytest.raises(ValueError, match="is not in the group"):
            ring_attention(*qkv(), group=first_two)
