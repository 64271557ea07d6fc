"""Models exported to ONNX with dynamic sizes, in onnxruntime against eager calls."""

import onnxruntime
import pytest
import torch
from torch.export import Dim

import cute_kernels as ck
from tests.support.harness import check_error, on

SIZES = (3, 20), (2, 150), (1, 1)


class Block(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.qkv = ck.nn.Linear(64, 8 * 16)
        self.up = ck.nn.Linear(64, 96, activation="swiglu")
        self.down = torch.nn.Parameter(torch.randn(48, 64) / 8)

    def forward(self, x, valid):
        q, k, v = self.qkv(x).unflatten(2, (8, 16)).split([4, 2, 2], dim=2)
        out, *others = self.attend(q, k, v, valid)
        return ck.matmul(self.up(out.flatten(2)), self.down, alpha=0.5, c=x), *others


def padded(q, k, v, valid):
    k = k.masked_fill(~valid[..., None, None], torch.nan)
    return (ck.flash_attention(q, k, v, causal=True, q_valid=valid, kv_valid=valid),)


def with_options(q, k, v, valid):
    heads, mask = q[0, 0, :, 0].detach(), valid[:, None, :, None] | valid[:, None, None, :]
    masks = {"window": (9, 3), "segment_ids": valid.cumsum(1) // 8, "kv_valid": valid.int()}
    scores = {"bias": k[:, None, None, :, 0, 0], "alibi_slopes": heads.abs(), "sinks": heads}
    masks["attn_mask"], scores["softcap"] = ck.prepare_mask(mask), 3
    return ck.flash_attention(q, k, v, scale=0.5, **masks, **scores, return_lse=True)


def merged_with_sdpa(q, k, v, valid):
    parts = [ck.flash_attention(q, x, v, return_lse=True) for x in (k, v)]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    sdpa = ck.scaled_dot_product_attention(q, k, v, valid[:, None, None], enable_gqa=True)
    return *ck.merge_attention(*zip(*parts, strict=True)), sdpa


def draw(batch, seq, dtype=torch.float32, device="cpu"):
    valid = torch.rand(batch, seq) < 0.7
    valid[1:2] = False
    return torch.randn(batch, seq, 64).to(device, dtype), valid.to(device)


def export(model, inputs):
    sizes = {0: Dim("batch"), 1: Dim("seq")}
    return torch.onnx.export(model.eval(), inputs, dynamic_shapes=(sizes, sizes), verbose=False)


def results(model, dtype=torch.float32, device="cpu"):
    """Yields the inputs and what onnxruntime makes of them, for each size."""
    program = export(model, draw(*SIZES[0], dtype, device))
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for size in SIZES:
        x, valid = draw(*size, dtype, device)
        outputs = session.run(None, {"x": x.cpu().numpy(), "valid": valid.cpu().numpy()})
        yield (x, valid), [torch.from_numpy(output).to(device) for output in outputs]


@pytest.mark.parametrize("attend", [padded, with_options, merged_with_sdpa])
@pytest.mark.full_except(attend=padded)
def test_onnxruntime_agrees(attend):
    torch.manual_seed(0)
    model = Block(attend)
    for inputs, actual in results(model):
        torch.testing.assert_close(actual, list(model(*inputs)))


@on("cpu", "native")
@pytest.mark.slow
@pytest.mark.full
def test_a_half_precision_model(device):
    torch.manual_seed(0)
    model, exact = (Block(padded).half().to(device), Block(padded).double())
    exact.load_state_dict(model.state_dict())
    for (x, valid), (actual,) in results(model, torch.float16, device):
        assert actual.dtype == torch.float16
        (expected,), (eager,) = exact(x.double().cpu(), valid.cpu()), model(x, valid)
        check_error(actual.cpu(), expected, eager.cpu())


def dropout(q, k, v, valid):
    return (ck.flash_attention(q, k, v, dropout_p=0.1),)


def varlen(q, k, v, valid):
    starts = valid.sum(1)
    return (ck.flash_attention_varlen(q[0], k[0], v[0], starts, starts).expand_as(q),)


def kvcache(q, k, v, valid):
    return (ck.flash_attention_kvcache(q.detach(), k.detach(), v.detach(), valid.sum(1)),)


MASK = ck.prepare_mask(torch.ones(1, 1, dtype=torch.bool))


def mask(q, k, v, valid):
    return (ck.flash_attention(q, k, v, attn_mask=MASK),)


@pytest.mark.parametrize("attend", [dropout, varlen, kvcache, mask])
@pytest.mark.full_except(attend=dropout)
def test_what_onnx_cannot_express_is_named(attend):
    message = f"(?i){attend.__name__} cannot be exported"
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export(Block(attend), draw(*SIZES[0]))
