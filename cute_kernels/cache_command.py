"""`cute-kernels cache`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from cute_kernels.runtime import cache as kernels

Clear = Annotated[bool, typer.Option("--clear", help="Delete the kernels, and no other file.")]


def cache(clear: Clear = False) -> None:
    """Show the kernel cache's folder, size and limit, or clear it."""
    try:
        if clear:
            sizes = kernels.entry_sizes()
            kernels.clear()
            print(f"Deleted {len(sizes)} kernels, {decimal(sum(sizes))}.")
        print(summary())
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None


def summary() -> str:
    sizes, limit = kernels.entry_sizes(), decimal(kernels.limit())
    return f"{kernels.folder()}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB of at most {limit}"
