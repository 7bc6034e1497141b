"""Nothing that has changed is served from the cache."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base import fingerprint, host, remembering, stamps
from tensorkiln.base.errors import ModelError
from tensorkiln.caching.packages import build_setting
from tensorkiln.caching.source_file import SourceFile
from tests.caching import models
from tests.caching.models import ROWS, saved

DATABASE = Path(__file__).parents[1] / "release" / "first" / "tuned"


def value_of(path):
    return tk.compile(path).run(ROWS)[0].max()


def rewrite(path, old, new):
    """Changes a file in place, and leaves its size and its time of modification as they were."""
    before = path.stat()
    content = path.read_bytes().replace(np.float32(old).tobytes(), np.float32(new).tobytes())
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(params=["model.onnx", "weights"])
def weights(request, tmp_path):
    """The file that has the table of `model.onnx`, which is beside it."""
    options = {"save_as_external_data": request.param == "weights", "location": "weights"}
    saved(models.looking_up(5), tmp_path / "model.onnx", **options)
    return tmp_path / request.param


def test_a_file_that_is_rewritten_with_its_old_time(weights, settle):
    settle()
    assert value_of(weights.with_name("model.onnx")) == 5
    rewrite(weights, 5, 7)
    settle()
    assert value_of(weights.with_name("model.onnx")) == 7


def test_a_file_that_is_rewritten_within_one_tick(weights, monkeypatch):
    status, fstat = weights.stat(), os.fstat
    monkeypatch.setattr(stamps, "SETTLING_NS", 3600 * 10**9)
    monkeypatch.setattr(
        os, "fstat", lambda x: status if os.path.samestat(fstat(x), status) else fstat(x)
    )
    assert value_of(weights.with_name("model.onnx")) == 5
    rewrite(weights, 5, 7)
    assert value_of(weights.with_name("model.onnx")) == 7


def test_a_link_that_leads_elsewhere(tmp_path, settle):
    files = [saved(models.looking_up(x), tmp_path / f"{x}.onnx") for x in (5, 7)]
    settle()
    for file, expected in zip(files, (5, 7), strict=True):
        (link := tmp_path / "latest.onnx").unlink(missing_ok=True)
        link.symlink_to(file)
        assert value_of(link) == expected


def test_a_file_that_is_gone(weights, settle):
    settle()
    value_of(weights.with_name("model.onnx"))
    weights.unlink()
    with pytest.raises(ModelError, match="No such file"):
        value_of(weights.with_name("model.onnx"))


def test_a_file_that_changes_between_its_digest_and_its_reading(weights, settle):
    settle()
    SourceFile(weights).digest()
    touched, changed = SourceFile(weights), SourceFile(weights)
    assert touched.digest() == changed.digest()
    weights.touch()
    assert touched.contents() == weights.read_bytes()
    rewrite(weights, 5, 7)
    with pytest.raises(ModelError, match="changed while it was being read"):
        changed.contents()


def test_a_proto_that_is_edited():
    model, feeds = models.scaling(2)
    tk.compile(model)
    model.graph.initializer[0].raw_data = np.float32([4] * 3).tobytes()
    assert tk.compile(model).run(feeds)[0].tolist() == [4] * 3
    model.graph.node[0].op_type = "Add"
    assert tk.compile(model).run(feeds)[0].tolist() == [5] * 3


@pytest.mark.filterwarnings("ignore:No ")
def test_a_database_that_is_edited(tmp_path, compiles):
    database, (model, _) = shutil.copytree(DATABASE, tmp_path / "database"), models.scaling()
    for _ in range(2):
        tk.compile(model, database=database)
    (database / "database_graph_plan.json").write_text("")
    tk.compile(model, database=database)
    assert len(compiles) == 2


CHANGES = {
    "shapes": lambda _: {"input_shapes": {"x": (3,)}},
    "target": lambda _: {"target": "llvm -precision=fast"},
    "cores": lambda patch: patch.setattr(host, "usable_cores", lambda: 77),
    "variable": lambda patch: patch.setenv("TENSORKILN_ANYTHING", "1"),
    "compiler": lambda patch: patch.setattr(remembering, "installation_fingerprint", lambda: "new"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_anything_else_that_decides_a_build(change, compiles, monkeypatch):
    model, _ = models.scaling(shape=("n",))
    tk.compile(model)
    options = change(monkeypatch) or {}
    for _ in range(2):
        tk.compile(model, **options)
    assert len(compiles) == 2


def test_what_libraries_and_other_distributions_build_is_not_cached():
    foreign = tk.Target()
    vars(foreign)["kind"] = "abacus"
    assert build_setting(foreign) is build_setting(tk.Target("llvm -libs=any")) is None


def test_the_source_is_followed_once_it_is_known_by_its_stamps(tmp_path, settle, monkeypatch):
    (source := tmp_path / "source").mkdir()
    monkeypatch.setattr(fingerprint, "_SOURCE", source)
    (source / "stage.py").write_bytes(np.float32(5).tobytes())
    settle()
    first = fingerprint.source_fingerprint.__wrapped__()
    assert fingerprint.source_fingerprint.__wrapped__() == first
    rewrite(source / "stage.py", 5, 7)
    settle()
    assert fingerprint.source_fingerprint.__wrapped__() != first


def test_the_installation_follows_its_dependencies(tmp_path, monkeypatch):
    (tmp_path / "helper").mkdir()
    (tmp_path / "helper" / "__init__.py").touch()
    (tmp_path / "helper-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprint, "_DEPENDENCIES", ("helper",))
    monkeypatch.setattr(fingerprint, "_dependency_files", fingerprint._dependency_files.__wrapped__)
    found = set()
    for hashes in ("one build", "another", "one build"):
        (tmp_path / "helper-1.0.dist-info" / "RECORD").write_text(hashes)
        found.add(fingerprint.installation_fingerprint.__wrapped__())
    assert len(found) == 2 and "helper" not in sys.modules


def test_a_process_that_is_older_than_the_installation_stores_nothing(cache, monkeypatch):
    monkeypatch.setattr(fingerprint, "FIRST_IMPORT_NS", 0)
    tk.compile(models.scaling()[0])
    assert not list(cache.glob("packages/*.package"))


def test_the_compiler_warns_only_in_the_way_that_is_recorded():
    source = Path(tk.__file__).parent
    outside = {"base", "cli", "generation", "onnxruntime", "pytorch", "tuning"}
    files = (x for x in source.rglob("*.py") if x.relative_to(source).parts[0] not in outside)
    direct = [x for x in files if "warnings.warn" in x.read_text()]
    assert not direct, "use tensorkiln.base.notices.warn, or a cached model would not warn"
