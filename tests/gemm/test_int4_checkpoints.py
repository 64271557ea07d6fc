"""`Int4Weight.from_checkpoint`, and weights whose columns are reordered."""

import io
import re
import zlib

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import check_equal, integers, on

FORMATS = "awq", "gptq", "gptq_v2", "compressed-tensors"
load = ck.Int4Weight.from_checkpoint


def layer(n=32, k=256, size=64, shuffled=False):
    """Codes, scales, zero points and each column's group, from no generator."""

    def spread(count, *shape):
        places = torch.arange(torch.Size(shape).numel()).view(shape)
        return (places * 7919 + places**2 // 13) % count

    groups, index = -(-k // size), torch.arange(k) // size
    index = index[torch.arange(k) * 37 % k] if shuffled else index
    return (
        spread(16, n, k),
        (spread(3, n, groups) - 2.0).exp2().half(),
        spread(16, n, groups),
        index,
    )


def meaning(codes, scale, zero, index):
    return ((codes - zero[:, index]) * scale[:, index]).float()


def words(x, columns=range(8)):
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(x[..., column] << 4 * i for i, column in enumerate(columns)).int()


def published(format, codes, scale, zero, index):
    if format == "awq":
        qweight, qzeros = (words(x.T, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zero))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}
    if format == "compressed-tensors":
        state = {"weight_packed": words(codes), "weight_zero_point": words(zero.T).T}
        return state | {"weight_scale": scale, "weight_shape": torch.tensor(codes.shape)}
    qzeros = words(zero.T) - 0x1111_1111 * (format == "gptq")
    return {"qweight": words(codes).T, "qzeros": qzeros, "scales": scale.T, "g_idx": index.int()}


def checksum(state):
    names = sorted(name for name in state if re.match("q|weight_(packed|zero)", name))
    return zlib.crc32(repr([state[name].tolist() for name in names]).encode())


# Of the words that AutoAWQ 0.2.9, GPTQModel 7.7.0 and compressed-tensors 0.21.0 make of `layer()`.
CHECKSUMS = dict(zip(FORMATS, (1193137095, 2466250315, 4099066494, 2886383624), strict=True))


@pytest.mark.parametrize("format", FORMATS)
def test_each_librarys_own_words(format):
    state = published(format, *layer())
    assert checksum(state) == CHECKSUMS[format]
    for prefix in "mlp.up", "mlp.up.":
        weight = load({f"mlp.up.{name}": x for name, x in state.items()}, prefix, format=format)
        check_equal(weight.dequantize(torch.float32), meaning(*layer()))
        assert weight.header.tolist() == [1, 32, 256, 64] and weight.order is None


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("k, size", [(96, 32), (192, 96), (384, 192), (512, 256), (200, 200)])
def test_group_sizes(format, k, size):
    parts = layer(24, k, size)
    weight = load(published(format, *parts), "", format=format)
    check_equal(weight.dequantize(torch.float32), meaning(*parts))


def test_the_forms_of_compressed_tensors():
    codes, scale, zero, index = parts = layer(13, 100, 100)
    state, name = published("compressed-tensors", *parts), "weight_zero_point"
    unused = {"weight_g_idx": torch.full((100,), -1)}
    for own, zeros in (state[name], zero), ((zero - 8).char(), zero), (None, 0 * zero + 8):
        weight = load(state | unused | {name: own}, "", format="compressed-tensors")
        check_equal(weight.dequantize(torch.float32), meaning(codes, scale, zeros, index))


@on("cpu", "native")
@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
def test_reordered_columns(device, format):
    parts = layer(k=200, shuffled=True)
    state = published(format, *parts) | {"weight_g_idx": parts[3]}
    weight = load({name: x.to(device) for name, x in state.items()}, "", format=format)
    matrix, x = meaning(*parts).to(device), integers(3, 5, 200, device=device).requires_grad_()
    check_equal(weight.dequantize(torch.float32), matrix)
    check_equal(y := ck.linear(x, weight), (x.float() @ matrix.T).to(x.dtype))
    y.backward(dy := integers(*y.shape, device=device))
    check_equal(x.grad, (dy.float() @ matrix).to(x.dtype))
    with pytest.raises(ValueError, match=r"x has shape \(201,\)"):
        ck.linear(x.new_zeros(201), weight)


def test_an_order_is_saved_and_loaded():
    plain, ordered = (
        load(published("gptq", *layer(shuffled=x)), "", format="gptq") for x in (0, 1)
    )
    assert list(plain.state_dict()) == ["words", "header"] and ordered.header[0] == 2
    target = ck.Int4Weight(*plain.sizes)
    for weight in ordered, plain:
        torch.save(weight.state_dict(), file := io.BytesIO())
        target.load_state_dict(state := torch.load(io.BytesIO(file.getvalue())))
        for loaded in target, ck.Int4Weight.from_state_dict(state):
            check_equal(loaded.dequantize(), weight.dequantize())
    for order, message in (None, "only version 2 has order"), (ordered.order // 2, "each number"):
        with pytest.raises(ValueError, match=message):
            ck.Int4Weight.from_state_dict(ordered.state_dict() | {"order": order})


@pytest.mark.parametrize("format", FORMATS)
def test_a_wrong_tensor_is_named(format):
    state = {f"fc.{name}": x for name, x in published(format, *layer()).items()}
    for name, x in state.items():
        wrongs = [x[None], x.int() if x.is_floating_point() else x.float(), x[:0]]
        for wrong in wrongs + [None] * (not re.search("g_idx|zero_point", name)):
            with pytest.raises((TypeError, ValueError), match=name):
                load(state | {name: wrong}, "fc", format=format)


def test_groups_that_cannot_be_packed():
    uneven = published("gptq", *layer()) | {"g_idx": torch.arange(256) // 100}
    for state, format, message in [
        (uneven, "gptq", "g_idx must give each of the 4 groups"),
        (published("awq", *layer(size=16)), "awq", "scales is for groups of 16"),
        (published("awq", *layer(k=160)), "awq", "scales has 3 groups"),
        ({}, "marlin", "format is 'marlin'"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(state, "", format=format)
