"""Activation functions of one fp32 value."""

import math

from cutlass import Float32, cute

from cute_kernels.device import ptx


def sigmoid(x: Float32) -> Float32:
    return _logistic(x * -math.log2(math.e))


def _logistic(negated_power: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + ptx.exp2(negated_power))


def relu(x: Float32) -> Float32:
    return cute.arch.fmax(x, 0.0, nan=True)


def silu(x: Float32) -> Float32:
    return x * sigmoid(x)


def gelu(x: Float32) -> Float32:
    half = 0.5 * x
    return ptx.fma(half, cute.math.erf(x * math.sqrt(0.5)), half)


def gelu_tanh(x: Float32) -> Float32:
    """By `(1 + tanh(u)) / 2 = sigmoid(2u)`: the hardware's tanh has too few bits in the tail."""
    linear = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * _logistic(x * ptx.fma(x * x, Float32(0.044715 * linear), Float32(linear)))


FUNCTIONS = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}
