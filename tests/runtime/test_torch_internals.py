"""PyTorch's private names are all in one file, and each still means what that file takes it to."""

import ast
import pkgutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from cute_kernels.runtime import torch_internals
from cute_kernels.runtime.dispatch import is_plain

HOME = Path(torch_internals.__file__)
PACKAGE = HOME.parents[1]
# PyTorch documents it for subclasses to override, which only the subclass's own file can do.
OVERRIDDEN = "_load_from_state_dict"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def members():
    """The private names of the objects that PyTorch hands out, and of its operators."""
    kinds = torch.Tensor, torch.nn.Module(), torch.library.Library, DTensor, DeviceMesh
    kinds += torch.autograd.Function, torch.ops.aten.add.Tensor, torch.Generator
    operators = [x.removeprefix("aten::") for x in torch._C._dispatch_get_all_op_names()]
    names = [name for kind in kinds for name in dir(kind)] + operators
    return {*filter(is_private, names), "__tensor_flatten__"}


def dotted(node, imported):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value, imported)}.{node.attr}"
    return imported.get(node.id, "") if isinstance(node, ast.Name) else ""


def private_names(source):
    """Whole paths where an import shows the owner, and otherwise bare names."""
    nodes, imported, paths, names = list(ast.walk(ast.parse(source))), {}, set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
            imported[alias.asname or alias.name] = path
            paths.add(path)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            paths.add(path := dotted(node, imported))
            if path.startswith("."):
                names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.add(node.value)
            names.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            paths.add(f"{dotted(node.args[0], imported)}.{getattr(node.args[1], 'value', '')}")
    paths = {x for x in paths if x.startswith("torch.") and any(map(is_private, x.split(".")))}
    return paths | (names & members())


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch._C import Graph", "torch._C.Graph"),
        ("from torch.library import _scoped_library as scoped", "torch.library._scoped_library"),
        ("import torch.distributed as dist; dist._tools", "torch.distributed._tools"),
        ("from torch.autograd import forward_ad as ad; ad._x", "torch.autograd.forward_ad._x"),
        ("import torch; getattr(torch, '_C')", "torch._C"),
        ("tensor._version", "_version"),
        ("self.library._destroy()", "_destroy"),
        ("library.impl('_flash_attention_forward', kernel)", "_flash_attention_forward"),
    ],
)
def test_the_search_finds_each_spelling(source, name):
    assert private_names(source) == {name}


def test_no_other_file_uses_a_private_name():
    files = [file for file in PACKAGE.rglob("*.py") if file != HOME]
    found = [(file, name) for file in files for name in private_names(file.read_text())]
    assert files and not [(file, name) for file, name in found if name != OVERRIDDEN]


def test_every_private_name_resolves():
    paths = [name for name in private_names(HOME.read_text()) if "." in name]
    assert paths and all(pkgutil.resolve_name(path) is not None for path in paths)
    assert hasattr(torch.nn.Module, OVERRIDDEN)
    operators = {x for name, x in vars(torch_internals).items() if name.startswith("FLASH_")}
    missing = {name for name in operators if not hasattr(torch.ops.aten, name)}
    has_out = hasattr(pkgutil.resolve_name("torch.nn.attention.varlen"), "varlen_attn_out")
    assert missing == (set() if has_out else {torch_internals.FLASH_FORWARD_INTO})


def test_the_methods_do_what_they_did():
    x = torch.zeros(2)
    assert torch_internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert torch_internals.wraps_tensors(TwoTensor(x, x))
    assert not torch_internals.is_zero_tensor(x) and not torch_internals.wraps_tensors(x)
    library = torch.library.Library("cute_kernels_test", "FRAGMENT")
    library.define("nothing() -> ()")
    assert hasattr(torch.ops.cute_kernels_test, "nothing")
    torch_internals.unregister(library)
    assert not hasattr(torch.ops.cute_kernels_test, "nothing")


@pytest.mark.parametrize(
    "observer",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),  # a function mode
        lambda: FlopCounterMode(display=False),  # a dispatch mode
        forward_ad.dual_level,
    ],
)
def test_no_call_is_plain_under_an_observer(observer):
    tensors = torch.ones(2), torch.nn.Parameter(torch.ones(2), requires_grad=False)
    with observer():
        assert not is_plain(*tensors)
    assert is_plain(*tensors)


def test_the_import_loads_no_slow_part_of_torch():
    program = """
import sys, torch
before = set(sys.modules)
import cute_kernels
slow = "torch._dynamo", "torch.onnx", "torch.distributed"
print([name for name in set(sys.modules) - before if name.startswith(slow)])
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True)
    assert output == "[]\n"
