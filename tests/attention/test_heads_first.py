"""SDPA's layout reaches the kernels with no view, and gives what the views would."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cute_kernels as ck
from tests.support.harness import check_equal, gradients, normal, on

sdpa = ck.scaled_dot_product_attention


def masks(batch, heads, q_len, k_len, device):
    visible = normal(batch, heads, q_len, k_len, device=device) > -1
    keys = visible[:, :1, :1]
    return {
        "none": None,
        "keys": keys,
        "shared keys": keys[:1],
        "expanded keys": keys.expand(-1, heads, q_len, -1),
        "strided keys": visible.mT.contiguous().mT[:, :1, :1],
        "rows": visible[:, :1],
        "expanded rows": visible[:, :1].expand(-1, heads, -1, -1),
        "all": visible,
        "bias": normal(1, heads, q_len, k_len, device=device),
    }


def directly(q, k, v, mask):
    return sdpa(q, k, v, mask, enable_gqa=True)


def by_views(q, k, v, mask):
    """A mode makes the call take the ops."""
    with FlopCounterMode(display=False):
        return directly(q, k, v, mask)


@on("mock", "native", "sm_80")
@pytest.mark.parametrize("q_len, k_len, dim", [(70, 200, 64), (2, 600, 64), (33, 33, 20)])
def test_it_gives_what_the_ops_give(device, q_len, k_len, dim):
    q = normal(2, q_len, 4, dim, device=device).transpose(1, 2)
    k, v = normal(2, 2, 2, k_len, dim, device=device)
    dout = normal(2, 4, q_len, dim, device=device)

    def results(function, mask):
        return function(q, k, v, mask), *gradients(
            lambda *x: [function(*x, mask)], (q, k, v), [dout]
        )

    for name, mask in masks(2, 4, q_len, k_len, device).items():
        found, expected = (results(f, mask) for f in (directly, by_views))
        for x, y in zip(found, expected, strict=True):
            assert x.stride() == y.stride(), name
            # Padding may take other tiles than a packed mask, and dQ is summed in any order.
            torch.testing.assert_close(x, y, atol=0.01 * y.abs().max().item(), rtol=0, msg=name)


def test_autograd_records_one_node_and_the_result_is_no_view(launches):
    q = normal(2, 4, 9, 16, device="cpu").requires_grad_()
    for mask in masks(2, 4, 9, 9, "cpu").values():
        out = sdpa(q, q, q, mask)
        assert out._base is None
        assert {node.name() for node, _ in out.grad_fn.next_functions if node} == {
            "torch::autograd::AccumulateGrad"
        }


def test_a_mask_of_keys_is_not_packed(launches):
    q = normal(2, 4, 9, 16, device="cpu")
    for name, mask in masks(2, 4, 9, 9, "cpu").items():
        sdpa(q, q, q, mask)
        assert (launches[-1].config.options.kv_valid is not type(None)) == name.endswith("keys")


def test_a_backward_that_is_observed_takes_the_op(launches):
    q = normal(2, 4, 9, 16, device="cpu").requires_grad_()
    out = sdpa(q, q, q)
    (plain,) = torch.autograd.grad(out, q, out.detach(), retain_graph=True)
    with FlopCounterMode(display=False):
        check_equal(torch.autograd.grad(out, q, out.detach(), retain_graph=True)[0], plain)
    (recorded,) = torch.autograd.grad(out, q, out.detach(), create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        recorded.sum().backward()
