"""Hypothesis strategies for CPU tensors in any layout."""

import torch
from hypothesis import strategies as st

from tests.support.harness import blank, integers


def _rarely(usual, *others):
    return st.sampled_from([usual] * 3 * len(others) + list(others))


@st.composite
def outputs(draw, shape, dtype):
    """A view of a `blank`: permuted, padded, stepped or misaligned, and never self-overlapping."""
    dims = list(range(len(shape)))
    order = draw(st.one_of(st.just(dims), st.permutations(dims)))
    strides, stride = [0] * len(shape), draw(_rarely(1, 2, 8))
    for dim in reversed(order):
        strides[dim] = stride if shape[dim] != 1 else draw(st.integers(0, 9))
        stride *= shape[dim]
        stride += draw(st.sampled_from([0, 0, -stride % 8, -stride % 8, 1, 8]))
    memory = blank((stride + 1,), dtype, "cpu", guard=16, shift=draw(_rarely(0, 1, 4, 8)))
    return memory.as_strided(shape, strides)


@st.composite
def inputs(draw, shape, dtype=torch.bfloat16):
    """Small integers in such a view, which may also be broadcast or lazily negated."""
    stored = [draw(_rarely(size, 1)) for size in shape]
    view = draw(outputs(stored, dtype)).copy_(integers(*stored, dtype=dtype, device="cpu"))
    view = view.expand(shape)
    return torch._neg_view(view) if draw(st.integers(0, 15)) == 15 else view
