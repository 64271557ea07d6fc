"""The `cute-kernels` command."""

import typer

from cute_kernels.cache_command import cache
from cute_kernels.demo import demo
from cute_kernels.doctor import doctor
from cute_kernels.operators.command import compile

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(compile)
app.command()(cache)
app.command()(doctor)


@app.callback()
def main() -> None:
    """GEMM and fused attention for PyTorch, written in the CuTe DSL."""
