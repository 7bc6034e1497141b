"""What a build of torch for the CPU can show of tensors on a GPU: the graphs, on fake tensors."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tensorkiln as tk
from tensorkiln.pytorch import backend
from tensorkiln.pytorch.exporting import program_as_onnx
from tensorkiln.pytorch.splitting import split
from tensorkiln.pytorch.tensors import as_array
from tests.pytorch.support import assert_matches, compiled

aten, GPU = torch.ops.aten, torch.device("cuda:0")
KERNELS = {
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(
        q, k, v, 0.0, True, scale=0.3
    ),
    "efficient": lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, False, scale=0.3
    ),
    "cudnn": lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(
        q, k, v, bias, False, scale=0.3
    ),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_gpus_kernel_for_attention_is_exported_as_the_operator(kernel):
    operands = [*(torch.randn(2, 3, 8, 16) for _ in range(3)), torch.randn(2, 3, 8, 8)]
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, device=GPU) for x in operands]
        graph = make_fx(lambda *x: (KERNELS[kernel](*x)[0],), tracing_mode="fake")(*fakes)
    parts = split(graph)
    exported = program_as_onnx(parts.program)
    assert "Attention" in {node.op_type for node in exported.graph.node}
    names = (x.name for x in exported.graph.input)
    feeds = {name: as_array(operands[n]) for name, n in zip(names, parts.positions, strict=True)}
    results = list(map(torch.from_numpy, tk.compile(exported).run(feeds)))
    options = {"is_causal": True} if kernel == "flash" else {"attn_mask": operands[3]}
    expected = aten.scaled_dot_product_attention(*operands[:3], scale=0.3, **options)
    assert_matches(parts.finish(operands, results), [expected])


def test_a_tensor_on_a_device_that_is_not_the_targets_is_refused():
    with pytest.raises(tk.TensorkilnError, match="takes no tensor that is on meta"):
        compiled(torch.relu)(torch.empty(3, device="meta"))
    with pytest.raises(tk.TensorkilnError, match="'llvm' takes no tensor that is on cuda:0"):
        backend._parsed({"target": "llvm"}, None, GPU)
    assert backend._parsed({"target": "cuda -arch=sm_90"}, None, GPU).device == GPU


def test_a_run_is_on_the_current_stream_of_the_tensors_device(monkeypatch):
    events, result = [], torch.ones(2)

    @contextlib.contextmanager
    def on_device(device):
        events.append(device)
        yield
        events.append("left")

    module = SimpleNamespace(device=on_device, current_stream=lambda device: f"stream of {device}")
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    model = SimpleNamespace(run=lambda _, stream: events.append(stream) or [result])
    (shared,) = backend._run_on(GPU, model, {})
    assert events == [GPU, "stream of cuda:0", "left"] and shared.data_ptr() == result.data_ptr()


def test_a_model_takes_a_tensor_of_a_type_that_numpy_cannot_read():
    class Negate(torch.nn.Module):
        def forward(self, x):
            return -x

    x = torch.randn(4, 3).bfloat16().T
    (y,) = tk.compile(torch.export.export(Negate(), (x,))).run({"x": x})
    assert y.tolist() == (-x).tolist()
