"""One tiny seeded decoder in each exporter's spelling, with a tokenizer of bytes."""

import json

import numpy as np
import onnx
from onnx import helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.models import ints, make_model, node, random
from tests.support.subgraphs import branch, subgraph

VOCABULARY, WIDTH, CONTEXT, BOS, EOS = 258, 16, 160, 256, 257
WEIGHTS = {
    "words": random(VOCABULARY, WIDTH),
    "places": random(CONTEXT, WIDTH),
    "head": random(WIDTH, VOCABULARY),
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{{ message.role }} → {{ message.content }}\n"
    "  {% endfor %}{% if add_generation_prompt %}assistant → {% endif %}\n"
)
CONFIG = {"max_position_embeddings": CONTEXT, "eos_token_id": EOS, "head_dim": WIDTH}
GENAI_CONFIG = {
    "model": {
        "context_length": CONTEXT,
        "eos_token_id": [EOS],
        "decoder": {
            "filename": "built.onnx",
            "head_size": WIDTH,
            "inputs": {"input_ids": "ids", "past_key_names": "k%d", "past_value_names": "v%d"},
            "outputs": {"present_key_names": "next_k%d", "present_value_names": "next_v%d"},
        },
    },
    "search": {"do_sample": False, "top_k": 50},
}


def greedy(prompt, count):
    """Computes each token from the whole sequence, with no cache."""
    ids = list(prompt)
    for _ in range(count):
        x = WEIGHTS["words"][ids] + WEIGHTS["places"][: len(ids)]
        weights = np.exp(x @ x[-1] / WIDTH)
        ids.append(int(((weights / weights.sum()) @ np.abs(x) * x[-1] @ WEIGHTS["head"]).argmax()))
    return ids[len(prompt) :]


def _embedding(ids):
    return [
        node("Gather", ["words", ids], "word"),
        node("Gather", "places position_ids", "place"),
        node("Add", "word place", "x"),
    ]


def _counted_positions(ids, past):
    return [
        node("Shape", [past], "seen", start=2, end=3),
        node("Shape", [ids], "new", start=1),
        node("Add", "seen new", "total"),
        node("Squeeze", "seen", "first"),
        node("Squeeze", "total", "end"),
        node("Range", "first end step", "counted"),
        node("Unsqueeze", "counted axis0", "position_ids"),
    ]


def _attention(past, present, mask, p=""):
    """Gives `{p}mixed`. `past` is None for the graph of a first step."""
    own = "q v kt scores scaled ones counts columns rows causal real allowed masked weights heads"
    q, v, kt, scores, scaled, ones, counts, columns, rows, causal, real, allowed, *rest = (
        p + name for name in own.split()
    )
    masked, weights, heads = rest
    pairs = zip(past or (None, None), (q, v), present, strict=True)
    return [
        node("Unsqueeze", "x axis1", q),
        node("Abs", [q], v),
        *(node("Concat", [old, new] if old else [new], out, axis=2) for old, new, out in pairs),
        node("Transpose", [present[0]], kt, perm=[0, 1, 3, 2]),
        node("MatMul", [q, kt], scores),
        node("Div", [scores, "width"], scaled),
        node("Identity", [mask], ones),
        node("CumSum", [ones, "step"], counts),
        node("Unsqueeze", [counts, "axes12"], columns),
        node("Unsqueeze", "position_ids axes13", rows),
        node("Sub", [columns, rows], causal),
        node("Cast", [causal], real, to=onnx.TensorProto.FLOAT),
        node("Less", [real, "two"], allowed),
        node("Where", [allowed, scaled, "lowest"], masked),
        node("Softmax", [masked], weights),
        node("MatMul", [weights, present[1]], heads),
        node("Squeeze", [heads, "axis1"], f"{p}mixed"),
    ]


_HEAD = [node("Mul", "mixed x", "hidden"), node("MatMul", "hidden head", "logits")]
_CONSTANTS = WEIGHTS | {
    "axis0": ints(0),
    "axis1": ints(1),
    "axes12": ints(1, 2),
    "axes13": ints(1, 3),
    "step": np.int64(1),
    "one": np.int64(1),
    "two": np.float32(2),
    "width": np.float32(WIDTH),
    "lowest": np.float32(-1e30),
}
_PAST = "past_key_values.0.key", "past_key_values.0.value"
_PRESENT = "present.0.key", "present.0.value"


def _model(nodes, integers, past, outputs, cache, **others):
    """`integers` has the names of the two dimensions of each such input."""
    inputs = {name: ints() for name in integers} | {name: random(0) for name in past} | others
    shapes = integers | dict.fromkeys(past, cache)
    return make_model(nodes, inputs, outputs, _CONSTANTS, shapes)


def as_optimum(mask_length="total", merged=False):
    integers = dict.fromkeys(("input_ids", "position_ids"), ("batch", "new"))
    integers["attention_mask"] = "batch", mask_length
    nodes, others = _attention(_PAST, _PRESENT, "attention_mask"), {}
    if merged:
        later, first = (
            subgraph(
                _attention(past, (f"{p}key", f"{p}value"), "attention_mask", p),
                "",
                f"{p}mixed {p}key {p}value",
            )
            for p, past in (("later_", _PAST), ("first_", None))
        )
        nodes = [branch("use_cache_branch", ["mixed", *_PRESENT], later, first)]
        others = {"use_cache_branch": np.array([False])}
    nodes = [*_embedding("input_ids"), *nodes, *_HEAD]
    cache = "batch", 1, "past", WIDTH
    return _model(nodes, integers, _PAST, ["logits", *_PRESENT], cache, **others)


def as_torch():
    """It has neither a mask nor positions, and gives float16 logits for the last position."""
    past, present = ("past.0.key", "past.0.value"), _PRESENT
    nodes = [
        *_counted_positions("tokens", past[0]),
        node("Concat", "axis1 total", "mask_shape", axis=0),
        node("Expand", "one mask_shape", "mask"),
        *_embedding("tokens"),
        *_attention(past, present, "mask"),
        *_HEAD,
        node("Neg", "one", "last"),
        node("Gather", "logits last", "wide", axis=1),
        node("Cast", "wide", "scores16", to=onnx.TensorProto.FLOAT16),
    ]
    return _model(nodes, {"tokens": (1, "new")}, past, [*present, "scores16"], (1, 1, "n", WIDTH))


def as_builder():
    """It has an open head size, and names that only its config explains."""
    nodes = [
        *_counted_positions("ids", "k0"),
        *_embedding("ids"),
        node("Abs", "x", "v"),
        node("ReduceSum", "attention_mask axis1", "count", keepdims=0),
        node("Sub", "count one", "last"),
        node("Cast", "last", "lengths", to=onnx.TensorProto.INT32),
        node("Shape", "attention_mask", "mask_shape"),
        node("Gather", "mask_shape one", "columns"),
        node("Cast", "columns", "length", to=onnx.TensorProto.INT32),
        node(
            "GroupQueryAttention",
            "x x v k0 v0 lengths length",
            "mixed next_k0 next_v0",
            domain="com.microsoft",
            num_heads=1,
            kv_num_heads=1,
            scale=1 / WIDTH,
        ),
        *_HEAD,
    ]
    integers = {"ids": ("batch", "new"), "attention_mask": ("batch", "total")}
    outputs, cache = ["logits", "next_k0", "next_v0"], ("batch", 1, "past", "size")
    model = _model(nodes, integers, ("k0", "v0"), outputs, cache)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return made


def ids_of(text):
    return tokenizer().encode(text, add_special_tokens=False).ids


def write(folder, files):
    """Writes models, JSON, text or bytes by name. None removes a file."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        if isinstance(content, dict):
            content = json.dumps(content, indent=2)
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def companions():
    return {
        "config.json": CONFIG,
        "tokenizer.json": tokenizer().to_str(),
        "tokenizer_config.json": {"bos_token": {"content": "<s>"}, "eos_token": "</s>"},
        "chat_template.jinja": TEMPLATE,
    }
