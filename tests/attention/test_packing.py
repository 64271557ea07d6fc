"""`ck.pack`, `ck.unpack` and their gradients. One set of kernels serves every architecture."""

import math

import numpy as np
import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.kernels.config import MoveKernel, ScanKernel
from cute_kernels.runtime.compiler import build
from tests.support.harness import VIEWS, check_equal, normal, on, poison_free_memory

everywhere = on("cpu", "native")


def draw_valid(batch, seq, device):
    """With holes, and with an empty and a full sequence where there is room."""
    valid = torch.rand(batch, seq) < 0.6
    valid[1:2], valid[2:3] = False, True
    return valid.to(device)


def check(x, valid):
    """Against boolean indexing, which reads the number of tokens on the host."""
    values, keep = x.detach().cpu().resolve_neg(), valid.cpu().bool()
    total, spare = int(keep.sum()), int((~keep).sum())
    poison_free_memory(x.device, x.nbytes, x.nbytes, 8 * valid.numel())
    packed, cu_seqlens, indices = ck.pack(x, valid)
    check_equal(packed.cpu(), torch.cat([values[keep], values.new_zeros(spare, *x.shape[2:])]))
    assert cu_seqlens.dtype == torch.int32 and indices.dtype == torch.int64
    assert cu_seqlens.tolist() == [0, *keep.sum(1).cumsum(0).tolist()]
    assert indices.tolist() == keep.flatten().nonzero().flatten().tolist() + [-1] * spare

    packed[total:] = 1
    expected = values.new_zeros(x.shape)
    expected[keep] = values[keep]
    check_equal(ck.unpack(packed, indices, *valid.shape).cpu(), expected)


@everywhere
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (5, 37), (70, 1, 3), (3, 33, 2), (4, 9, 4), (4, 50, 3, 24), (3, 2, 4104), (7, 5003)],
)
def test_shapes(device, shape):
    check(normal(*shape, device=device), draw_valid(*shape[:2], device))


@everywhere
@pytest.mark.parametrize("shape", [(0, 5, 8), (3, 0, 8), (3, 5, 0)])
def test_size_zero(device, shape):
    check(normal(*shape, device=device), draw_valid(*shape[:2], device))


@everywhere
@pytest.mark.parametrize("value", [False, True])
def test_all_tokens_alike(device, value):
    check(normal(3, 40, 8, device=device), torch.tensor(value, device=device).expand(3, 40))


@everywhere
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.complex128])
def test_any_dtype(device, dtype):
    check(torch.randint(4, (4, 9, 3)).to(dtype).to(device), draw_valid(4, 9, device))


@everywhere
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_valid_as_strided_integers(device, dtype):
    check(normal(4, 9, 8, device=device), draw_valid(9, 5, device).to(dtype).T[1:])


@everywhere
@pytest.mark.parametrize("view", VIEWS)
def test_strides(device, view):
    check(VIEWS[view](normal(4, 9, 2, 8, device=device)), draw_valid(4, 9, device))


@everywhere
def test_nan_in_padding_reaches_nothing(device):
    valid = draw_valid(4, 19, device)
    padding = ~valid[..., None]
    x, dout = (normal(4, 19, 8, device=device).masked_fill(padding, math.nan) for _ in range(2))
    packed, _, indices = ck.pack(x.requires_grad_(), valid)
    packed.retain_grad()
    # The factor puts NaN in the unused rows, and in their gradient.
    out = ck.unpack(packed * torch.where(indices < 0, math.nan, 2.0)[:, None], indices, 4, 19)
    out.backward(dout.float())
    assert packed.isfinite().all() and packed.grad.isnan().any()
    check_equal(out, 2 * x.float().masked_fill(padding, 0))
    check_equal(x.grad, 2 * dout.masked_fill(padding, 0))


@everywhere
def test_first_and_second_derivatives(device):
    valid = draw_valid(3, 3, device)
    x = normal(3, 3, 2, dtype=torch.float64, device=device).requires_grad_()

    def square(x):
        packed, _, indices = ck.pack(x, valid)
        return ck.unpack(packed**2, indices, 3, 3)

    assert torch.autograd.gradcheck(square, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(square, x, fast_mode=True)
    (broadcast,) = torch.autograd.grad(ck.pack(x, valid)[0].sum(), x)
    check_equal(broadcast, valid[..., None].expand_as(x).double())


@everywhere
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_outside_the_batch_are_dropped(device, dtype):
    limits = torch.iinfo(dtype)
    places = [5, -1, 6, limits.min, 0, limits.max, limits.max // 2 + 2]
    indices = torch.tensor(places, dtype=dtype, device=device)
    packed = normal(7, 8, device=device).requires_grad_()
    out = ck.unpack(packed, indices, np.int64(2), np.int32(3))
    expected = torch.zeros_like(out)
    expected[1, 2], expected[0, 0] = packed[0], packed[4]
    check_equal(out, expected)
    out.sum().backward()
    assert packed.grad.tolist() == [[float(place in (0, 5))] * 8 for place in places]


@on("native")
def test_more_than_2_to_the_31_bytes(device, big_memory):
    x = torch.zeros(70_000, 2, 2**14, dtype=torch.uint8, device=device)
    x[-1] = torch.randint(256, x.shape[1:], device=device)
    valid = torch.ones(x.shape[:2], dtype=torch.bool, device=device)
    valid[0, 0] = False
    packed, cu_seqlens, indices = ck.pack(x, valid)
    check_equal(packed[-3:-1], x[-1])
    assert cu_seqlens[-2:].tolist() == [139_997, 139_999]
    check_equal(ck.unpack(packed, indices, *valid.shape)[-1], x[-1])


@on("native")
def test_graph_replays_on_new_lengths(device):
    x, valid = normal(4, 50, 8, device=device), draw_valid(4, 50, device)
    ck.pack(x, valid)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = ck.pack(x, valid)
    valid.logical_not_()
    graph.replay()
    check_equal(results, ck.reference.pack(x, valid))


X, VALID, INDICES = torch.zeros(2, 3, 4), torch.ones(2, 3).bool(), torch.arange(2)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (ck.pack, (X, None), TypeError, "valid must be a torch.Tensor"),
        (ck.pack, (X, VALID.float()), TypeError, "valid is torch.float32"),
        (ck.pack, (X, VALID.T), ValueError, r"x has shape \(2, 3, 4\) and valid \(3, 2\)"),
        (ck.pack, (X[0, 0], VALID[0]), ValueError, r"must be \(batch, seq, \.\.\.\)"),
        (ck.pack, (X, VALID.to("meta")), ValueError, "valid on meta"),
        (ck.unpack, (X, INDICES.float(), 2, 3), TypeError, "indices is torch.float32"),
        (ck.unpack, (X, INDICES[:1], 2, 3), ValueError, r"and indices \(1,\)"),
        (ck.unpack, (X, INDICES, 2.0, 3), TypeError, "batch must be an integer"),
        (ck.unpack, (X, INDICES, 2, -3), ValueError, "seqlen is -3"),
        (ck.unpack, (X, INDICES, 2**16, 2**16), ValueError, "too many"),
    ],
)
def test_bad_call(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_builds(target):
    """Needs no GPU."""
    assert build(ScanKernel("int64"), target).resources.spill_bytes == 0
    for config in MoveKernel(False, 16, "int64"), MoveKernel(True, 1, "int32"):
        built = build(config, target)
        assert built.resources.spill_bytes == 0
        assert ("st.global.v4" in built.ptx) == (config.piece_bytes == 16)
