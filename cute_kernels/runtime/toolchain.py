"""The DSL's compiler: which build of it is loaded, and what of it can change a kernel.

The DSL comes in one build for each CUDA major version. What a build compiles runs with the drivers
of that version and of all later ones.
"""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

CUDA_VARIABLE = "CUTE_KERNELS_CUDA"
OLDEST_CUDA = 12

_COMPILER = "cutlass._mlir._mlir_libs._cutlass_ir"
# The DSL's variables that change no code: output, paths, its own cache, and what `builder` sets.
# Any other may, a new one too.
_HARMLESS = re.compile(
    r"CUTE_DSL_(LOG_.*|PRINT_.*|.*STACKTRACE|.*WARNINGS.*|JIT_TIME_PROFILING|KEEP.*"
    r"|.*CACH(E|ING).*|DUMP_DIR|LIBS|ARCH|ENABLE_TVM_FFI)"
)


@functools.cache
def load() -> Any:
    """The `cutlass` module. Whoever imports it first decides on the build, for the process.

    The DSL takes the newest that the driver runs, and without a driver the newest of all. But
    kernels are then built for some other machine, and only the oldest serves every one.
    """
    builds, wanted = _installed_builds(), os.environ.get(CUDA_VARIABLE)
    if wanted and wanted not in builds:
        raise ValueError(
            f"{CUDA_VARIABLE} is {wanted!r}, but the CuTe DSL is installed for CUDA "
            f"{' and '.join(builds)}; use one of those, or leave it unset"
        )
    if builds and not is_loaded() and (wanted or not has_driver()):
        _import_compiler(builds[wanted or min(builds)])
    return importlib.import_module("cutlass")


def is_loaded() -> bool:
    return _COMPILER in sys.modules


def _installed_builds() -> dict[str, Path]:
    package = importlib.util.find_spec("cutlass")
    if package is None or package.origin is None:
        return {}
    files = Path(package.origin).parent.glob("_mlir/_mlir_libs/_cutlass_ir.cu*.so")
    return {file.suffixes[0].removeprefix(".cu"): file for file in sorted(files)}


def _import_compiler(file: Path) -> None:
    """The DSL has no setting for this, but keeps a build that it finds loaded."""
    spec: Any = importlib.util.spec_from_file_location(_COMPILER, file)
    module = sys.modules[_COMPILER] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    package: Any = importlib.import_module(_COMPILER.rpartition(".")[0])
    package._cutlass_ir = module


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def usable_cudas() -> range:
    """The major versions whose kernels will do, starting with the loaded build's."""
    return range(load().CUDA_VERSION.major, OLDEST_CUDA - 1, -1)


def identity() -> tuple[object, ...]:
    """All but the CUDA version."""
    import tvm_ffi

    return load().__version__, tvm_ffi.__version__, settings(), platform.machine()


def settings() -> dict[str, str]:
    """The environment variables that may change a kernel, such as CUTE_DSL_LINEINFO."""
    names = [name for name in sorted(os.environ) if name.startswith("CUTE_DSL_")]
    return {name: os.environ[name] for name in names if not _HARMLESS.fullmatch(name)}
