import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import tensorkiln as tk
from tests.pytorch.support import assert_matches

pytestmark = pytest.mark.full


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(32, 32)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def run(model, x):
    return [torch.from_numpy(y) for y in model.run({"x": x.numpy()})]


def test_a_program_with_an_open_batch_is_an_ordinary_model(tmp_path):
    module = Calling(lambda self, x: [nn.functional.dropout(self.layer(x), training=False), x + 1])
    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(module, (torch.randn(2, 32),), dynamic_shapes=batch)
    tk.compile(program).save(tmp_path / "model.tkm")
    model = tk.load(tmp_path / "model.tkm")
    for x in torch.randn(1, 32), torch.randn(5, 32):
        assert_matches(run(model, x), module(x))
    assert tk.compile(program, input_shapes={"x": (3, 32)}).inputs[0].shape == (3, 32)


def test_a_program_is_compiled_with_the_weights_that_it_has_then():
    module, x = Calling(lambda self, x: [self.layer(x)]), torch.randn(2, 32)
    program, before = torch.export.export(module, (x,)), module(x)
    first = tk.compile(program)
    module.layer.weight.data[0, 0] = 5
    assert_matches((run(first, x), run(tk.compile(program), x)), (before, module(x)))


@pytest.mark.parametrize("shape", [(2, 5, 32), (1, 2, 5, 32)])
def test_attention_of_any_rank(shape):
    mask = torch.ones(5, 5).tril(-1).bool()
    module = Calling(lambda self, x: [scaled_dot_product_attention(x, x, x, mask)])
    x = torch.randn(shape)
    assert_matches(run(tk.compile(torch.export.export(module, (x,))), x), module(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x + self.total.add_(1), "writes to 'total'"),
        (lambda self, x: x.add_(1) * 2, "writes to 'x'"),
        (lambda self, x: nn.functional.dropout(x), "random numbers"),
    ],
)
def test_refusals(function, message):
    program = torch.export.export(Calling(function), (torch.randn(2, 32),))
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.compile(program)


def test_a_module_is_not_a_program():
    with pytest.raises(tk.TensorkilnError, match="ExportedProgram, not Linear"):
        tk.compile(nn.Linear(2, 2))


def test_torch_is_imported_only_when_used():
    script = """
import sys, onnx.parser, tensorkiln as tk
text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
tk.compile(onnx.parser.parse_model(text))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
