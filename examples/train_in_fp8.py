"""Train the small transformer with its linear layers in fp8 and in bf16, and compare the losses.

    python -m examples.train_in_fp8

The output layer stays in bf16, as is usual. Layers this small are faster in bf16.
"""

from functools import partial

import torch

import cute_kernels as ck
from examples.train_transformer import compare, train

TOLERANCE = 0.05  # the loss falls by about 0.3 in the steepest window


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    attention = partial(ck.flash_attention, causal=True)
    precisions = {"fp8": "fp8", "bf16": None}
    layers = {name: partial(ck.nn.Linear, precision=x) for name, x in precisions.items()}
    compare({name: train(attention, device, x) for name, x in layers.items()}, device, TOLERANCE)


if __name__ == "__main__":
    main()
