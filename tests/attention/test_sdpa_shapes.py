"""`ck.scaled_dot_product_attention` reads shapes and masks as PyTorch's does."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import cute_kernels as ck

# The leading dimensions of query, key and value, a mask's shape, and `enable_gqa`.
SHAPES = [
    ((), (), (), (5, 7), False),
    ((3,), (3,), (3,), (3, 1, 7), False),
    ((4,), (2,), (2,), (5, 1), True),
    ((2, 4), (2, 4), (2, 4), (2, 1, 5, 7), False),
    ((2, 4), (2, 1), (1, 1), (4, 5, 7), False),
    ((1, 1), (2, 4), (4,), (7,), False),
    ((2, 4), (), (1, 4), (1, 1, 5, 7), False),
    ((2, 6), (2, 2), (2, 3), (2, 6, 5, 7), True),
    ((2, 6), (1, 1), (2, 3), (5, 7), True),
    ((2, 3, 4), (2, 3, 2), (2, 3, 2), (1, 1, 4, 5, 7), True),
    ((2, 3, 4), (2, 1, 4), (3, 4), (2, 1, 1, 5, 7), False),
    ((2, 3, 4), (2, 3, 4), (2, 3, 4), (3, 1, 5, 7), False),
    ((0, 4), (0, 4), (0, 4), (5, 7), False),
]


@pytest.mark.parametrize("module", [ck, ck.reference], ids=["ck", "reference"])
@pytest.mark.parametrize("kind", ["none", "causal", "bool", "float"])
@pytest.mark.parametrize("q_dims, k_dims, v_dims, mask_shape, gqa", SHAPES)
def test_values_and_gradients(module, kind, q_dims, k_dims, v_dims, mask_shape, gqa):
    torch.manual_seed(0)
    shapes = [(*q_dims, 5, 8), (*k_dims, 7, 8), (*v_dims, 7, 3)] + [mask_shape] * (kind == "float")
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    arguments = leaves + [torch.rand(mask_shape) < 0.6] * (kind == "bool")
    options = {"is_causal": kind == "causal", "enable_gqa": gqa}
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch_sdpa(*arguments, **options)
    actual = module.scaled_dot_product_attention(*arguments, **options)
    torch.testing.assert_close(actual, expected)
    if expected.numel():
        dout = torch.randn_like(expected)
        gradients = (torch.autograd.grad(out, leaves, dout) for out in (actual, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("module", [ck, ck.reference], ids=["ck", "reference"])
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_causal_bias_objects(module, make):
    q, k = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 7, 8)
    actual = module.scaled_dot_product_attention(q, k, k, make(5, 7))
    torch.testing.assert_close(actual, torch_sdpa(q, k, k, make(5, 7)))


def test_grouped_and_broadcast_inputs_are_not_copied(launches):
    q, k, v = (torch.zeros(shape).half() for shape in [(2, 4, 5, 8), (1, 2, 7, 8), (2, 1, 7, 8)])
    out = ck.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert launches[0].pointers[:4] == [t.data_ptr() for t in (q, k, v, out)]
    assert out.is_contiguous()
