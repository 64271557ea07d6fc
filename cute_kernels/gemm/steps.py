"""The products and small kernels inside a layer's op, each planned when its sizes first come up."""

from functools import partial
from typing import Any

from torch import Tensor

from cute_kernels.gemm import launch
from cute_kernels.gemm.launch import Product
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import is_shared, key_of, planned_once


def multiply(product: Product, out: Tensor, a: Tensor, b: Tensor, **others: Any) -> None:
    """As `launch.prepare` has them. A tuple among the `others` bears on no plan."""
    arguments = {"out": out, "a": a, "b": b, **others}
    values = [x for x in arguments.values() if not isinstance(x, tuple)]
    key = product, tuple(others), key_of(*values)
    planned_once(key, partial(_alike, product, arguments))(*arguments.values())


class Repeated:
    """`multiply` for calls whose tensors are all laid out alike. It makes no key."""

    def __init__(self, product: Product) -> None:
        self.product = product
        self.launch: Any = None

    def __call__(self, out: Tensor, a: Tensor, b: Tensor, **others: Any) -> None:
        if self.launch is None:
            self.launch = _alike(self.product, {"out": out, "a": a, "b": b, **others})
        self.launch(out, a, b, *others.values())


def _alike(product: Product, arguments: dict[str, Any]) -> Any:
    out, a, b, *others = arguments.values()
    tensors = [x for x in others if isinstance(x, Tensor)]
    numbers = [x for x in others if not isinstance(x, Tensor | tuple)]
    like = product, tuple(arguments), launch.likeness(a, b, out, *tensors), *numbers
    return planned_once(like, partial(launch.prepare, product, arguments), keeps=is_shared)


def kernel(gpu: Gpu, config: Any) -> Any:
    return planned_once((gpu, config), partial(compiler.load, config, gpu.target))
