import os

import pytest

import tensorkiln as tk
from tensorkiln.assemble import kernels
from tensorkiln.assemble.cache import KernelCache, compiler_fingerprint
from tensorkiln.base import fingerprint
from tensorkiln.base.fingerprint import source_fingerprint
from tests.support.models import Fed, random, single_node


def entries(cache):
    return set(cache.folder.glob("*.kernel"))


def test_entries_are_shared_through_the_folder_in_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    assert KernelCache().get("../any text") is None
    KernelCache().put("../any text", b"code")
    KernelCache().put("empty", b"")
    assert KernelCache(tmp_path).get("../any text") == b"code"
    assert KernelCache(tmp_path).get("empty") == b""


@pytest.mark.parametrize("damage", [lambda _: b"", lambda e: e[:-1], lambda e: e[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss_until_it_is_put_again(tmp_path, damage):
    cache = KernelCache(tmp_path)
    cache.put("key", b"code")
    (path,) = entries(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"code")
    assert cache.get("key") == b"code"


def test_a_sound_entry_under_another_key_is_a_miss(tmp_path):
    cache = KernelCache(tmp_path)
    cache.put("one", b"code")
    (first,) = entries(cache)
    cache.put("other", b"more code")
    (second,) = entries(cache) - {first}
    second.write_bytes(first.read_bytes())
    assert cache.get("other") is None


def test_the_least_recently_used_go_first(tmp_path):
    cache = KernelCache(tmp_path, limit_bytes=4 * 4096)
    for age, key in enumerate("abcd"):
        before = entries(cache)
        cache.put(key, b"code")
        os.utime((entries(cache) - before).pop(), (age, age))
    cache.get("a")
    cache.put("e", b"code")
    assert [key for key in "abcde" if cache.get(key)] == ["a", "d", "e"]


def test_the_bound_holds_across_instances_and_spares_other_files(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "notes.txt").write_text("mine")
    for number in range(60):
        cache = KernelCache(tmp_path, limit_bytes=100_000)
        cache.put(str(number), bytes(8000))
        assert sum(path.stat().st_size for path in entries(cache)) <= 100_000
    assert (tmp_path / "kernels" / "notes.txt").exists()


def test_an_unwritable_folder_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="TENSORKILN_CACHE_DIR") as warnings:
        for key in "ab":
            KernelCache(tmp_path / "file").put(key, b"code")
    assert len(warnings) == 1
    assert KernelCache(tmp_path / "file").get("a") is None


def test_the_fingerprint_follows_the_source_and_not_its_bytecode(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SOURCE", tmp_path)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "stage.py").write_text("TILE = 4")
    first = source_fingerprint.__wrapped__()
    (tmp_path / "__pycache__" / "stage.pyc").write_bytes(b"bytecode")
    assert source_fingerprint.__wrapped__() == first
    (tmp_path / "stage.py").write_text("TILE = 8")
    assert source_fingerprint.__wrapped__() != first


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tensorkiln.assemble.cache.source_fingerprint", lambda: "edited"),
        ("llvmlite.__version__", "0.1"),
    ],
)
def test_the_compilers_fingerprint_follows_its_source_and_llvm(name, value, monkeypatch):
    before = compiler_fingerprint()
    monkeypatch.setattr(name, value)
    assert compiler_fingerprint.__wrapped__() != before


def test_a_kernel_is_reused_only_for_the_same_target_and_compiler(tmp_path, monkeypatch):
    def entries_added(target):
        before = entries(KernelCache())
        tk.compile(single_node("Neg", Fed(random(4)))[0], target)
        return len(entries(KernelCache()) - before)

    one, other = (f"llvm -mtriple=x86_64-linux-gnu -mcpu={x}" for x in ("x86-64", "haswell"))
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "toolchain_of", kernels.toolchain_of.__wrapped__)
    assert entries_added(one) > 0
    assert entries_added(one) == 0
    assert entries_added(other) > 0
    monkeypatch.setattr(kernels, "compiler_fingerprint", lambda: "another compiler")
    assert entries_added(one) > 0


def test_support_code_is_cached_for_each_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    cpus = [tk.Target(f"llvm -mtriple={x}-linux-gnu").cpu for x in ("x86_64", "aarch64")]
    assert len(set(map(kernels.support_code.__wrapped__, cpus))) == 2
