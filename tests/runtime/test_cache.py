import logging
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cute_kernels.cli import app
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


def test_a_mount_without_locks_still_keeps_entries(monkeypatch):
    def unsupported(lock):
        raise NotImplementedError("no flock")

    monkeypatch.setattr(cache.FileLock, "_acquire", unsupported)
    assert cache.fetch("key", lambda: DATA) == cache.fetch("key", never) == DATA


def key(number):
    return f"kernel-sm_90a-{number:032x}-cu13"


def fill(folder, numbers):
    """With entries of 0.3 MB, each used a second after the one before."""
    for number in numbers:
        cache.fetch(key(number), lambda: os.urandom(300_000))
        os.utime(folder / key(number), (number, number))


@pytest.mark.parametrize("use", [cache.holds, lambda key: cache.fetch(key, never)])
def test_the_entry_unused_for_longest_makes_room(folder, monkeypatch, use):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_MB", "1")
    fill(folder, [1, 2, 3])
    use(key(1))
    fill(folder, [4])
    assert sorted(os.listdir(folder)) == [key(1), key(3), key(4)]


def test_only_an_abandoned_lock_is_removed(folder):
    folder.mkdir()
    for number in 1, 2:
        (folder / f"{key(number)}.lock").touch()
    os.utime(folder / f"{key(1)}.lock", (0, 0))
    fill(folder, [3])
    assert sorted(os.listdir(folder)) == [f"{key(2)}.lock", key(3)]


def test_processes_that_evict_each_other_still_get_their_data(monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_MB", "1")
    entries = [os.urandom(300_000) for _ in range(6)]

    def fetch():
        for i in [*range(6)] * 3:
            assert cache.fetch(key(i), lambda i=i: entries[i]) == entries[i]

    assert run_forked(*[fetch] * 4) == [0] * 4
    assert sum(cache.entry_sizes()) <= cache.limit()


def test_the_command_shows_and_clears_only_what_is_ours(folder, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_MB", "1")
    (folder / key(9)).mkdir(parents=True)
    others = ["notes-sm_90.txt", "poetry.lock", f"{key(1)}.bak"]
    for name in others:
        (folder / name).write_bytes(bytes(2_000_000))
        os.utime(folder / name, (0, 0))
    fill(folder, [1, 2])
    (folder / f"{key(3)}.lock").touch()
    shown = CliRunner().invoke(app, ["cache"]).output
    assert shown == f"{folder}: 2 kernels, 0.6 MB of at most 1.0 MB\n"
    assert "Deleted 2 kernels" in CliRunner().invoke(app, ["cache", "--clear"]).output
    assert set(os.listdir(folder)) == {*others, key(9)}


def test_the_command_makes_no_folder_and_names_a_bad_limit(folder, monkeypatch):
    assert CliRunner().invoke(app, ["cache", "--clear"]).exit_code == 0 and not folder.exists()
    monkeypatch.setenv("CUTE_KERNELS_CACHE_MB", "2G")
    result = CliRunner().invoke(app, ["cache"])
    assert result.exit_code == 1 and "CUTE_KERNELS_CACHE_MB is '2G'" in result.output
