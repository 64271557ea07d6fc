import logging
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import pytest

from cute_kernels.runtime import cache

DATA = bytes(range(256)) * 64


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    pytest.fail("the entry should have come from the cache")


def test_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", "~/kernels")
    assert cache.folder() == Path("/home/someone/kernels")
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", "")
    assert cache.folder() == Path("/scratch/cute_kernels")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.folder() == Path("/home/someone/.cache/cute_kernels")


def test_an_entry_is_made_once():
    assert cache.fetch("key", lambda: DATA) == DATA
    assert cache.fetch("key", never) == DATA
    assert cache.fetch("other", lambda: b"other") == b"other"


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda raw: b"", id="empty"),
        pytest.param(lambda raw: raw[: len(raw) // 2], id="half"),
        pytest.param(lambda raw: raw[:-1], id="one byte short"),
        pytest.param(lambda raw: bytes(len(raw)), id="zeros"),
        pytest.param(lambda raw: raw[:99] + bytes([raw[99] ^ 1]) + raw[100:], id="one bit"),
    ],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.fetch("key", lambda: DATA)
    entry = folder / "key"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("key", lambda: b"anew") == b"anew"
    assert cache.fetch("key", never) == b"anew"


def test_a_failure_is_raised_and_leaves_no_entry():
    def fail():
        raise OSError("no space for the compiler")

    with pytest.raises(OSError, match="no space"):
        cache.fetch("key", fail)
    assert cache.fetch("key", lambda: DATA) == DATA


def run_forked(*functions):
    """The exit codes of one process for each function."""
    processes = [multiprocessing.get_context("fork").Process(target=f) for f in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_one_of_eight_processes_makes_the_entry(tmp_path):
    start = multiprocessing.get_context("fork").Barrier(8)

    def make():
        (tmp_path / f"made-by-{os.getpid()}").touch()
        time.sleep(0.3)
        return DATA

    def fetch():
        start.wait()
        assert cache.fetch("key", make) == DATA

    assert run_forked(*[fetch] * 8) == [0] * 8
    assert len(list(tmp_path.glob("made-by-*"))) == 1


@pytest.mark.timeout(60)
def test_a_process_that_dies_holding_the_lock_blocks_nobody():
    assert run_forked(lambda: cache.fetch("key", lambda: os._exit(9))) == [9]
    assert cache.fetch("key", lambda: DATA) == DATA


def test_a_read_only_folder_is_still_read(monkeypatch):
    def fetch():
        if os.geteuid() == 0:
            os.setuid(65534)  # Root may write anywhere.
        assert cache.fetch("old", never) == DATA
        assert cache.fetch("new", lambda: b"new") == b"new"

    # Not tmp_path, whose parents only their owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", folder)
        cache.fetch("old", lambda: DATA)
        Path(folder, "old").chmod(0o444)
        Path(folder).chmod(0o555)
        assert run_forked(fetch) == [0]
        assert not Path(folder, "new").exists()


def test_a_folder_that_cannot_be_made_gives_a_warning(folder, caplog):
    folder.write_text("a file is in the way")
    assert cache.fetch("key", lambda: DATA) == DATA
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert str(folder) in record.message
    assert "CUTE_KERNELS_CACHE_DIR" in record.message
