"""Starting a kernel from its program's `__call__`."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings.driver import CUstream

from cute_kernels.device.integers import Index


def launch(
    kernel: Any,
    arguments: Sequence[Any],
    name: str,
    ctas: Index,
    threads: Index,
    stream: CUstream,
    **attributes: Any,
) -> None:
    """`name` is what a profiler shows. `attributes` are the DSL's, such as `smem` and `use_pdl`."""
    # By itself the DSL would follow the name with 180 characters about the arguments.
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
    kernel(*arguments).launch(grid=(ctas, 1, 1), block=(threads, 1, 1), stream=stream, **attributes)
