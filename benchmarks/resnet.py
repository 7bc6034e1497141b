"""ResNets as ONNX graphs, from the trained weights that timm publishes."""

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


class Network:
    """Collects nodes and weights. Each method returns the name of its result."""

    def __init__(self, weights):
        self.weights, self.nodes, self.used = weights, [], {}

    def add(self, op, *inputs, **attributes):
        name = f"{op.lower()}{len(self.nodes)}"
        self.used |= {x: self.weights[x] for x in inputs if x in self.weights}
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def conv_norm(self, x, conv, norm, stride=1, group=1):
        size = self.weights[f"{conv}.weight"].shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.add("Conv", x, f"{conv}.weight", group=group, **window)
        parameters = (f"{norm}.{p}" for p in ("weight", "bias", "running_mean", "running_var"))
        return self.add("BatchNormalization", x, *parameters)

    def classifier(self, x, batch):
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        logits = self.add("Gemm", x, "fc.weight", "fc.bias", transB=1)
        graph = helper.make_graph(
            self.nodes,
            "classifier",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, [batch, 3, 224, 224])],
            [helper.make_tensor_value_info(logits, TensorProto.FLOAT, [batch, 1000])],
            [numpy_helper.from_array(np.asarray(w), name) for name, w in self.used.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def resnet(repository: str, batch: int = 1) -> onnx.ModelProto:
    net = Network(load_file(hf_hub_download(repository, "model.safetensors")))
    x = net.add("Relu", net.conv_norm("image", "conv1", "bn1", stride=2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    blocks = {name[: name.index(".conv1")] for name in net.weights if ".conv1" in name}
    for block in sorted(blocks):
        stride = 2 if block.endswith(".0") and not block.startswith("layer1") else 1
        is_bottleneck = f"{block}.conv3.weight" in net.weights
        y = x
        for number, step in enumerate((1, stride, 1) if is_bottleneck else (stride, 1), 1):
            y = net.add("Relu", y) if number > 1 else y
            y = net.conv_norm(y, f"{block}.conv{number}", f"{block}.bn{number}", step)
        if f"{block}.downsample.0.weight" in net.weights:
            x = net.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = net.add("Relu", net.add("Add", y, x))
    return net.classifier(x, batch)
