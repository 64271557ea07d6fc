"""Attention's two products as plain `ck.matmul` calls, through the GEMM harness."""

import math

import pytest

import cute_kernels as ck
from tests.support.harness import (
    MatmulCase,
    blank,
    check_exact_product,
    check_guards,
    check_matmul,
    integers,
    matmul,
    on,
)

pytestmark = [
    pytest.mark.parametrize("bshd", [True, False], ids=["bshd", "bhsd"]),
    pytest.mark.parametrize(
        "q_len, k_len, dim",
        [(7, 9, 16), (67, 131, 64), (129, 77, 40), (7, 9, 3), (67, 131, 17), (129, 77, 33)],
    ),
]


def test_q_times_k_transposed(device, bshd, q_len, k_len, dim):
    check_matmul(matmul, MatmulCase(q_len, k_len, dim, "nt", batch=(2, 7), bshd=bshd), device)


def test_p_times_v(device, bshd, q_len, k_len, dim):
    def with_contiguous_p(p, v, out):
        matmul(p.contiguous(), v, out)  # as softmax returns it: an odd pitch

    for fn in matmul, with_contiguous_p:
        check_matmul(fn, MatmulCase(q_len, dim, k_len, "nn", batch=(2, 7), bshd=bshd), device)


@on("cpu", "mock", "native")
def test_both_products_with_no_padding(device, bshd, q_len, k_len, dim):
    """As a model holds them: with an odd head dim, no row but the first is aligned."""

    def heads(make, length):
        shape = (2, length, 7, dim) if bshd else (2, 7, length, dim)
        tensor = make(math.prod(shape)).view(shape)
        return tensor.transpose(1, 2) if bshd else tensor

    q, k, v = (heads(lambda n: integers(n, device=device), n) for n in (q_len, k_len, k_len))
    scores = ck.matmul(q, k.mT)
    check_exact_product(scores, q, k.mT)
    out = heads(lambda n: blank((n,), q.dtype, device), q_len)
    check_exact_product(ck.matmul(scores, v, out=out), scores, v)
    check_guards(out)
