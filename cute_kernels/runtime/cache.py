"""A disk cache of byte strings, shared between processes.

An entry is a zlib stream, which ends in a checksum. One that is damaged, or still being written,
therefore reads as absent, and readers need no lock.
"""

import logging
import os
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

log = logging.getLogger(__name__)


def folder() -> Path:
    if chosen := os.environ.get("CUTE_KERNELS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cute_kernels"


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry named `key`. If it is absent, one process calls `make` and the others wait."""
    path = folder() / key
    if (data := _read(path)) is not None:
        return data
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(f"{path}.lock"))
        except OSError as error:
            log.debug("going on without a lock: %s", error)
        if (data := _read(path)) is None:
            data = make()
            _write(path, data)
        return data


def holds(key: str) -> bool:
    return _read(folder() / key) is not None


def entry_sizes() -> list[int]:
    return [path.stat().st_size for path in folder().glob("*-sm_*") if path.suffix != ".lock"]


def is_writable() -> bool:
    """Whether entries can be written, or the folder for them made. It changes nothing."""
    path = folder().absolute()
    nearest = next(x for x in (path, *path.parents) if os.path.exists(x))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _read(path: Path) -> bytes | None:
    try:
        return zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return None


def _write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(zlib.compress(data))
    except OSError as error:
        log.warning(
            "cannot keep a compiled kernel (%s); set CUTE_KERNELS_CACHE_DIR to a writable folder",
            error,
        )
