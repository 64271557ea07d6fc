"""Attention's two products as plain `ck.matmul` calls, through the GEMM harness."""

import pytest

from tests.harness import MatmulCase, check_matmul, matmul

pytestmark = [
    pytest.mark.parametrize("bshd", [True, False], ids=["bshd", "bhsd"]),
    pytest.mark.parametrize("q_len, k_len, dim", [(7, 9, 16), (67, 131, 64), (129, 77, 40)]),
]


def test_q_times_k_transposed(device, bshd, q_len, k_len, dim):
    check_matmul(matmul, MatmulCase(q_len, k_len, dim, "nt", batch=(2, 7), bshd=bshd), device)


def test_p_times_v(device, bshd, q_len, k_len, dim):
    def with_contiguous_p(p, v, out):
        matmul(p.contiguous(), v, out)  # as softmax returns it: an odd pitch

    for fn in matmul, with_contiguous_p:
        check_matmul(fn, MatmulCase(q_len, dim, k_len, "nn", batch=(2, 7), bshd=bshd), device)
