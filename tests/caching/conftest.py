import time

import pytest

from tensorkiln import from_onnx
from tensorkiln.base import fingerprint, stamps
from tensorkiln.base.files import cache_folder
from tensorkiln.base.note_cache import LIMIT_VARIABLE
from tensorkiln.caching.packages import finish_writing


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of an empty package cache that is on. Kernels are shared, to save time."""
    (kernels := cache_folder() / "kernels").mkdir(exist_ok=True)
    (folder := tmp_path / "cache").mkdir()
    (folder / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(folder))
    monkeypatch.delenv(LIMIT_VARIABLE)
    monkeypatch.setattr(fingerprint, "FIRST_IMPORT_NS", time.time_ns())
    yield folder
    finish_writing()


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows each time that the compiler is run."""
    calls, compile_model = [], from_onnx.compile_model

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return compile_model(*arguments, **keywords)

    monkeypatch.setattr(from_onnx, "compile_model", counted)
    return calls


@pytest.fixture
def settle(monkeypatch):
    """A function that waits until the files written so far are known by their stamps."""
    monkeypatch.setattr(stamps, "SETTLING_NS", 20_000_000)
    return lambda: time.sleep(0.03)
