"""Reports where each node runs, and why no library took it, for `inspect --offloads`."""

from dataclasses import asdict
from pathlib import Path

from tensorkiln.base.compile_options import CompileOptions
from tensorkiln.base.target import Target
from tensorkiln.cli.reports import Report
from tensorkiln.cli.shapes import Shapes
from tensorkiln.cli.terminal import progress_bar, say, say_listing

_OURS = "tensorkiln"


def describe_offloads(
    path: Path, target: Target, shapes: Shapes, database: Path | None, options: CompileOptions
) -> Report:
    with progress_bar() as progress:
        from tensorkiln.database.store import Database
        from tensorkiln.from_onnx import compile_model

        records = Database.open(database) if database else None
        compiled = compile_model(
            path, target, shapes or None, options=options, database=records, progress=progress
        )
    placements = compiled.placements
    regions = {
        library: len({each.region for each in placements if each.library == library})
        for library in (*target.libs, *[target.kind] * target.has_device)
    }
    return {"target": str(target), "regions": regions, "nodes": list(map(asdict, placements))}


def show_offloads(report: Report) -> None:
    nodes = report["nodes"]
    say_listing(
        ["Operator", "Runs on", "Region", "ONNX nodes", "Declined by"],
        (
            [
                node["operator"],
                node["library"] or _OURS,
                node["region"] or "",
                ", ".join(node["nodes"]),
                "; ".join(f"{library} ({reason})" for library, reason in node["declines"].items()),
            ]
            for node in nodes
        ),
    )
    say()
    for library, regions in report["regions"].items():
        taken = sum(node["library"] == library for node in nodes)
        say(f"{library} runs {taken} of {len(nodes)} nodes, in {regions} region(s).")
    if not report["regions"]:
        say("The target names no library. Add one with -libs.")
