"""What a person at a terminal sees of a compile."""

import os
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import track

QUIET_VARIABLE = "CUTE_KERNELS_QUIET"


def announce(names: Sequence[str]) -> None:
    # A script may have replaced the stream with anything that has `write`.
    if _is_quiet() or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        return
    others = f" and {len(names) - 1} more" * (len(names) > 1)
    line = f"cute_kernels: compiling {names[0]}{others} ({QUIET_VARIABLE}=1 hides this)"
    print(line, file=sys.stderr, flush=True)


def follow(steps: Iterable[None], count: int) -> None:
    """Takes the steps, with a progress bar on a terminal or in a notebook."""
    console = Console(stderr=True)
    hidden = _is_quiet() or not count or not (console.is_terminal or console.is_jupyter)
    title = f"Compiling {count} kernels"
    for _ in steps if hidden else track(steps, title, count, console=console, transient=True):
        pass


def _is_quiet() -> bool:
    """Of the ranks that share a terminal, the first speaks for all."""
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    return os.environ.get(QUIET_VARIABLE, "") not in ("", "0") or not is_first
