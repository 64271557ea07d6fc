"""The `cute-kernels` command."""

import typer

from cute_kernels.demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def main() -> None:
    """GEMM and fused attention for PyTorch, written in the CuTe DSL."""
