import copy
import gc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tensorkiln.pytorch import builds as policy
from tests.pytorch.support import assert_matches, compiled

pytestmark = pytest.mark.full
X = torch.linspace(1, 2, 16).reshape(2, 8)


def assert_current(ours, layer):
    """Makes enough calls for the build to have been worth compiling."""
    for _ in range(policy.BRIEF_CALLS):
        assert_matches(ours(X), layer(X))


def step(layer, **settings):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam([layer.weight], lr=0.5, **settings).step()


def is_all_compiled_in(model):
    return len(model.inputs) == 1


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "load_state_dict": lambda layer: layer.load_state_dict(nn.Linear(8, 8).state_dict()),
    "assign": lambda layer: layer.load_state_dict(nn.Linear(8, 8).state_dict(), assign=True),
    "replaced": lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(8))),
    "data assigned": lambda layer: setattr(layer.weight, "data", torch.randn(8, 8)),
    "one element of data": lambda layer: layer.weight.data[3, 5].add_(1),
    "state_dict": lambda layer: layer.state_dict()["bias"][2].add_(1),
    "numpy": lambda layer: layer.weight.detach().numpy().put(9, 4),
    "out": lambda layer: torch.add(layer.bias, 1, out=layer.bias.data),
    "foreach optimiser": lambda layer: step(layer, foreach=True),
    "fused optimiser": lambda layer: step(layer, fused=True),
    "storage": lambda layer: layer.bias.untyped_storage().fill_(0),
}


def test_every_change_is_seen(builds):
    ours = compiled(layer := nn.Linear(8, 8))
    assert_current(ours, layer)
    for count, (name, change) in enumerate(CHANGES.items(), start=2):
        change(layer)
        assert_current(ours, layer)
        assert len(builds) == count, name
    assert all(map(is_all_compiled_in, builds))


def test_reading_the_weights_compiles_nothing(builds, tmp_path):
    ours = compiled(layer := nn.Linear(8, 8))
    ours(X)
    torch.save(layer.state_dict(), tmp_path / "weights.pt")
    layer.load_state_dict(copy.deepcopy(layer).state_dict())
    layer.weight.detach().numpy().sum()
    assert_current(ours, layer)
    assert len(builds) == 1


def test_inference_tensors(builds):
    with torch.inference_mode():
        ours = compiled(layer := nn.Linear(8, 8))
        assert_current(ours, layer)
        layer.weight[1, 1] = 5
        assert_current(ours, layer)
    assert all(map(is_all_compiled_in, builds))


def test_two_graphs_both_see_a_change():
    layer = nn.Linear(8, 8)
    functions = (lambda x: layer(x) + 1), (lambda x: layer(x) * 2)
    pairs = [(compiled(function), function) for function in functions]
    for _ in range(2):
        for pair in pairs:
            assert_current(*pair)
        layer.weight.data[0, 0] += 1


def test_instances_that_share_a_graph_keep_a_build_each(builds):
    layers = [nn.Linear(8, 8) for _ in range(3)]
    pairs = [(compiled(layer), layer) for layer in (*layers, copy.deepcopy(layers[0]))]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for ours, layer in pairs * 2:
            assert_matches(ours(X), layer(X))
    assert len(builds) == 3


def test_weights_that_are_parts_of_one_tensor():
    flat, layer = torch.randn(16), nn.Linear(8, 8)
    ours = compiled(layer)
    for part in flat.split(8):
        layer.bias.data = part
        assert_current(ours, layer)
    flat[-1] = 7
    assert_current(ours, layer)


def test_a_build_goes_with_its_weights(builds):
    layer = nn.Linear(8, 8)
    compiled(layer)(X)
    model = weakref.ref(builds.pop())
    del layer
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_weight_that_keeps_changing_becomes_an_input(builds, is_replaced):
    ours = compiled(layer := nn.Linear(8, 8))
    for _ in range(10):
        assert_matches(ours(X), layer(X))
        layer.bias.data = layer.bias + 1 if is_replaced else layer.bias.add_(1)
    assert len(builds) == policy.MOST_BRIEF_BUILDS + 1
    assert [x.shape for x in builds[-1].inputs if x.shape != X.shape] == [(8,)]


def test_the_number_of_builds_is_bounded(builds, monkeypatch):
    monkeypatch.setattr(policy, "MOST_BUILDS", 2)
    for layer in [nn.Linear(8, 8) for _ in range(6)] * 2:
        assert_matches(compiled(layer)(X), layer(X))
    assert len(builds) == 3


def from_numpy(layer):
    layer.bias.data = torch.from_numpy(array := np.ones(8, np.float32))
    return array


def to_numpy(layer):
    return layer.bias.detach().numpy()


def between_processes(layer):
    return np.from_dlpack(layer.bias.share_memory_().detach())


@pytest.mark.parametrize("share", [from_numpy, to_numpy, between_processes])
def test_shared_memory_is_read_at_every_call(share):
    array = share(layer := nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="1 of the weights share their memory"):
        assert_current(ours := compiled(layer), layer)
    array[3] = 9
    assert layer.bias[3] == 9
    assert_current(ours, layer)


def test_an_array_that_is_taken_after_compiling():
    assert_current(ours := compiled(layer := nn.Linear(8, 8)), layer)
    array = to_numpy(layer)
    with pytest.warns(UserWarning, match="share their memory"):
        ours(X)
    array[3] = 9
    assert_current(ours, layer)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (safetensors.torch.save_file, safetensors.torch.load_file),
        (torch.save, torch.load),
        (torch.save, lambda path: torch.load(path, mmap=True)),
    ],
)
def test_loaded_checkpoints_are_compiled_in_and_watched(builds, tmp_path, save, load):
    save(nn.Linear(8, 8).state_dict(), path := str(tmp_path / "weights"))
    layer = nn.Linear(8, 8)
    layer.load_state_dict(load(path), assign=True)
    assert_current(ours := compiled(layer), layer)
    layer.weight.data[2, 2] = 3
    assert_current(ours, layer)
    assert [is_all_compiled_in(model) for model in builds] == [True, True]
