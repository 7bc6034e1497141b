"""The results of a race of decoders, as Markdown."""

from collections.abc import Iterator
from statistics import median

from benchmarks.decoder_turns import GENERATED
from benchmarks.llama_cpp_build import RELEASE
from benchmarks.report import cpu_name, gist, markdown_table

LABELS = {
    "tensorkiln": "Tensorkiln",
    "genai": "ONNX Runtime GenAI",
    "llama.cpp": "llama.cpp",
    "llama.cpp-flash": "llama.cpp, flash attention",
}
PERPLEXITY_TOLERANCE = 0.01
_BYTES = (
    "A token's bytes are the stored weights without the rotary tables, and the cache at that "
    "context: float16 in llama.cpp, and float32 in the others. Peak memory includes Python's."
)


def faults(results: list[dict], ours_only: bool = True) -> Iterator[str]:
    """Gives a line for each failure, and for a perplexity that is out of tolerance."""
    for result in results:
        failures = [("tensorkiln", text) for text in result["failures"]]
        for part in (*result["races"], result.get("start", {"records": {}})):
            failures += [(name, each.get("failure")) for name, each in part["records"].items()]
        for name, text in dict.fromkeys(failures):
            if text and (name == "tensorkiln" or not ours_only):
                yield f"{result['title']}: {LABELS[name]} failed: {gist(text)}"
        if "perplexity" in result and not abs(_excess(result)) <= PERPLEXITY_TOLERANCE:
            yield f"{result['title']}: the perplexity is {_excess(result):+.1%} off ONNX Runtime's."


def report(results: list[dict], target: str, threads: int, instructions: str) -> str:
    parts = [f"{cpu_name()}, target `{target}`, {threads} threads. Figures are medians of turns."]
    records = [race["records"] for result in results for race in result["races"]]
    if versions := {each.get("genai", {}).get("version") for each in records} - {None}:
        parts.append(f"ONNX Runtime GenAI {min(versions)} reads the same file as Tensorkiln.")
        if instructions != "native":
            parts[-1] += " It cannot be held to AVX2, so it does not count as the faster peer."
    if any("llama.cpp" in each for each in records):
        parts.append(
            f"llama.cpp is that of llama-cpp-python {RELEASE}, built with {instructions} "
            "instructions. Every matrix in its file is Q4_0, the tied embedding and head included."
        )
    parts += [_BYTES] if records else []
    rivals = LABELS.keys() - {"tensorkiln"} - ({"genai"} if instructions != "native" else set())
    for result in results:
        parts += [f"## {result['title']}", *_bandwidth(result)]
        for race in result["races"]:
            parts += _race(race, rivals, _best_bandwidth(result))
        parts += [*_start(result), *_perplexity(result)]
    return "\n\n".join([*parts, *faults(results, ours_only=False)]) + "\n"


def _best_bandwidth(result: dict) -> float | None:
    found = result.get("bandwidth")
    return found and max(median(found["rates"]), found["large_rate"])


def _bandwidth(result: dict) -> Iterator[str]:
    if found := result.get("bandwidth"):
        yield (
            f"The machine reads {median(found['rates']) / 1e9:.1f} GB/s from a buffer of "
            f"{found['buffer_bytes'] / 1e6:.0f} MB, and {found['large_rate'] / 1e9:.1f} GB/s from "
            "one of 1 GiB. Shares are of the higher."
        )


def _bytes_at(record: dict, positions: int) -> int:
    return record["weight_bytes"] + positions * record["cache_bytes"]


def _rates(rates: list[float]) -> str:
    return f"{median(rates):,.1f} ({min(rates):,.0f} to {max(rates):,.0f})"


def _race(race: dict, rivals: set[str], bandwidth: float | None) -> Iterator[str]:
    ran = {name: each for name, each in race["records"].items() if "failure" not in each}
    if "prompt" in race:
        yield f"A prompt of {race['prompt']} tokens, and then {GENERATED} generated:"
        stages = {"prompt_rates": "Prompt", "decode_rates": "Decoding"}
    else:
        yield f"Decoding around a context of {race['context']:,} tokens:"
        stages = {"decode_rates": "Decoding"}
    rows = []
    for name, record in ran.items():
        each_token = _bytes_at(record, race["context"])
        reading = each_token * median(record["decode_rates"])
        share = f" ({reading / bandwidth:.0%})" if bandwidth else ""
        costs = [f"{each_token / 1e6:.1f}", f"{reading / 1e9:.1f}{share}"]
        speeds = [_rates(record[stage]) for stage in stages]
        rows.append([LABELS[name], *speeds, *costs, f"{record['peak_bytes'] / 1e6:.0f}"])
    headings = [f"{stage}, tokens/s" for stage in stages.values()]
    yield markdown_table(["Engine", *headings, "MB a token", "GB/s", "Peak MB"], rows)

    if ours := ran.get("tensorkiln"):
        lines = []
        for stage, title in stages.items():
            if speeds := {name: median(ran[name][stage]) for name in ran if name in rivals}:
                best = max(speeds, key=speeds.__getitem__)
                ratio = median(ours[stage]) / speeds[best]
                lines.append(f"{title}: {ratio:.2f} times the faster peer ({LABELS[best]}).")
        bound = 1.2 * _bytes_at(ours, ours["capacity"]) / 1e6 + 100
        lines.append(f"1.2 times our weights and cache, plus 100 MB, is {bound:.0f} MB.")
        yield " ".join(lines)


def _start(result: dict) -> Iterator[str]:
    if "cold_s" in result:
        yield f"A cold compile takes {result['cold_s']:.1f} s, from starting Python to the package."
    if start := result.get("start"):
        yield f"From starting Python to the first token, after a prompt of {start['prompt']}:"
        rows = [
            [LABELS[name], f"{median(record['seconds']):.2f}"]
            for name, record in start["records"].items()
            if "failure" not in record
        ]
        yield markdown_table(["Engine", "Seconds"], rows)


def _excess(result: dict) -> float:
    return result["perplexity"]["tensorkiln"] / result["perplexity"]["onnxruntime"] - 1


def _perplexity(result: dict) -> Iterator[str]:
    if found := result.get("perplexity"):
        yield (
            f"Perplexity over {found['tokens']:,} tokens of Python's language reference is "
            f"{found['tensorkiln']:.3f}, against ONNX Runtime's {found['onnxruntime']:.3f} on the "
            f"same file ({_excess(result):+.2%})."
        )
