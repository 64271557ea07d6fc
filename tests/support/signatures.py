"""Holds a launch's arguments against those that its kernel is compiled for, without a GPU."""

import pkgutil

import torch
from cutlass import Float32, Int32, Int64

from cute_kernels.device.gmem import DTYPES
from cute_kernels.runtime.plans import dtype_name


def checking_load(launched):
    """A stand-in for `compiler.load`, whose kernels check their arguments and are listed."""

    def load(config, target):
        def kernel(*arguments):
            check(arguments, pkgutil.resolve_name(config.program)(config).arguments(), config.name)
            launched.append(config)

        return kernel

    return load


def check(given, fake, where):
    if isinstance(fake, tuple):
        assert isinstance(given, tuple) and len(given) == len(fake), where
        for i, pair in enumerate(zip(given, fake, strict=True)):
            check(*pair, f"{where}[{i}]")
    elif fake is None or isinstance(fake, Float32 | Int32 | Int64):
        assert type(given) is {Float32: float, Int32: int, Int64: int}.get(
            type(fake), type(None)
        ), where
    else:
        assert isinstance(given, torch.Tensor), where
        assert given.ndim == len(fake.shape), where
        assert DTYPES[dtype_name(given.dtype)] is fake.element_type, where
