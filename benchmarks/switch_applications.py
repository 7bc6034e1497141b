"""Uses libraries that are built on ONNX Runtime, as their users do. Nothing here knows Tensorkiln.

This runs in the Python that has the dependency group `switch`. Each application takes the path of
any model that its library does not ship, and returns a function from feeds to a list of arrays.
"""

import gc
import importlib.util
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")

SENTENCES = [
    "The kiln reaches its highest temperature some hours after dark.",
    "Leave the door shut until the pots have cooled.",
    "A thin glaze runs, and a thick one cracks.",
    "Clay shrinks by about a tenth as it dries, so the lid is thrown a little wider than the jar.",
]
TEXTS = [" ".join((SENTENCES * 3)[n % 4 :][: 1 + n % 5]) for n in range(16)]
PAGES = {(800, 600): 0, (736, 1000): 1, (500, 480): 2}
"""For each width and height of an image, the sentence on it."""


def shipped(package, file):
    """Finds a file of a package, without importing that."""
    return Path(importlib.util.find_spec(package).origin).parent / file


def session_options(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def fastembed(path, threads):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, threads=threads, specific_model_path=str(Path(path).parents[1]))
    return lambda _: [np.stack([*model.embed(TEXTS), *model.query_embed(SENTENCES[0])])]


def page(size, sentence):
    """Draws the sentence twice, the second time upside down, for the classifier to notice."""
    from PIL import Image, ImageDraw, ImageFont

    image, font = Image.new("RGB", size, "white"), ImageFont.load_default(size[0] // 22)
    for _ in range(2):
        for row, line in enumerate(textwrap.wrap(sentence, 34)):
            ImageDraw.Draw(image).text((20, 30 + row * size[0] // 11), line, "black", font)
        image = image.rotate(180)
    return np.array(image)


def rapidocr(_, threads):
    from rapidocr import RapidOCR

    # With the paths of the models in its wheel, it has no reason to download any.
    folder = shipped("rapidocr", "models")
    files = {"Det": "PP-OCRv6_det_small", "Rec": "PP-OCRv6_rec_small"}
    files["Cls"] = "ch_ppocr_mobile_v2.0_cls_mobile"
    settings = {f"{part}.model_path": f"{folder}/{file}.onnx" for part, file in files.items()}
    settings["EngineConfig.onnxruntime.intra_op_num_threads"] = threads
    engine = RapidOCR(params=settings | {"Global.log_level": "error"})
    images = [page(size, SENTENCES[number]) for size, number in PAGES.items()]

    def read(_):
        results = map(engine, images)
        return [np.array(part) for x in results for part in (x.txts, x.boxes, x.scores)]

    return read


def magika(_, threads):
    """It has no setting for threads."""
    from magika import Magika

    model, folder = Magika(), shipped("magika", "")
    files = sorted(x for x in folder.rglob("*") if x.suffix in (".py", ".json", ".md"))[:16]
    contents = [file.read_bytes() for file in files]

    def identify(_):
        results = [model.identify_bytes(content) for content in contents]
        return [np.array([str(x.dl.label) for x in results]), np.array([x.score for x in results])]

    return identify


def silero(_, threads):
    """It always asks for one thread."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)

    def listen(feeds):
        sound = torch.from_numpy(feeds["speech"])
        spans = [(x["start"], x["end"]) for x in get_speech_timestamps(sound, model)]
        return [np.array(spans), model.audio_forward(sound[::2], 8000).numpy()]

    return listen


def piper(path, threads):
    """It has no setting for threads. Without noise, two engines can be compared."""
    from piper import PiperVoice, SynthesisConfig

    voice, config = PiperVoice.load(path), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda _: [
        x.audio_float_array for x in voice.synthesize(" ".join(SENTENCES[1:3]), config)
    ]


def optimum(path, threads, use_io_binding=False):
    import torch
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    torch.set_num_threads(threads)
    folder = Path(path).parents[1]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForFeatureExtraction.from_pretrained(
        folder,
        subfolder="onnx",
        file_name=Path(path).name,
        session_options=session_options(threads),
        use_io_binding=use_io_binding,
    )

    def extract(_):
        batches = (tokenizer(x, padding=True, return_tensors="pt") for x in (TEXTS[:8], TEXTS[8]))
        return [model(**batch).last_hidden_state.numpy() for batch in batches]

    return extract


def server(path, threads, callers, requests, package=None):
    """Threads share one session, and make so many requests between them."""
    import onnxruntime

    path = shipped(package, path) if package else path
    session = onnxruntime.InferenceSession(path, session_options(threads))
    pool = ThreadPoolExecutor(callers)

    def serve(feeds):
        def call(_):
            return [session.run(None, feeds)[0] for _ in range(requests // callers)]

        return [np.array(list(pool.map(call, range(callers))))]

    return serve


APPLICATIONS = {
    each.__name__: each for each in (fastembed, rapidocr, magika, silero, piper, optimum, server)
}


def start(name, path, threads, **settings):
    """Returns the application's function, and facts that its first call fills in.

    They are the package that each session is from. Some libraries make none until they are used.
    """
    application, facts = APPLICATIONS[name](path, threads, **settings), {}

    def run(feeds):
        results = application(feeds)
        if not facts:
            kinds = (x for x in map(type, gc.get_objects()) if x.__name__ == "InferenceSession")
            facts["sessions"] = [kind.__module__.partition(".")[0] for kind in kinds]
        return results

    return run, facts
