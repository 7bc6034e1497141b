"""The results of a race, as Markdown tables."""

import math
import re
import textwrap
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

from benchmarks.peers import ONNXRUNTIME_FORMS

OURS = {
    "tensorkiln": "Tensorkiln",
    "fast": "Tensorkiln, fast",
    "float16": "Tensorkiln, float16 file",
}
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO held to float32"}
"""Those that compute as exactly as our default does."""
LABELS = OURS | PEERS | {"openvino-installed": "OpenVINO as installed"}


def finishers(result):
    """Gives the records of those that ran to the end, with ONNX Runtime in its fastest form."""
    ran = {name: each for name, each in result["records"].items() if "failure" not in each}
    forms = [ran.pop(name) | {"form": name} for name in ONNXRUNTIME_FORMS if name in ran]
    return ran | ({"onnxruntime": min(forms, key=lambda each: each["ms"])} if forms else {})


def faults(results, ours_only=False):
    """Gives a line for each contestant that failed, or whose answer is out of tolerance."""
    for result in results:
        for name, record in result["records"].items():
            if ours_only and name not in OURS:
                continue
            label = LABELS.get(name) or f"ONNX Runtime with {ONNXRUNTIME_FORMS[name]}"
            start = f"{result['title']}: {label}"
            if "failure" in record:
                yield f"{start} failed: {gist(record['failure'])}"
            elif _is_wrong(record):
                yield f"{start} gave a wrong answer, with an error of {record['error']:.1e}."


def report(results, target):
    parts = [_setting(target)]
    if any(PEERS.keys() & result["records"].keys() for result in results):
        parts += _against_peers(results)
    parts += _speed_and_error(results)
    parts += _against(results, "fast", "tensorkiln")
    parts += _against(results, "fast", "openvino-installed")
    parts += _against(results, "float16", "tensorkiln")
    notes = [*_notes(results), *faults(results)]
    if notes:
        parts += ["## Notes", "\n".join(f"- {note}" for note in notes)]
    return "\n\n".join(parts) + "\n"


def _is_wrong(record):
    error = record.get("engine_error", record["error"])
    return math.isinf(error) or error > (record["tolerance"] or math.inf)


def gist(failure):
    if "Traceback (most recent call last)" in failure:
        failure = failure.splitlines()[-1]
    return textwrap.shorten(failure, 400)


def cpu_name():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "An unnamed CPU"


def _setting(target):
    versions = (
        f"{each.name} {each.version}"
        for name in PEERS
        for each in metadata.distributions(name=name)
    )
    return ", ".join([cpu_name(), f"target `{target}`", *versions]) + "."


def _notes(results):
    for result in results:
        if result["note"]:
            yield f"{result['title']} {result['note']}."
        if twin := finishers(result).get("float16"):
            yield (
                f"{result['title']}: the float16 file has an error of {twin['file_error']:.1e} "
                f"under ONNX Runtime too, and we differ from that by {twin['engine_error']:.1e}."
            )
        if "onnxruntime-fixed" in result["records"] and (
            ran := finishers(result).get("onnxruntime")
        ):
            form = ONNXRUNTIME_FORMS[ran["form"]]
            yield f"{result['title']}: ONNX Runtime was fastest with {form}."


def markdown_table(headings, rows):
    lines = [headings, ["---"] + ["--:"] * (len(headings) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(result, name, form):
    """Formats a contestant's record, or says why there is none."""
    if record := finishers(result).get(name):
        return form.format(**record)
    return "failed" if name in result["records"] else "-"


def _time(result, name, form="{ms:.2f}"):
    record = finishers(result).get(name)
    return _cell(result, name, form) + (" (wrong)" if record and _is_wrong(record) else "")


def _counts(record):
    """Says whether a ratio may be claimed for a build of ours."""
    return record is not None and not _is_wrong(record)


def _against_peers(results):
    headings = ["Model", *(f"{LABELS[name]}, ms" for name in ("tensorkiln", *PEERS))]
    headings += ["Speed-up", "Share of peak", "Error", "Compile cold / cached, s"]
    headings += ["Peak memory, ours / ONNX Runtime, MiB"]
    rows, whole_field = [], []
    for result in results:
        ran, speed_up, share = finishers(result), "-", "-"
        own, present = ran.get("tensorkiln"), [name for name in PEERS if name in ran]
        if _counts(own) and present:
            ratio = min(ran[name]["ms"] for name in present) / own["ms"]
            speed_up = f"{ratio:.2f}"
            if len(present) == len(PEERS):
                whole_field.append(ratio)
            else:
                speed_up += f" (over {PEERS[present[0]]} alone)"
        if own and own["operations"]:
            share = f"{own['operations'] / own['ms'] * 1e3 / result['peak_flops']:.0%}"
        rows.append(
            [
                result["title"],
                *(_time(result, name) for name in ("tensorkiln", *PEERS)),
                speed_up,
                share,
                _cell(result, "tensorkiln", "{error:.0e}"),
                _cell(result, "tensorkiln", "{cold_s:.1f} / {cached_s:.1f}"),
                " / ".join(_cell(result, n, "{mib:.0f}") for n in ("tensorkiln", "onnxruntime")),
            ]
        )
    mean = f"{geometric_mean(whole_field):.2f}" if whole_field else "none"
    summary = f"Geometric mean of the speed-up over the faster peer: {mean}"
    if len(whole_field) < len(results):
        summary += f". It counts {len(whole_field)} of {len(results)} models: see the notes"
    return ["## Against the peers", markdown_table(headings, rows), f"{summary}."]


def _speed_and_error(results):
    names = [name for name in LABELS if any(name in result["records"] for result in results)]
    forms = dict.fromkeys(names, "{ms:.2f} / {error:.1e}")
    if "openvino-installed" in forms:
        forms["openvino-installed"] += " in {precision}"
    rows = [[r["title"], *(_time(r, name, forms[name]) for name in names)] for r in results]
    return [
        "## Speed against error, as ms / error",
        markdown_table(["Model", *map(LABELS.get, names)], rows),
    ]


def _against(results, name, other):
    """Compares a narrow build of ours with another contestant, model by model."""
    columns = {"Speed-up": ("ms", "{:.2f}", "{:.2f}")}
    if other in OURS:
        columns["Share of the weights"] = "weight_bytes", "{:,}", "{:.0%}"
        columns["Cold compile, times as long"] = "cold_s", "{:.1f}", "{:.2f}"
    else:
        columns["Share of its error"] = "error", "{:.1e}", "{:.3g}"
    entered = [result for result in results if {name, other} <= result["records"].keys()]
    rows, ratios = [], []
    for result in entered:
        own, theirs = map(finishers(result).get, (name, other))
        if not _counts(own) or not (_counts(theirs) if other in OURS else theirs):
            rows.append([result["title"], *["see the notes"] * len(columns)])
            continue
        ratios.append([])
        rows.append([result["title"]])
        for key, each, form in columns.values():
            above, below = (theirs[key], own[key]) if key == "ms" else (own[key], theirs[key])
            ratios[-1].append(ratio := above / below if below else math.nan)
            rows[-1].append(f"{form.format(ratio)} ({each.format(above)} / {each.format(below)})")
    if ratios:
        means = (math.prod(each) ** (1 / len(each)) for each in zip(*ratios, strict=True))
        cells = (form.format(x) for x, (*_, form) in zip(means, columns.values(), strict=True))
        rows.append([f"Geometric mean, {len(ratios)} of {len(entered)} models", *cells])
    against = "its float32 build" if other in OURS else LABELS[other]
    title = f"## {LABELS[name]}, against {against}"
    return [title, markdown_table(["Model", *columns], rows)] if entered else []
