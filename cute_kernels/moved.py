"""The paths under which a release's pickles name what has moved since."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

# A pickled model may hold a public function as an attribute.
_FUNCTIONS = ["attention.kvcache", "attention.merge", "attention.packing", "gemm"]
_FUNCTIONS += ["gemm.grouped", "gemm.int4", "gemm.quantize", "gemm.scaled"]
# An operator's pickle held its kernels' configs. It drops them as it loads, and finds them anew.
_CONFIGS = ["attention.config", "attention.extras", "attention.block_mask.config"]
_CONFIGS += ["attention.decode.config", "gemm.config", "gemm.quantization", "gemm.pointwise.config"]


class _Dropped:
    pass


class _Functions(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return pkgutil.resolve_name(f"cute_kernels:{name}")


class _Configs(ModuleType):
    def __getattr__(self, name: str) -> type:
        if not name[0].isupper():
            raise AttributeError(name)
        return _Dropped


def register() -> None:
    modules = [_Functions(f"cute_kernels.{name}.api") for name in _FUNCTIONS]
    for module in (*modules, *[_Configs(f"cute_kernels.{name}") for name in _CONFIGS]):
        sys.modules.setdefault(module.__name__, module)
