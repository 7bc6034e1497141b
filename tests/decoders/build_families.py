"""Builds small seeded decoders with GenAI's model builder: `build_families.py FOLDER [NAME ...]`.

It needs the dependency group `export-models`, and not Tensorkiln. Each model gets a folder of its
own, and one that is there already is kept.
"""

import contextlib
import io
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

VOCABULARY = 320
WINDOW = 8
_COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GEMMA = {"head_dim": 64, "sliding_window": WINDOW, "query_pre_attn_scalar": 48}
_LONG_ROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + n / 16 for n in range(16)],
    "long_factor": [2.0 + n for n in range(16)],
}
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama-untied": ("Llama", {"tie_word_embeddings": False}),
    "llama-ragged": (
        "Llama",
        {"hidden_size": 80, "intermediate_size": 200, "head_dim": 16, "tie_word_embeddings": False},
    ),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "gemma": ("Gemma", {"head_dim": 64, "num_key_value_heads": 1}),
    # The caps are low enough to change the logits of so small a model.
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    # Every sixth layer is global, and those have rotary caches of their own.
    "gemma3": ("Gemma3", _GEMMA | {"num_hidden_layers": 6, "hidden_size": 64}),
    "phi2": ("Phi", {"num_key_value_heads": 4, "partial_rotary_factor": 0.5}),
    "phi3": ("Phi3", {"original_max_position_embeddings": 256}),
    # The test's second cached step is the first with the long factors.
    "phi3-longrope": (
        "Phi3",
        {"original_max_position_embeddings": 20, "rope_parameters": _LONG_ROPE},
    ),
    "mistral": ("Mistral", {"sliding_window": WINDOW}),
}
"""The class in transformers, and what its configuration changes."""

_OWN_EMBEDDING = "shared_embeddings=false", "op_types_to_quantize=MatMul/Gather"
_LLAMA_OPTIONS = {
    "block16": ("int4", "block_size=16"),
    "block64": ("int4", "block_size=64"),
    "block128": ("int4", "block_size=128"),
    "block256": ("int4", "block_size=256", "shared_embeddings=false"),
    # With a shared embedding, the builder writes a file that ONNX Runtime refuses.
    "asymmetric": ("int4", "is_symmetric=false", *_OWN_EMBEDDING),
    "int8": ("int8",),
    "int8-asymmetric": ("int8", "is_symmetric=false"),
    "rtn": ("int4", "algo_config=rtn"),
    "k-quant": ("int4", "algo_config=k_quant"),
    "k-quant-mixed": ("int4", "algo_config=k_quant_mixed"),
    "accuracy1": ("int4", "accuracy_level=1"),
    "accuracy2": ("int4", "accuracy_level=2"),
    "accuracy3": ("int4", "accuracy_level=3"),
    "unshared": ("int4", "shared_embeddings=false"),
    "gather": ("int4", *_OWN_EMBEDDING),
    "pruned": ("int4", "prune_lm_head=true"),
    "separate-qkv": ("int4", "fuse_qkv=false"),
    "fused-gate-up": ("int4", "fuse_mlp_gate_up=true"),
    "qdq": ("int4", "use_qdq=true", "shared_embeddings=false"),
}
MODELS = {
    f"{family}-{precision}": (family, precision)
    for family in FAMILIES
    for precision in ("int4", "fp32")
} | {f"llama-{name}": ("llama", *options) for name, options in _LLAMA_OPTIONS.items()}
"""The family, the builder's precision, and then its extra options."""
MODELS |= {
    f"{name}-full-cache": (*recipe, "windowed_kv_cache=false")
    for name, recipe in MODELS.items()
    if "sliding_window" in FAMILIES[recipe[0]][1]
}


def write_checkpoint(family: str, folder: Path) -> None:
    import torch
    import transformers

    name, changes = FAMILIES[family]
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind(kind.config_class(**_COMMON | changes))
    torch.manual_seed(0)
    # The usual start, with zero biases, unit norms and flat attention, would hide mistakes.
    for label, weights in model.named_parameters():
        if weights.ndim == 2:
            weights.data.normal_(0, weights.shape[1] ** -0.5)
        else:
            is_gain = label.endswith("weight") and "gemma" not in family  # Gemma adds the one.
            weights.data.normal_(float(is_gain), 0.2)
    model.save_pretrained(folder)
    write_tokenizer(folder)


def write_tokenizer(folder: Path) -> None:
    """Writes one that has a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<spare{n}>" for n in range(VOCABULARY - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def respell(family: str, config: Any) -> None:
    """Puts settings where the builder looks for them, which is not where transformers 5 does."""
    if family == "gemma3":
        by_layer = config.rope_parameters
        config.rope_local_base_freq = by_layer["sliding_attention"]["rope_theta"]
        config.rope_parameters = by_layer["full_attention"]
    elif family == "mistral":
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers


def build(name: str, folder: Path) -> None:
    from onnxruntime_genai.models import builder

    family, precision, *options = MODELS[name]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, output, cache = (Path(scratch, each) for each in ("source", "output", "cache"))
        write_checkpoint(family, source)
        arguments = None, str(source), str(output), precision, "cpu", str(cache)
        parsed = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        respell(family, parsed["hf_details"]["hf_config"])
        builder.create_model(*arguments, **parsed)
        output.rename(folder / name)


def main(folder: str, *names: str) -> int:
    Path(folder).mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names or MODELS:
        if not Path(folder, name).exists():
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    build(name, Path(folder))
            except Exception:
                print(f"{name} failed: {traceback.format_exc(-3)}")
                failed.append(name)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
