import pytest
import torch

from tensorkiln.pytorch.backend import CompiledGraph


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
    # Past its limit of recompiles torch runs a function eagerly, and a test would prove nothing.
    with torch.no_grad(), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


@pytest.fixture
def builds(monkeypatch):
    """Lists the models that the back end compiles."""
    models, compile_with = [], CompiledGraph._compile_with

    def recorded(graph, weights):
        models.append(compile_with(graph, weights))
        return models[-1]

    monkeypatch.setattr(CompiledGraph, "_compile_with", recorded)
    return models
