"""A model keeps working when the files that it came from are overwritten in place."""

import os
import pickle
import shutil
import tempfile

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base.errors import PackageError
from tensorkiln.specialising import SpecialisingModel
from tests.runtime.handwritten import TABLE, feeds, handwritten_package
from tests.runtime.scenarios import in_child
from tests.support.models import make_model, node, random
from tests.support.subgraphs import branch, subgraph

DAMAGES = {
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "emptied": lambda path: path.write_bytes(b""),
}


@pytest.fixture
def path(tmp_path):
    tk.Model(handwritten_package()).save(tmp_path / "model.tkm")
    return tmp_path / "model.tkm"


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_package_is_copied_over(path, tmp_path, monkeypatch, has_temporary_folder):
    if not has_temporary_folder:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    model = tk.load(path)
    tk.Model(handwritten_package(-TABLE)).save(tmp_path / "other.tkm")
    shutil.copyfile(tmp_path / "other.tkm", path)
    assert (model.run(feeds())[1], tk.load(path).run(feeds())[1]) == (30, -30)
    path.write_bytes(b"")
    assert in_child(lambda: model.run(feeds())[1] == 30) == 0


def test_a_file_that_changes_while_it_is_read_is_an_error(path, monkeypatch):
    def cut_and_send(*arguments):
        os.truncate(path, path.stat().st_size - 1)
        return send(*arguments)

    send = os.sendfile
    monkeypatch.setattr(os, "sendfile", cut_and_send)
    with pytest.raises(PackageError, match="changed while it was being read"):
        tk.load(path)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("is_external", [False, True])
def test_a_model_that_specialises_keeps_its_weights(tmp_path, is_external, damage):
    table, bias = random(600, 600), random(600)
    # The import stops at the axis, before it has met the branches and their weights.
    adding = [subgraph([node("Add", f"sums {x}", f"{x}y")], "", f"{x}y", **{x: bias}) for x in "ab"]
    nodes = [node("CumSum", "table axis", "sums"), branch("go", "y", *adding)]
    given = {"axis": np.array(1), "go": np.array(True)}
    source = make_model(nodes, given, constants={"table": table})
    onnx.save(
        source,
        tmp_path / "model.onnx",
        save_as_external_data=is_external,
        all_tensors_to_one_file=False,
    )
    model = tk.compile(tmp_path / "model.onnx")
    assert type(model) is SpecialisingModel
    for file in tmp_path.iterdir():
        damage(file)
    expected = table.cumsum(1) + bias

    def is_right():
        both = model, pickle.loads(pickle.dumps(model))
        return all(np.allclose(each.run(given)[0], expected, atol=1e-3) for each in both)

    assert in_child(is_right) == 0
