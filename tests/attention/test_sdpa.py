"""`scaled_dot_product_attention` against PyTorch's own."""

import math
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import cute_kernels as ck
from tests.support.harness import check_equal, check_error, gradients, normal, on
from tests.support.option_harness import pattern

Q_LEN, K_LEN, DIM = 150, 270, 64

# The leading dimensions of q, of k and v, and the mask's shape; then the other arguments.
CALLS = {
    "plain": ((2, 4), (2, 4), None, {}),
    "top-left causal": ((2, 4), (2, 4), None, {"is_causal": True, "scale": 0.2}),
    "grouped heads": ((2, 4), (2, 2), (2, 4, Q_LEN, K_LEN), {"enable_gqa": True}),
    "key padding": ((2, 4), (2, 4), (2, 1, 1, K_LEN), {}),
    "2-D mask": ((2, 4), (2, 4), (Q_LEN, K_LEN), {}),
    "3-D": ((3,), (3,), (3, Q_LEN, K_LEN), {}),
    "2-D": ((), (), (Q_LEN, K_LEN), {}),
    "5-D": ((2, 2, 2), (2, 2, 2), (2, 1, 1, Q_LEN, K_LEN), {}),
    "one KV head broadcast": ((2, 4), (2, 1), None, {}),
}
CASES = [
    (name, kind)
    for name, call in CALLS.items()
    for kind in (["bool", "float"] if call[2] else ["no mask"])
]


def unfused(q, k, v, mask=None, **options):
    """PyTorch's math backend, kept at its inputs' precision."""
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return torch_sdpa(q, k, v, mask, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)


@on("cpu", "mock", "native")
@pytest.mark.parametrize("name, kind", CASES)
@pytest.mark.full_except(device="mock")
def test_as_torch(device, name, kind):
    q_dims, kv_dims, mask_shape, options = CALLS[name]
    q, dout = normal(2, *q_dims, Q_LEN, DIM, device=device)
    inputs, masks = [q, *normal(2, *kv_dims, K_LEN, DIM, device=device)], []
    if mask_shape:
        seen = pattern("blocks", (1, math.prod(mask_shape[:-2]), *mask_shape[-2:]))
        seen = seen.reshape(mask_shape).to(device)
        if kind == "bool":
            masks.append(seen)
        else:
            inputs.append(normal(*mask_shape, device=device).where(seen, -math.inf))

    def results(fn, dtype):
        def call(*tensors):
            return (fn(*tensors, *masks, **options),)

        cast = [t.to(dtype) for t in inputs]
        return *call(*cast), *gradients(call, cast, [dout.to(dtype)])

    actual = results(ck.scaled_dot_product_attention, q.dtype)
    exact, baseline = results(unfused, torch.float64), results(unfused, q.dtype)
    labels = ["out", "dq", "dk", "dv", "dmask"][: len(actual)]
    for label, *tensors in zip(labels, actual, exact, baseline, strict=True):
        try:
            check_error(*tensors)
        except AssertionError as error:
            raise AssertionError(f"{label}: {error}") from None


@on("cpu", "mock", "native")
def test_positional_arguments_and_dropout(device):
    q, k, v = normal(3, 2, 4, Q_LEN, DIM, device=device)
    ours = partial(ck.flash_attention, causal="top_left", dropout_p=0.25)
    torch.manual_seed(1)
    expected = ours(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)
    torch.manual_seed(1)
    check_equal(ck.scaled_dot_product_attention(q, k, v, None, 0.25, True), expected)
