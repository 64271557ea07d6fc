"""The file of tuned choices. It is the user's data: nothing in it is ever dropped or replaced.

Writers hold a lock and replace the file in one step, so readers need no lock.
"""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

log = logging.getLogger(__name__)

VARIABLE = "CUTE_KERNELS_TUNING_FILE"
VERSION = 1

Entry = dict[str, Any]

_unwritable: set[Path] = set()


def path() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser()
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(data, "cute_kernels", "tuning.json")


def read() -> dict[str, Any]:
    """The whole document. A file that is absent has no entries."""
    try:
        document = json.loads(path().read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {"version": VERSION, "entries": []}
    except ValueError as error:
        raise _damaged(f"it is not JSON ({error})") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged('it has no "version" from 1 up')
    if version > VERSION:
        raise ValueError(
            f"the tuning file {path()} has version {version}, and this release reads up to "
            f"{VERSION}; upgrade cute-kernels, or set {VARIABLE} to another file"
        )
    entries = document.get("entries")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise _damaged('its "entries" are not a list of objects')
    return document


def find(key: Entry) -> Entry | None:
    return _find(read(), key)


def add(key: Entry, result: Entry) -> Entry:
    """The entry for `key`. If another process was first, its entry stands, so that all agree."""
    try:
        return _add(key, result)
    except OSError as error:
        if path() not in _unwritable:
            _unwritable.add(path())
            log.warning(
                "cannot keep tuned choices (%s), so each process tunes anew; set %s to a file in "
                "a writable folder",
                error,
                VARIABLE,
            )
        return key | result


def _add(key: Entry, result: Entry) -> Entry:
    file = path().resolve()  # a link stays a link
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        document = read()
        if earlier := _find(document, key):
            return earlier
        document["entries"].append(key | result)
        _replace(file, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
    return key | result


def _find(document: dict[str, Any], key: Entry) -> Entry | None:
    entries = document["entries"]
    return next((x for x in entries if all(x.get(name) == key[name] for name in key)), None)


def _replace(file: Path, text: str) -> None:
    draft = Path(f"{file}.new")
    with draft.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    if file.exists():
        shutil.copymode(file, draft)
    draft.replace(file)


def _damaged(reason: str) -> ValueError:
    return ValueError(
        f"the tuning file {path()} is damaged: {reason}; repair it, move it away, "
        f"or set {VARIABLE} to another file"
    )
