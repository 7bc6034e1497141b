import shutil

import pytest

import tensorkiln as tk
from tests.generation import tiny


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A folder as Optimum's users publish it, with the model one level below the other files."""
    files = {"onnx/model.onnx": tiny.as_optimum(), **tiny.companions()}
    return tiny.write(tmp_path_factory.mktemp("source"), files)


@pytest.fixture(scope="session")
def lm(source):
    return tk.Generator(source, threads=1)


@pytest.fixture(scope="session")
def saved(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "decoder"
    lm.save(folder)
    return folder


@pytest.fixture
def changed(saved, tmp_path):
    """Makes a copy of the saved folder with some files replaced."""
    return lambda files: tiny.write(shutil.copytree(saved, tmp_path / "changed"), files)
