import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensorkiln as tk
from tensorkiln.runtime.model import Model, package_of
from tests.pytorch.support import assert_matches, check, compiled

pytestmark = pytest.mark.full


def test_the_entry_point_is_registered():
    assert "tensorkiln" in torch.compiler.list_backends()


def test_tensors_cross_without_copies(monkeypatch):
    seen, run = [], Model.run

    def recorded(model, feeds):
        outputs = run(model, feeds)
        seen.extend(array.ctypes.data for array in (*feeds.values(), *outputs))
        return outputs

    monkeypatch.setattr(Model, "run", recorded)
    y = check(lambda x: x * 2, x := torch.randn(4, 5))
    assert seen == [x.data_ptr(), y.data_ptr()]
    assert x.resize_(100).shape == (100,)


def test_a_later_call_leaves_earlier_outputs_alone():
    function = compiled(lambda x: (x + 1, torch.ones(3)))
    first, ones = function(torch.zeros(3))
    ones.zero_()
    _, later_ones = function(torch.ones(3))
    assert first.tolist() == later_ones.tolist() == [1, 1, 1]


def test_inputs_with_any_strides():
    x = torch.randn(6, 8)
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    inputs = x.T, x[1:, ::2], x[2].expand(3, 8), x[:0], x[3, 4], images
    check(lambda *tensors: [each * 2 + 1 for each in tensors], *inputs)


def test_element_types():
    kinds = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool
    inputs = [torch.arange(4).to(kind) for kind in kinds]
    check(lambda *tensors: [each * each.flip(0) for each in tensors], *inputs)


def test_outputs_have_eager_strides():
    def function(x):
        return (x + 1).permute(2, 0, 1), x.transpose(0, 1) * 2

    x = torch.randn(2, 3, 4)
    assert [y.stride() for y in check(function, x)] == [y.stride() for y in function(x)]


def test_one_build_serves_every_size(builds):
    layer = nn.Linear(4, 3)

    def function(x, y):
        z = layer(x + y).reshape(x.shape[0] * x.shape[1], -1)
        return z / x.shape[1], z.shape[0] + 1

    ours = compiled(function, dynamic=True, fullgraph=True)
    for shape in (2, 5, 4), (7, 6, 4), (3, 33, 4):
        inputs = torch.randn(shape), torch.randn(shape)
        assert_matches(ours(*inputs), function(*inputs))
    assert len(builds) == 1


def test_numbers_that_change_between_calls():
    def function(x, count, scale):
        return x[:count] * scale + count, torch.arange(count)

    ours, x = compiled(function), torch.randn(9)
    for count, scale in (2, 0.5), (3, 0.1), (7, 3.3), (12, -1.0):
        assert_matches(ours(x, count, scale), function(x, count, scale))


def test_sizes_and_numbers_that_depend_on_data():
    check(lambda x: (x[x > 3] * x.max().item(), x.argmax().item()), torch.arange(9.0))


def test_graph_breaks(builds):
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    ours = compiled(function)
    for x in torch.ones(3), -torch.ones(3):
        assert_matches(ours(x), function(x))
    assert len(builds) == 3


def test_constants_and_branches_inside_a_graph():
    def function(x):
        y = x * torch.tensor([1.0, 2.0, 3.0])
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))

    check(function, torch.ones(3))
    check(function, -torch.ones(3))


def test_a_graph_that_writes_to_its_inputs():
    def function(x, y):
        x[1:].mul_(2)
        return x + y

    check(function, torch.randn(4), torch.randn(4))


def test_a_write_to_one_input_shows_in_another_that_overlaps():
    def function(x, y):
        x.add_(1)
        return y * 2

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    found = compiled(function)(ours[:4], ours[2:])
    assert_matches((found, ours), (function(theirs[:4], theirs[2:]), theirs))


def test_a_graph_that_writes_to_its_buffers(builds):
    theirs = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).train()
    ours = compiled(module := copy.deepcopy(theirs))
    for x in torch.randn(3, 5, 4):
        assert_matches((ours(x), module.state_dict()), (theirs(x), theirs.state_dict()))
    assert len(builds) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_share_memory_as_in_eager_mode(mode):
    def function(x):
        y = x.T + 1
        return y, y[1:, 0], *y.split(2), x[1], x + 1, x + 1

    def written(function):
        outputs = function(x := torch.arange(12.0).reshape(3, 4))
        for number, output in enumerate(outputs):
            output.add_(2**number)
        return x, outputs

    with mode():
        assert_matches(written(compiled(function, dynamic=True)), written(function))


def test_a_graph_of_views_compiles_nothing(builds):
    assert check(lambda x: x.T[1], x := torch.randn(3, 4)).data_ptr() == x[0, 1:].data_ptr()
    assert not builds


def test_threads_share_a_module():
    ours = compiled(layer := nn.Linear(4, 3))
    ours(torch.randn(2, 4))
    inputs = [torch.randn(2, 4) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad(ours), inputs))
    assert_matches(found, list(map(layer, inputs)))


def test_a_call_that_needs_gradients_is_refused():
    ours, x = compiled(layer := nn.Linear(4, 3)), torch.randn(2, 4)
    assert_matches(ours(x), layer(x))
    with torch.enable_grad():
        with pytest.raises(tk.TensorkilnError, match=r"needs gradients.*torch\.no_grad"):
            ours(x)
        with pytest.raises(tk.TensorkilnError, match="needs gradients"):
            compiled(resized)(torch.ones(4, requires_grad=True), size=4)
        layer.requires_grad_(False)
        assert_matches(ours(x), layer(x))


def test_a_graph_that_turns_gradients_on_is_refused():
    def function(x):
        with torch.enable_grad():
            return x * 2

    with pytest.raises(tk.TensorkilnError, match="needs gradients"):
        compiled(function)(torch.ones(2, requires_grad=True))


def resized(x, **settings):
    return functional.interpolate(x.view(1, 1, 2, 2), mode="bilinear", **settings)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: functional.dropout(x, 0.5, training=True), "random numbers"),
        (lambda x: x[1:].as_strided((2,), (1,), 0) + 1, "as_strided"),
        (lambda x: functional.avg_pool2d(x.view(1, 2, 2), 2, divisor_override=1), "divisor"),
        (lambda x: x.scatter_reduce(0, x.long(), x, "mean"), "wrongly for a mean"),
        (lambda x: resized(x, size=5, antialias=True, align_corners=True), "align_corners"),
        (lambda x: resized(x, scale_factor=1.7, antialias=True), "no whole size"),
        (lambda x: resized(x, scale_factor=1.1), "no whole size"),
        (lambda x: torch.fft.fft(x), "complex64"),
        (lambda x: torch.special.zeta(x, x), "cannot export.*zeta"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        compiled(function)(torch.ones(4))


def test_the_target_is_an_option_or_else_comes_from_the_environment(builds, monkeypatch):
    monkeypatch.setenv("TENSORKILN_TARGET", "llvm -winograd=0")
    check(lambda x: x + 1, torch.ones(3))
    check(lambda x: x + 1, torch.ones(3), options={"target": "llvm -precision=fast", "threads": 1})
    first, second = (str(package_of(model).manifest.target) for model in builds)
    assert "winograd" in first
    assert "fast" in second
    assert "winograd" not in second


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"colour": 1}}, "no option 'colour'"),
        ({"options": {"target": "abacus"}}, "abacus"),
        ({"options": {"threads": 0}}, "threads must be"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(3))
