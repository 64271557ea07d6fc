"""The real launchers without a GPU: linked against a CUDA runtime that only keeps a current device.

They check their arguments as always, and each launch reports the device that it would run on.
"""

import ctypes
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

import torch
import tvm_ffi
from torch.utils._pytree import tree_map_only

from cute_kernels.runtime import compiler, plans

_RUNTIME = """
int current, launched_on = -1;
int _cudaGetDevice(int *device) { *device = current; return 0; }
int _cudaSetDevice(int device) { current = device; return 0; }
int _cudaLaunchKernelEx() { launched_on = current; return 0; }
int _cudaDeviceGetAttribute(int *value) { *value = 1 << 20; return 0; }
int _cuKernelGetAttribute(int *value) { *value = 0; return 0; }
"""
_DL_CUDA = 2


@contextmanager
def installed(gpu, folder, device):
    """Passes CPU tensors as if they were on `cuda:device`, while device 0 is current.

    Yields a list of each launch's config, its device, and the device that is current afterwards.
    """
    launches = []

    def load(config, target):
        library = _link(compiler.build(config, target).host_object, folder / f"{hash(config):x}")
        launcher, state = tvm_ffi.load_module(library)["launch"], ctypes.CDLL(library)

        def launch(*arguments):
            launcher(*tree_map_only(torch.Tensor, lambda x: _moved(x, device), arguments))
            values = (ctypes.c_int.in_dll(state, name).value for name in ("launched_on", "current"))
            launches.append((config, *values))

        return launch

    with (
        patch.object(plans, "gpu_for", lambda device: gpu),
        patch.object(compiler, "load", load),
        patch.dict(plans.PLANS, clear=True),
    ):
        yield launches


def _link(host_object, stem):
    code, source, library = (stem.with_suffix(suffix) for suffix in (".o", ".c", ".so"))
    if not library.exists():
        code.write_bytes(host_object)
        needed = subprocess.check_output(["nm", "--undefined-only", code], text=True).split()
        others = [name for name in needed if name.lower().startswith(("_cu", "cu"))]
        stubs = [f"int {name}() {{ return 0; }}" for name in others if f" {name}(" not in _RUNTIME]
        source.write_text("\n".join([_RUNTIME, *stubs]))
        ffi = tvm_ffi.libinfo.find_libtvm_ffi()
        options = "-shared", "-fPIC", "-Wl,-Bsymbolic"
        subprocess.run(["cc", *options, code, source, ffi, "-o", library], check=True)
    return str(library)


def _moved(tensor, device):
    """A `DLTensor` starts with a pointer, the device's type and its index."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = _DL_CUDA, device
    return tvm_ffi.from_dlpack(capsule)
