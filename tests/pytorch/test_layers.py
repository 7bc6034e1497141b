import pytest
import torch
import transformers as hub
from torch import nn
from torch.nn.functional import interpolate, scaled_dot_product_attention

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tests.pytorch.support import assert_matches, check, compiled

pytestmark = pytest.mark.full
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def text(batch, length):
    lengths = torch.arange(length, length - batch, -1)
    return torch.randint(50, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def resnet():
    config = hub.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=5)
    model = hub.ResNetForImageClassification(config)
    model.train()(images := torch.randn(2, 3, 32, 32))  # Batch normalisation gets statistics.
    return model, (images,)


def bert():
    return hub.BertModel(hub.BertConfig(vocab_size=50, **SMALL)), text(2, 16)


def vit():
    model = hub.ViTForImageClassification(hub.ViTConfig(image_size=32, patch_size=8, **SMALL))
    return model, (torch.randn(1, 3, 32, 32),)


def kernels_of(model):
    return [call.algorithm for call in package_of(model).manifest.calls]


@pytest.mark.parametrize(("make", "mask_kernels"), [(resnet, 0), (bert, 1), (vit, 0)])
def test_a_model_gets_the_kernels_of_its_onnx_file(builds, make, mask_kernels):
    model, inputs = make()
    check(module := FirstOutput(model).eval(), *inputs)
    model.set_attn_implementation("eager")
    exported = torch.onnx.export(module, inputs, dynamo=True, opset_version=18, verbose=False)
    (ours,), usual = map(kernels_of, builds), kernels_of(tk.compile(exported.model_proto))
    assert sorted(x for x in ours if x != "generic") == sorted(x for x in usual if x != "generic")
    # One more finds the queries that see no key.
    assert len(ours) <= len(usual) + mask_kernels


def test_a_text_model_with_open_sizes(builds):
    module = FirstOutput(bert()[0]).eval()
    ours = compiled(module, dynamic=True, fullgraph=True)
    for inputs in text(3, 9), text(2, 21):
        assert_matches(ours(*inputs), module(*inputs))
    (model,) = builds
    assert "attention" in kernels_of(model)


def test_attention():
    def function(q, k, v, mask):
        return (
            scaled_dot_product_attention(q, k, v, mask),
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3),
            scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
            scaled_dot_product_attention(q[0], k[0], v[0], mask),
        )

    mask = torch.rand(5, 7) < 0.7
    mask[2] = False
    check(function, torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 4, 7, 8), mask)


def test_the_fused_kernels_of_torchs_transformer():
    first = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    settings = {"activation": "gelu", "batch_first": True, "norm_first": True}
    second = nn.TransformerEncoderLayer(16, 2, 32, **settings).eval()
    attention = nn.MultiheadAttention(16, 4, batch_first=True).eval()
    for layer in first, second, attention:
        for weight in layer.parameters():
            weight.normal_(std=0.3)

    def function(x, padding, future):
        return (
            first(x),
            second(x, future, padding),
            attention(x, x, x, padding),
            attention(x, x, x, attn_mask=future, need_weights=False),
        )

    check(function, torch.randn(2, 5, 16), text(2, 5)[1] == 0, torch.ones(5, 5).triu(1).bool())


def test_normalising_layers_with_channels_last():
    layers = nn.Sequential(
        nn.InstanceNorm2d(4, affine=True),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.GroupNorm(2, 4),
        nn.GELU("tanh"),
        nn.RMSNorm(6),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
    )
    check(layers.eval(), torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last))


def test_interpolation_is_not_turned_into_gathers(builds):
    def function(x):
        return interpolate(x, scale_factor=2), interpolate(x, (7, 9), mode="bilinear")

    ours = compiled(function, dynamic=True, fullgraph=True)
    for x in torch.randn(2, 3, 4, 5), torch.randn(2, 3, 8, 6):
        assert_matches(ours(x), function(x))
    (model,) = builds
    nodes = [node for call in package_of(model).manifest.calls for node in call.nodes]
    assert sum(node.startswith("Resize") for node in set(nodes)) == 2
