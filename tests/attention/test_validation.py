"""A bad `ck.flash_attention` call raises before any launch, and names the cause."""

import math

import pytest
import torch

import cute_kernels as ck
from tests.harness import AttentionCase, normal, on, unfused_attention


def t(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


def both(names, *shape):
    return dict.fromkeys(names, t(*shape))


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"k": None}, TypeError, "k must be a torch.Tensor"),
        ({"q": t(5, 4, 16)}, ValueError, "4 dimensions"),
        (both("kv", 1, 9, 2, 16), ValueError, "batch sizes"),
        ({"v": t(2, 8, 2, 16)}, ValueError, "same length and heads"),
        ({"v": t(2, 9, 4, 16)}, ValueError, "same length and heads"),
        (both("kv", 2, 9, 3, 16), ValueError, "3 heads of k and v must divide the 4"),
        (both("kv", 2, 9, 0, 16), ValueError, "0 heads of k and v must divide the 4"),
        ({"k": t(2, 9, 2, 32)}, ValueError, "same head dim"),
        (both("qk", 2, 9, 2, 257), ValueError, "at most 256, not 257"),
        ({"v": t(2, 9, 2, 264)}, ValueError, "at most 256, not 264"),
        ({"v": t(2, 9, 2, 16).half()}, TypeError, "v is torch.float16"),
        ({"k": t(2, 9, 2, 16, device="meta")}, ValueError, "k is on meta"),
        ({"causal": "bottom"}, ValueError, "causal is 'bottom'"),
        ({"causal": None}, ValueError, "causal is None"),
        ({"scale": math.nan}, ValueError, "finite"),
        ({"scale": -math.inf}, ValueError, "finite"),
        ({"scale": "0.5"}, TypeError, "scale is '0.5'"),
        ({"scale": torch.ones(2)}, TypeError, "0-d CPU tensor"),
        ({"scale": torch.ones((), device="meta")}, TypeError, "0-d CPU tensor"),
        ({"scale": torch.ones((), requires_grad=True)}, ValueError, "scale requires a gradient"),
    ],
)
def test_bad_call(launches, changes, error, message):
    good = {"q": t(2, 5, 4, 16), **both("kv", 2, 9, 2, 16)}
    ck.flash_attention(**good)  # its plan must not let the bad call through
    with pytest.raises(error, match=message):
        ck.flash_attention(**good | changes)
    assert len(launches) == 1


@on("native")
def test_bad_call_on_a_gpu(device):
    q = t(1, 8, 1, 64, device=device)
    with pytest.raises(TypeError, match=r"q is torch\.float32"):
        ck.flash_attention(q.float(), q.float(), q.float())
    with pytest.raises(TypeError, match="0-d CPU tensor"):
        ck.flash_attention(q, q, q, scale=torch.ones((), device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_also_takes_full_precision(dtype):
    q, k, v = AttentionCase(5, 9, dtype=dtype).draw(normal, "cpu")
    torch.testing.assert_close(ck.flash_attention(q, k, v), unfused_attention(q, k, v)[0])
