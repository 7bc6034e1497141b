"""Small checks on a GPU, outside pytest: `python -m benchmarks.gpu_checks layers|torch`."""

import sys

import numpy as np

import tensorkiln as tk
from benchmarks.gpu_cases import TOLERANCES
from tensorkiln.runtime.model import package_of
from tests.gpu.layers import LAYERS
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)

SANITISED = ("matmul", "deep matmul", "conv", "depthwise", "softmax", "attention")


def wide_layers(dtype):
    def array(*shape):
        return (random(*shape) / 4).astype(dtype)

    feeds = {"q": array(2, 70, 64), "k": array(2, 64, 150), "v": array(2, 150, 64)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    return {
        "matmul": single_node("MatMul", Fed(array(150, 200)), array(200, 136)),
        "conv": single_node("Conv", Fed(array(2, 32, 13, 11)), array(72, 32, 3, 3), pads=[1] * 4),
        "attention": (make_model(nodes, feeds), feeds),
    }


def run_layers():
    """These are for compute-sanitizer. The wide ones take the tensor cores."""
    for name in SANITISED:
        check(*LAYERS[name](), tk.Target("cuda"))
        print(name, "is right")
    for dtype, target in [(np.float32, "cuda -precision=fast"), (np.float16, "cuda")]:
        for name, (model, feeds) in wide_layers(dtype).items():
            compiled = tk.compile(model, target)
            assert_matches(compiled.run(feeds), onnx_runtime(model, feeds), TOLERANCES["fast"])
            algorithms = [call.algorithm for call in package_of(compiled).manifest.calls]
            print("wide", dtype.__name__, name, "is right, by", *algorithms)


def exchange_tensors_with_torch():
    """Each input is still being computed when the run is queued, so a missing order shows."""
    import torch

    model, feeds = single_node("MatMul", Fed(random(64, 96)), random(96, 48))
    compiled, busy = tk.compile(model, "cuda"), torch.ones(4096, 4096, device="cuda")
    x = torch.from_numpy(feeds["x0"]).cuda()
    torch.cuda.synchronize()
    for scale, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 3, 1):
        with torch.cuda.stream(stream):
            late = x * ((busy @ busy)[0, 0] / len(busy) * scale)
            (result,) = compiled.run({"x0": late}, stream=stream.cuda_stream)
            received = torch.from_dlpack(result)
            assert received.is_cuda
            expected = onnx_runtime(model, {"x0": feeds["x0"] * np.float32(scale)})
            assert_matches([received.cpu().numpy()], expected)


if __name__ == "__main__":
    {"layers": run_layers, "torch": exchange_tensors_with_torch}[sys.argv[1]]()
