import shutil

import pytest

import tensorkiln as tk
from tests.tuning.models import dense


@pytest.fixture(scope="session")
def tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    tk.tune(dense()[0], folder, trials=6, search="random")
    return folder


@pytest.fixture
def tuned(tuned_once, tmp_path):
    """A database of its own for `dense()`, with a plan."""
    return shutil.copytree(tuned_once, tmp_path / "tuned")


@pytest.fixture
def records(tuned):
    """The same without the plan."""
    (tuned / "database_graph_plan.json").unlink()
    return tuned
