"""The models that are raced, built on first use into the cache folder."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.mobilenet import mobilenet_v2
from benchmarks.resnet import resnet
from tensorkiln.base.files import cache_folder

FOLDER = cache_folder() / "benchmarks"
MINILM = "Xenova/all-MiniLM-L6-v2"


def built(name, write):
    """`write(path)` makes the file. A build that is interrupted leaves nothing under the name."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(unfinished := path.with_suffix(".part.onnx"))
        unfinished.rename(path)
    return path


def graph(name, make):
    return partial(built, name, lambda path: onnx.save(make(), path))


def exported(name):
    """Runs torch in `TENSORKILN_EXPORT_PYTHON` if that is set."""
    command = [os.environ.get("TENSORKILN_EXPORT_PYTHON", sys.executable)]
    command += [Path(__file__).with_name("export_transformers.py"), name]
    return partial(built, name, lambda path: subprocess.run([*command, path], check=True))


def light(name):
    from tests.models.light_graphs import light_graph

    return graph(name, partial(light_graph, name))


def write_float16(source, path):
    """Converts all but the inputs and outputs, with ONNX Runtime's converter."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.topological_sort()  # The converter puts its casts last.
    onnx.save(model.model, path)


def float16(name):
    return partial(built, f"{name}-float16", lambda path: write_float16(MODELS[name].path(), path))


def quantise_resnet18(path):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        seeds = iter(range(1, 5))

        def get_next(self):
            seed = next(self.seeds, None)
            return seed and MODELS["resnet18"].feeds(seed)

    quantization.quant_pre_process(MODELS["resnet18"].path(), path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        Images(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


@dataclass
class Entry:
    title: str
    path: object
    tolerance: float = 1e-4
    open_sizes: tuple = (1, 128)
    """For the first and second dimension of an input, where the model leaves them open."""
    threads: int = 2
    fixed_feeds: dict = field(default_factory=dict)
    is_quantised: bool = False
    float16_twin: object = None
    note: str = ""
    """What a reader of the results must know, as the rest of a sentence after the title."""

    def feeds(self, seed=0):
        rng, model = np.random.default_rng(seed), onnx.load(self.path()).graph
        weights, feeds = {tensor.name for tensor in model.initializer}, {}
        for info in (info for info in model.input if info.name not in weights):
            kind = info.type.tensor_type
            shape = [dim.dim_value or self.open_sizes[n] for n, dim in enumerate(kind.shape.dim)]
            if kind.elem_type == onnx.TensorProto.FLOAT:
                feeds[info.name] = rng.standard_normal(shape, np.float32)
            else:
                is_text = info.name in ("input_ids", "input")
                feeds[info.name] = (
                    rng.integers(1, 150, shape) if is_text else np.ones(shape, np.int64)
                )
        return feeds | self.fixed_feeds


_resnet50 = partial(resnet, "timm/resnet50.a1_in1k")
_minilm = partial(hf_hub_download, MINILM, "onnx/model.onnx")
_voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SUITES = {
    "headline": {
        "resnet18": Entry("ResNet-18", graph("resnet18", partial(resnet, "timm/resnet18.a1_in1k"))),
        "resnet50": Entry(
            "ResNet-50", graph("resnet50", _resnet50), float16_twin=float16("resnet50")
        ),
        "mobilenet": Entry("MobileNetV2", graph("mobilenet", mobilenet_v2)),
        "minilm": Entry("MiniLM", _minilm, float16_twin=float16("minilm")),
        "minilm-int8": Entry(
            "MiniLM int8",
            partial(hf_hub_download, MINILM, "onnx/model_quantized.onnx"),
            0.15,
            is_quantised=True,
        ),
        "distilgpt2": Entry(
            "DistilGPT2",
            exported("distilgpt2"),
            note="has no language-model head and no cache: it gives the hidden states",
        ),
        "vit": Entry("ViT-B/16", exported("vit")),
    },
    "conditions": {
        "resnet50-1t": Entry("ResNet-50, 1 thread", graph("resnet50", _resnet50), threads=1),
        "minilm-1t": Entry("MiniLM, 1 thread", _minilm, threads=1),
        "resnet50-b8": Entry("ResNet-50, batch 8", graph("resnet50-b8", partial(_resnet50, 8))),
        "minilm-b8": Entry("MiniLM, batch 8", _minilm, open_sizes=(8, 128)),
        "resnet18-qdq": Entry(
            "ResNet-18 QDQ",
            partial(built, "resnet18-qdq", quantise_resnet18),
            5e-2,
            is_quantised=True,
        ),
    },
    "others": {
        "squeezenet": Entry("SqueezeNet", light("squeezenet")),
        "densenet": Entry("DenseNet-121", light("densenet121")),
        "inception": Entry("Inception v2", light("inception_v2")),
        "shufflenet": Entry("ShuffleNet", light("shufflenet")),
        "vgg": Entry("VGG-19", light("vgg19")),
        "convnext": Entry("ConvNeXt-T", exported("convnext")),
        "swin": Entry("Swin-T", exported("swin")),
        "segformer": Entry("SegFormer-B0", exported("segformer")),
        "t5-encoder": Entry("T5-small encoder", exported("t5-encoder")),
        "whisper-encoder": Entry("Whisper-tiny encoder", exported("whisper-encoder")),
        "wav2vec2": Entry("wav2vec 2.0, 2 s", exported("wav2vec2")),
        "piper": Entry(
            "Piper, 50 phonemes",
            partial(hf_hub_download, "rhasspy/piper-voices", _voice),
            1e-3,
            open_sizes=(1, 50),
            fixed_feeds={"input_lengths": np.array([50]), "scales": np.float32([0, 1, 0])},
        ),
    },
}
MODELS = {name: entry for suite in SUITES.values() for name, entry in suite.items()}
NAMES_HELP = f"of {', '.join([*SUITES, *MODELS])}"


def entries_named(words, parser):
    """Gives the models that a command line names, one by one or by suite."""
    names = [name for word in words or ["headline"] for name in SUITES.get(word, [word])]
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    return [MODELS[name] for name in names]
