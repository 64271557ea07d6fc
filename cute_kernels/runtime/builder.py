"""One kernel's compile, in this process, and the key under which the disk cache keeps it.

The DSL is imported inside the functions, because it takes seconds and CPU users never need it.
"""

import functools
import hashlib
import inspect
import logging
import pickle
import pkgutil
import platform
import shlex
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from cute_kernels.runtime import cache, toolchain
from cute_kernels.runtime.resources import Resources, read_resources

log = logging.getLogger(__name__)

SYMBOL = "launch"
_PACKAGE = Path(__file__).parents[1]
# What every kernel may import beside its own `kernels` folder. `lint-imports` holds them to that.
_SHARED = ("device", "gemm/blocks", "runtime/builder.py")
# The LLVM processor and features that every machine of a type has.
_BASELINES = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}


class KernelConfig(Hashable, Protocol):
    """All that a kernel is compiled for: frozen, hashable, and with a repr that shows it all."""

    @property
    def program(self) -> str:
        """The "module:Class" to compile.

        Class(config) has `arguments()`, which gives fake tensors and scalars, and a
        `@cute.jit __call__` that takes those and a stream. At least one tensor stands outside
        any tuple.
        """

    @property
    def name(self) -> str: ...

    @property
    def smem_bytes(self) -> int: ...


@dataclass(frozen=True)
class Build:
    resources: Resources
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    host_object: bytes = field(repr=False)  # The launcher, with the cubin inside.


def build(config: KernelConfig, target: str) -> Build:
    key = cache_key(config, target)
    return pickle.loads(cache.fetch(key, lambda: pickle.dumps(_compile(config, target))))


def is_ours(program: str) -> bool:
    return program.startswith(f"{_PACKAGE.name}.")


def _compile(config: KernelConfig, target: str) -> Build:
    from cutlass import cute

    start = time.perf_counter()
    program = pkgutil.resolve_name(config.program)(config)
    arguments = program.arguments()
    # Without one, the DSL would launch on the current GPU, with the stream of the tensors' own.
    if not any(isinstance(argument, cute.Tensor) for argument in arguments):
        raise TypeError(f"{config.program} must take a tensor outside any tuple, for its device")
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    with TemporaryDirectory() as scratch:
        options = f"--enable-tvm-ffi --gpu-arch {target} --keep-ptx --keep-cubin"
        options += f" --dump-dir {shlex.quote(scratch)}"
        # Without an engine the DSL only compiles, and does the same with a GPU as without.
        compiled = cute.compile(program, *arguments, stream, options=options, no_jit_engine=True)
        _make_portable(compiled.ir_module)
        object_path = Path(scratch, "launcher.o")
        compiled.export_to_c(str(object_path), SYMBOL)
        host_object = object_path.read_bytes()
    log.info("compiled %s for %s in %.1f s", config.name, target, time.perf_counter() - start)
    resources = read_resources(compiled.__cubin__, config.smem_bytes)
    return Build(resources, compiled.__ptx__, compiled.__cubin__, host_object)


def _make_portable(module: Any) -> None:
    """The DSL exports for this very CPU, and refuses `--host-target` together with TVM-FFI.

    LLVM lets each function name a processor of its own.
    """
    from cutlass._mlir import ir

    cpu, features = _BASELINES[platform.machine()]
    with module.context:
        for function in module.body.operations:
            if function.operation.name == "llvm.func":
                function.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                function.attributes["target_features"] = ir.Attribute.parse(
                    f'#llvm.target_features<["{features}"]>'
                )


def cache_key(config: KernelConfig, target: str) -> str:
    """That of a usable entry, or else the one to compile."""
    inputs = toolchain.identity(), _program_digests(config.program), config
    stem = f"{config.name}-{target}-{_digest(repr(inputs).encode())}"
    keys = [f"{stem}-cu{major}" for major in toolchain.usable_cudas()]
    return next(filter(cache.holds, keys), keys[0])


def _program_digests(program: str) -> list[str]:
    """Of the sources that can change it. One from outside the package may import any kernel."""
    if is_ours(program):
        family = program.split(".")[1]
        return [_source_digest(_PACKAGE / name) for name in (*_SHARED, f"{family}/kernels")]
    paths = *(_PACKAGE / name for name in _SHARED), *sorted(_PACKAGE.glob("*/kernels"))
    return list(map(_source_digest, (*paths, Path(inspect.getfile(pkgutil.resolve_name(program))))))


# Sources are read once, like the modules made from them: a later edit is not in this process.
@functools.cache
def _source_digest(path: Path) -> str:
    files = sorted(path.rglob("[!.]*.py")) if path.is_dir() else [path]
    return _digest(b"\0".join(bytes(x.relative_to(path)) + x.read_bytes() for x in files))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
