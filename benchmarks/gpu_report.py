"""Writes what `benchmarks.gpu` has found so far as a page."""

import json
import math
from collections import defaultdict

from benchmarks.gpu_cases import TOLERANCES, Case

OURS = {"own": "Tensorkiln", "libraries": "With libraries"}
CONTESTANTS = OURS | {"eager": "Eager", "compile": "torch.compile", "graph": "In a CUDA graph"}


def read_results(path):
    """By case and contestant. Of several errors, the worst is kept."""
    results = defaultdict(dict)
    for line in path.read_text().splitlines(keepends=True):
        if line.endswith("\n"):
            facts = json.loads(line)
            known = results[Case.parse(facts.pop("case")), facts.pop("contestant")]
            if "error" in facts:
                error = math.inf if math.isnan(facts["error"]) else facts["error"]
                facts["error"] = max(error, known.get("error", 0))
            known.update(facts)
    return results


def wrong_answers(results):
    return [
        (case, name)
        for (case, name), facts in results.items()
        if name in OURS and facts.get("error", 0) > TOLERANCES[case.precision]
    ]


def _table(title, heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, x))} |\n" for x in lines)


def page(description, cases, steps, results):
    wrong, heads = wrong_answers(results), ["Model", "Batch", "Precision", *CONTESTANTS.values()]

    def cell(case, name, fact, form):
        value = results[case, name].get(fact)
        return "" if value is None else f"{value:{form}}" + " WRONG" * ((case, name) in wrong)

    def speed_up(case, name, rival):
        ours, theirs = (results[case, x].get("milliseconds") for x in (name, rival))
        return f"{theirs / ours:.2f}" if ours and theirs and (case, name) not in wrong else ""

    def rows(fact, form):
        return [[*case, *(cell(case, x, fact, form) for x in CONTESTANTS)] for case in cases]

    pairs = [(name, rival) for name in OURS for rival in ("compile", "graph")]
    return "\n".join(
        [
            f"# {description}\n",
            _table("Error against float64", heads, rows("error", ".1e")),
            _table(
                "Median milliseconds, with tensors on the GPU", heads, rows("milliseconds", ".3f")
            ),
            _table(
                "Speed-up",
                [*heads[:3], *(f"{CONTESTANTS[a]} / {CONTESTANTS[b]}" for a, b in pairs)],
                [[*case, *(speed_up(case, *pair) for pair in pairs)] for case in cases],
            ),
            _table(
                "Checks, and other steps that have not passed",
                ["Step", "Outcome", "Seconds", "Last line"],
                [
                    [
                        x.name,
                        x.outcome,
                        round(x.taken),
                        x.last_line.strip("= ")[:160].replace("|", "/"),
                    ]
                    for x in steps
                    if x.log != "race.log" or x.outcome != "passed"
                ],
            ),
        ]
    )
