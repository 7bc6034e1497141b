"""The cache stays bounded, and nothing that happens to it makes a compile fail or go wrong."""

import errno
import os
import resource
import signal
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base import stretches
from tensorkiln.base.note_cache import LIMIT_VARIABLE
from tensorkiln.caching import packages
from tensorkiln.caching.packages import PackageCache
from tests.caching import models
from tests.caching.models import ROWS, saved
from tests.runtime.scenarios import in_child


def value_of(model):
    return tk.compile(model).run(ROWS)[0].max()


def flipped(content, position):
    changed = bytearray(content)
    changed[position] ^= 1
    return changed


DAMAGES = {
    "emptied": lambda _: b"",
    "cut short": lambda content: content[:-1],
    "code": lambda content: flipped(content, 3000),
    "table": lambda content: flipped(content, -100_000),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_built_again(cache, compiles, damage):
    value_of(model := models.looking_up(5))
    (entry,) = cache.glob("packages/*.package")
    entry.write_bytes(damage(entry.read_bytes()))
    assert (value_of(model), value_of(model), len(compiles)) == (5, 5, 2)


def test_a_sound_entry_of_another_model_is_not_served(cache):
    value_of(models.looking_up(5))
    (first,) = cache.glob("packages/*.package")
    value_of(models.looking_up(7))
    (second,) = set(cache.glob("packages/*.package")) - {first}
    first.replace(second)
    assert value_of(models.looking_up(7)) == 7


def test_damaged_notes_are_made_again(tmp_path, cache, settle):
    path = saved(models.looking_up(5), tmp_path / "model.onnx")
    settle()
    value_of(path)
    for note in cache.glob("notes/*.note"):
        note.write_bytes(flipped(note.read_bytes(), -1))
    assert value_of(path) == 5


def test_the_least_recently_used_package_goes(compiles, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "12")
    for value in (1, 2, 1):
        value_of(models.looking_up(value))
    assert len(compiles) == 2
    for value in (3, 1):
        assert value_of(models.looking_up(value)) == value
        assert sum(entry.size for entry in PackageCache().entries()) <= 12 << 20
    assert len(compiles) == 3


@pytest.mark.parametrize("limit", ["0", "4"])
def test_a_package_over_the_limit_is_not_kept(limit, compiles, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, limit)
    assert [value_of(models.looking_up(5)) for _ in range(2)] == [5, 5]
    assert (len(compiles), PackageCache().entries()) == (2, [])


def test_a_limit_that_is_no_number_is_an_error(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "8G")
    with pytest.raises(tk.TensorkilnError, match=f"{LIMIT_VARIABLE} is a whole number"):
        tk.compile(models.scaling()[0])


def test_a_read_only_cache_serves_and_warns_once(cache, compiles, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    value_of(models.looking_up(5))
    for function in ("utime", "mkdir", "link", "replace"):
        monkeypatch.setattr(os, function, refuse)
    assert (value_of(models.looking_up(5)), len(compiles)) == (5, 1)
    with pytest.warns(UserWarning, match="Read-only.*TENSORKILN_CACHE_DIR") as caught:
        assert [value_of(models.looking_up(x)) for x in (6, 7)] == [6, 7]
    assert len(caught) == 1


def test_a_disk_that_fills_leaves_no_entry():
    def compile_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.warns(UserWarning, match="Cannot write the cache"):
            return value_of(models.looking_up(5)) == 5

    assert in_child(compile_with_little_room) == 0
    assert PackageCache().entries() == []


def test_a_kill_in_the_middle_of_a_write_leaves_no_entry():
    def write_some_and_die(file):
        file.write(bytes(100_000))
        os.kill(os.getpid(), signal.SIGKILL)

    def compile_and_die():
        write = PackageCache.write
        PackageCache.write = lambda self, key, size, _: write(self, key, size, write_some_and_die)
        value_of(models.looking_up(5))

    assert in_child(compile_and_die) == -signal.SIGKILL
    assert not list(PackageCache().folder.glob("*.package"))
    assert value_of(models.looking_up(5)) == 5


def test_a_large_entry_is_written_while_the_model_runs(compiles, monkeypatch):
    def slow_write(*arguments):
        assert has_run.wait(60)
        write(*arguments)

    has_run, write = threading.Event(), PackageCache.write
    monkeypatch.setattr(packages, "_BACKGROUND_BYTES", 1 << 20)
    monkeypatch.setattr(PackageCache, "write", slow_write)
    assert (value_of(models.looking_up(5)), PackageCache().entries()) == (5, [])
    has_run.set()
    assert (value_of(models.looking_up(5)), len(compiles)) == (5, 1)


@pytest.mark.gate
def test_processes_that_race_to_write_evict_and_clear_all_get_their_own_model(monkeypatch):
    def work(number):
        for value in (1 + (number + turn // 2) % 3 for turn in range(8)):
            if value_of(models.looking_up(value)) != value:
                return False
        PackageCache().clear()
        return True

    monkeypatch.setenv(LIMIT_VARIABLE, "12")
    value_of(models.looking_up(1))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: in_child(lambda: work(n)), range(3))) == [0] * 3


def test_the_command_shows_and_clears_only_what_is_the_caches(cli, tmp_path, cache):
    def entries(*flags):
        parts = cli("cache", "--json", *flags).report()["parts"]
        return {part["name"]: part["entries"] for part in parts}

    (cache / "kernels").unlink()
    assert entries() == entries("--clear") == {"packages": 0, "kernels": 0, "notes": 0}
    path = saved(models.scaling()[0], tmp_path / "model.onnx")
    cli("run", path, "--json").report()
    others = [cache / "packages" / "mine.txt", cache / "benchmarks" / "model.onnx"]
    for other in others:
        other.parent.mkdir(exist_ok=True)
        other.touch()
    assert entries()["packages"] == 1 and min(entries().values()) > 0
    assert str(cache) in cli("cache").stdout
    assert set(entries("--clear").values()) == {0}
    assert {path for path in cache.rglob("*") if path.is_file()} == set(others)


@pytest.mark.parametrize("size", [0, 1, 999, 1000, 1001, 40_007])
def test_the_checksums_of_stretches_join_to_zlibs(size, monkeypatch):
    monkeypatch.setattr(stretches, "_STRETCH_BYTES", 1000)
    data = np.random.default_rng(size).bytes(size)
    assert stretches.checksum_of(memoryview(data)) == zlib.crc32(data)
