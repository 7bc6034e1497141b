"""MobileNetV2 as an ONNX graph, with seeded weights."""

import numpy as np
import onnx

from benchmarks.resnet import Network

# Expansion, channels, blocks and first stride, from table 2 of Sandler et al. (2018).
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def mobilenet_v2(batch: int = 1) -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    net = Network({"zero": np.float32(0), "six": np.float32(6)})

    def normal(deviation, *shape):
        return (rng.standard_normal(shape) * deviation).astype(np.float32)

    def layer(x, inward, outward, size=1, stride=1, group=1, clip=True):
        name, fan_in = f"layer{len(net.nodes)}", inward // group * size * size
        net.weights |= {
            f"{name}.weight": normal(
                ((1 + clip) / fan_in) ** 0.5, outward, inward // group, size, size
            ),
            f"{name}.norm.weight": 1 + normal(0.1, outward),
            f"{name}.norm.bias": normal(0.1, outward),
            f"{name}.norm.running_mean": normal(0.1, outward),
            f"{name}.norm.running_var": np.exp(normal(0.1, outward)),
        }
        x = net.conv_norm(x, name, f"{name}.norm", stride, group)
        return net.add("Clip", x, "zero", "six") if clip else x

    x, channels = layer("image", 3, 32, 3, 2), 32
    for expansion, outward, blocks, first_stride in STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = channels * expansion
            y = layer(x, channels, wide) if expansion > 1 else x
            y = layer(layer(y, wide, wide, 3, stride, wide), wide, outward, clip=False)
            x = net.add("Add", x, y) if (stride, channels) == (1, outward) else y
            channels = outward
    x = layer(x, channels, 1280)
    net.weights |= {"fc.weight": normal(1280**-0.5, 1000, 1280), "fc.bias": normal(0.1, 1000)}
    return net.classifier(x, batch)
