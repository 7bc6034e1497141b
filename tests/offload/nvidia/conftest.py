"""Tests that take `cuda` run on a GPU with the real libraries, or with --cuda-stand-in on ours.

Where there is neither, test_on_stand_ins.py runs them in a process that has the stand-ins.
"""

import os

import pytest

import tensorkiln as tk
from tensorkiln.runtime.shared_libraries import SEARCH_PATH
from tests.offload.nvidia import stand_in_libraries
from tests.support.targets import why_unavailable


def has_gpu(config):
    return not config.getoption("cuda_stand_in") and not why_unavailable("cuda")


def pytest_collection_modifyitems(config, items):
    own = [item for item in items if "nvidia_libraries" in getattr(item, "fixturenames", ())]
    if not own:
        return
    if has_gpu(config):
        absent = {"stand_ins", "without_a_driver"}
    else:
        absent = {"without_a_driver" if config.getoption("cuda_stand_in") else "cuda"}
        # Workers outlive a test, and keep the environment that they started with.
        folders = str(stand_in_libraries.FOLDER), os.environ.get(SEARCH_PATH)
        os.environ[SEARCH_PATH] = os.pathsep.join(filter(None, folders))
    left = [item for item in own if absent.intersection(item.fixturenames)]
    config.hook.pytest_deselected(items=left)
    items[:] = [item for item in items if item not in left]


@pytest.fixture(autouse=True)
def nvidia_libraries(pytestconfig):
    if not has_gpu(pytestconfig):
        if not stand_in_libraries.CAN_BUILD:
            pytest.skip(f"needs {stand_in_libraries.ADVICE}")
        stand_in_libraries.build()


@pytest.fixture
def cuda():
    """The target text for this process's device, with both libraries."""
    return f"{tk.Target('cuda')} -libs=cudnn,cublas"


@pytest.fixture
def stand_ins(cuda):
    return stand_in_libraries


@pytest.fixture
def without_a_driver():
    """Selects a test only where those that take `cuda` cannot run."""
