"""A disk cache of byte strings, shared between processes.

An entry is a zlib stream, which ends in a checksum. One that is damaged, or still being written,
therefore reads as absent, and readers need no lock. So any file may be deleted at any time: the
worst that follows is that two processes make the same entry.
"""

import logging
import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from cute_kernels.runtime.variables import whole_number

log = logging.getLogger(__name__)

FOLDER_VARIABLE, LIMIT_VARIABLE = "CUTE_KERNELS_CACHE_DIR", "CUTE_KERNELS_CACHE_MB"
DEFAULT_MB = 500

# The folder may hold a user's files too. Only names like these are counted or deleted.
_ENTRY = r".+-sm_\d+[a-z]?-[0-9a-f]{32}-cu\d+"
_LOCK = rf"{_ENTRY}\.lock"
_ABANDONED = 3600  # seconds, after which a lock is that of a process that was killed


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cute_kernels"


def limit() -> int:
    """In bytes."""
    return (whole_number(LIMIT_VARIABLE) or DEFAULT_MB) * 10**6


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry named `key`. If it is absent, one process calls `make` and the others wait."""
    path = folder() / key
    if (data := _read(path)) is not None:
        return data
    room = limit()
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(f"{path}.lock"))
            held.callback(_discard, Path(f"{path}.lock"))
        except (OSError, NotImplementedError) as error:  # the latter from a mount without locks
            log.debug("going on without a lock: %s", error)
        if (data := _read(path)) is None:
            data = make()
            _write(path, data)
            _trim(room)
        return data


def holds(key: str) -> bool:
    return _read(folder() / key) is not None


def holds_any(prefix: str) -> bool:
    return any(folder().glob(f"{prefix}*"))


def entry_sizes() -> list[int]:
    return [status.st_size for status in _files(_ENTRY).values()]


def clear() -> None:
    for path in _files(f"{_ENTRY}|{_LOCK}"):
        path.unlink(missing_ok=True)


def is_writable() -> bool:
    """Whether entries can be written, or the folder for them made. It changes nothing."""
    path = folder().absolute()
    nearest = next(x for x in (path, *path.parents) if os.path.exists(x))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _trim(room: int) -> None:
    """Keeps the entries that were used last, as many as fit."""
    for path, status in sorted(_files(_ENTRY).items(), key=lambda x: -x[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            _discard(path)
    for path, status in _files(_LOCK).items():
        if time.time() - status.st_mtime > _ABANDONED:
            _discard(path)


def _files(pattern: str) -> dict[Path, os.stat_result]:
    found, matches = {}, re.compile(pattern).fullmatch
    with suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            if matches(file.name) and file.is_file():
                with suppress(FileNotFoundError):
                    found[Path(file.path)] = file.stat()
    return found


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        os.utime(path)  # marks the last use, since many mounts keep no access times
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
