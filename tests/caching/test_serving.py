"""A second compile comes from the cache, and gives a model that behaves as the first did."""

import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import InputError
from tensorkiln.caching import source_file
from tensorkiln.generation import compiling
from tensorkiln.runtime.model import executable_of, package_of
from tests.caching import models
from tests.caching.models import ROWS, saved
from tests.generation import tiny
from tests.support.models import assert_matches, ints

DATABASE = Path(__file__).parents[1] / "release" / "first" / "tuned"
FORMS = {
    "path": saved,
    "bytes": lambda model, _: model.SerializeToString(),
    "proto": lambda model, _: model,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("make", [models.scaling, models.assuming, models.specialising])
def test_every_build_of_a_model_is_compiled_once(make, form, tmp_path, compiles):
    model, feeds = make()
    onnx.helper.set_model_props(model, {"author": "é"})
    fresh = tk.compile(form(model, tmp_path / "first.onnx"))
    expected = fresh.run(feeds)
    compiles.clear()
    cached = tk.compile(form(model, tmp_path / "copy.onnx"), threads=3)
    assert_matches(cached.run(feeds), expected, tolerance=0)
    assert not compiles
    assert executable_of(cached).threads == 3
    assert (type(cached), cached.metadata) == (type(fresh), {"author": "é"})
    assert (cached.inputs, cached.outputs) == (fresh.inputs, fresh.outputs)
    assert package_of(cached).manifest == package_of(fresh).manifest
    assert_matches(pickle.loads(pickle.dumps(cached)).run(feeds), expected, tolerance=0)


def test_a_variant_serves_only_the_value_that_it_was_compiled_for():
    model, feeds = models.specialising()
    for axis in (1, 0, 1):
        (result,) = tk.compile(model).run(feeds | {"axes": ints(axis)})
        assert result.shape == np.expand_dims(feeds["x"], axis).shape


def test_a_cached_model_that_specialises_gives_the_same_reason(tmp_path):
    reasons = []
    for _ in range(2):
        with pytest.raises(tk.TensorkilnError, match="the value of 'axes'") as caught:
            tk.compile(models.specialising()[0]).save(tmp_path / "model.tkm")
        reasons.append(str(caught.value))
    assert reasons[0] == reasons[1]


@pytest.mark.gate
def test_a_generator_is_compiled_once(tmp_path, monkeypatch):
    folder = tiny.write(tmp_path / "lm", {"model.onnx": tiny.as_optimum(), **tiny.companions()})
    expected = list(tk.Generator(folder, threads=1).tokens([1, 2], max_new_tokens=4, stop=()))
    monkeypatch.setattr(compiling, "compile_model", lambda *_, **__: pytest.fail("it compiled"))
    cached = tk.Generator(folder, threads=1)
    assert list(cached.tokens([1, 2], max_new_tokens=4, stop=())) == expected


def test_a_cached_model_streams(compiles):
    model, feeds = models.counting()
    for _ in range(2):
        stream = tk.compile(model, state="auto").stream()
        results = [stream.run({"x": feeds["x"]})[0] for _ in range(2)]
        assert_matches(results, [-feeds["x"], -2 * feeds["x"]])
    assert len(compiles) == 1
    with pytest.raises(tk.TensorkilnError, match="state"):
        tk.compile(model).stream()


@pytest.mark.parametrize("is_external", [False, True])
def test_a_cached_model_needs_neither_its_file_nor_the_cache(tmp_path, cache, settle, is_external):
    model, feeds = models.assuming()
    model.graph.initializer.append(models.looking_up(1).graph.initializer[0])
    (folder := tmp_path / "model").mkdir()
    path = saved(model, folder / "m.onnx", save_as_external_data=is_external, size_threshold=0)
    settle()
    tk.compile(path)
    cached = tk.compile(path)
    for file in folder.iterdir():
        file.write_bytes(b"")
    shutil.rmtree(cache)
    assert_matches(cached.run(feeds), [(feeds["a"] + feeds["b"]) * 3])


def test_a_table_is_mapped_from_the_entry_and_outlives_it(tmp_path, cache):
    tk.compile(model := models.looking_up(5))
    cached = tk.compile(model)
    (entry,) = cache.glob("packages/*.package")
    assert str(entry) in Path("/proc/self/maps").read_text()
    entry.unlink()
    assert (cached.run(ROWS)[0] == 5).all()
    cached.save(tmp_path / "model.tkm")
    assert (tk.load(tmp_path / "model.tkm").run(ROWS)[0] == 5).all()


def test_a_file_that_has_settled_is_not_read_again(tmp_path, settle, monkeypatch):
    path = saved(models.looking_up(5), tmp_path / "model.onnx")
    settle()
    tk.compile(path)
    monkeypatch.setattr(source_file, "file_contents", lambda _: pytest.fail("it was read"))
    assert (tk.compile(path).run(ROWS)[0] == 5).all()


def test_warnings_come_again_even_if_they_were_hidden_the_first_time(tmp_path, compiles):
    database = shutil.copytree(DATABASE, tmp_path / "database")
    with (database / "database_tuning_record.json").open("a") as file:
        file.write("damaged\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tk.compile(models.scaling()[0], database=database)
    with pytest.warns(UserWarning) as again:
        tk.compile(models.scaling()[0], database=database)
    assert len(compiles) == 1
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning) as uncached:
        patch.setenv("TENSORKILN_PACKAGE_CACHE_MIB", "0")
        tk.compile(models.scaling()[0], database=database)
    messages = [str(each.message) for each in again]
    assert messages == [str(each.message) for each in uncached]
    assert messages[0].startswith("Skipped") and messages[-1].startswith("No kernel has a record")


@pytest.mark.parametrize(
    "wrong", [{"input_shapes": {"x": (3.0,)}}, {"input_shapes": [("x", (3,))]}, {"state": 1}]
)
def test_wrong_options_are_refused_whatever_is_cached(wrong):
    model, _ = models.scaling()
    tk.compile(model)
    tk.compile(model, input_shapes={"x": (3,)})
    with pytest.raises(InputError):
        tk.compile(model, **wrong)


RUN_EACH = """
import pathlib, sys, numpy, tensorkiln as tk
for name in sys.argv[2:]:
    path = pathlib.Path(name)
    for source in (path, path.read_bytes()):
        model = tk.compile(source, tk.Target())
        print(model.run(dict(numpy.load(path.with_suffix(".npz"))))[0].tolist())
tk.compile(path, "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72", database=sys.argv[1])
heavy = ("onnx", "llvmlite", "google", "tensorkiln.frontend", "tensorkiln.ir")
print(any(name.startswith(heavy) for name in sys.modules))
"""


@pytest.mark.gate
def test_another_process_imports_neither_onnx_nor_llvm(tmp_path):
    command = [sys.executable, "-c", RUN_EACH, DATABASE]
    for make in (models.specialising, models.assuming, models.scaling):
        model, feeds = make()
        command.append(saved(model, tmp_path / f"{make.__name__}.onnx"))
        np.savez(tmp_path / make.__name__, **feeds)
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        for _ in range(2)
    )
    assert (first.pop(), second.pop()) == ("True", "False")
    assert first == second
