"""`python -m cute_kernels` is the `cute-kernels` command."""

from cute_kernels.cli import app

if __name__ == "__main__":
    app(prog_name="cute-kernels")
