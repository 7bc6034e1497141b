"""Makes each command's report: plain data for `--json`, and the same data as text."""

import math
from typing import Any, TypeAlias

from msgspec import to_builtins

from tensorkiln.base.target_syntax import format_target
from tensorkiln.base.text import format_shape, quote_all
from tensorkiln.cli.terminal import say, say_listing, say_table, say_wrapped
from tensorkiln.runtime.manifest import Manifest, Package, TensorSpec

Report: TypeAlias = dict[str, Any]


def describe_package(package: Package) -> Report:
    manifest = package.manifest
    return {
        "target": format_target(manifest.target),
        "architecture": manifest.architecture,
        "cpu_features": manifest.cpu_features,
        "inputs": [_describe_tensor(spec) for spec in manifest.inputs],
        "outputs": [_describe_tensor(spec) for spec in manifest.outputs],
        "kernels": len({call.kernel for call in manifest.calls}),
        "calls": to_builtins(list(manifest.calls)),
        "transfers": to_builtins(list(manifest.transfers)),
        "copies": to_builtins(list(manifest.copies)),
        "state": to_builtins(list(manifest.state)),
        **describe_quantising(manifest),
        "memory": {
            "code_bytes": sum(map(len, package.objects)),
            "weight_bytes": package.weights.nbytes,
            "arena_bytes": manifest.arena_bytes,
            "unplanned_bytes": manifest.unplanned_bytes,
        },
    }


def describe_quantising(manifest: Manifest) -> Report:
    return {"quantised": to_builtins(list(manifest.quantised))} if manifest.quantised else {}


def _show_quantising(report: Report) -> None:
    def row(layer: Report) -> list[str]:
        scale = f"2^{math.log2(layer['scale']):.0f}"
        return [layer["node"], scale, f"{layer['weight_error']:.1%}", f"{layer['error']:.1%}"]

    if layers := report.get("quantised"):
        say_listing(["Quantised layer", "Scale", "Weight error", "Result error"], map(row, layers))
        say()


def _show_simulation(report: Report) -> None:
    if report.get("simulated"):
        say("That is the simulator's time. `tensorkiln profile` gives the accelerator's cycles.")


def describe_tuning(package: Package) -> Report:
    calls = package.manifest.calls
    return {
        "kernels_with_records": len(
            {call.kernel for call in calls if call.chosen_by != "estimate"}
        ),
        "plan_applied": any(call.chosen_by == "plan" for call in calls),
    }


def _describe_tensor(spec: TensorSpec) -> Report:
    return {"name": spec.name, "dtype": spec.dtype, "shape": spec.as_declared().shape}


def show_compile(report: Report) -> None:
    _show_quantising(report)
    say(
        f"Wrote {report['package']} for {report['target']} in {report['seconds']:.1f} s: "
        f"{_count(report['kernels'], 'kernel')}, {format_bytes(report['weight_bytes'])} of weights."
    )
    if tuning := report.get("tuning"):
        plan = ", and the graph plan was applied" if tuning["plan_applied"] else ""
        say(f"{tuning['kernels_with_records']} of {report['kernels']} had a tuning record{plan}.")
    for path in report["dumps"].values():
        say(f"Wrote {path}.")


def show_run(report: Report) -> None:
    _show_quantising(report)
    headings = ["Output", "Type", "Shape"]
    rows = [_tensor_row(output) for output in report["outputs"]]
    if check := report.get("check"):
        headings += ["Error", "Check"]
        for row, output in zip(rows, report["outputs"], strict=True):
            row.append("-" if output["error"] is None else f"{output['error']:.1e}")
            row.append(f"MISMATCH: {output['mismatch']}" if output["mismatch"] else "ok")
    say_table(headings, rows)
    say(f"\nLatency: {_duration(report['latency_ms'])} (median of {_conditions(report)})")
    _show_simulation(report)
    if report.get("emulated"):
        say("It ran under qemu, so this time means nothing.")
    if check:
        verdict = "match" if check["passed"] else "DO NOT match"
        say(f"The outputs {verdict} {check['reference']} (tolerance {check['tolerance']:g}).")


def show_bench(report: Report) -> None:
    latency = report["latency_ms"]
    say_table([name.capitalize() for name in latency], [list(map(_duration, latency.values()))])
    say(f"\n{_conditions(report)}")
    _show_simulation(report)


def show_inspect(report: Report) -> None:
    say_wrapped(f"Target: {report['target']}")
    say_wrapped(f"CPU: {' '.join([report['architecture'], *report['cpu_features']])}")
    say()
    for heading, tensors in (("Input", report["inputs"]), ("Output", report["outputs"])):
        say_listing([heading, "Type", "Shape"], map(_tensor_row, tensors))
        say()
    _show_state(report["state"])
    _show_quantising(report)
    _show_kernels(report["calls"])
    if report["transfers"]:
        _show_placement(report)
    _show_copies(report["copies"])
    if any(call["chosen_by"] != "estimate" for call in report["calls"]):
        _show_choices(report["calls"])
    memory = {name: format_bytes(size) for name, size in report["memory"].items()}
    say(f"\n{_count(len(report['calls']), 'call')} of {_count(report['kernels'], 'kernel')}")
    say(f"Code: {memory['code_bytes']}\nWeights: {memory['weight_bytes']}")
    say(f"Intermediate tensors: {memory['arena_bytes']} ({memory['unplanned_bytes']} unshared)")
    for form, code in report.get("code", {}).items():
        say(f"\n==== {form} ====\n{code}")


def _show_state(state: list[Report]) -> None:
    if state:
        rows = ([each["input"], each["output"], each["layout"] or "-"] for each in state)
        say_listing(["State", "Fed from", "Grows in place as"], rows)
        for reason in dict.fromkeys(filter(None, (each["copied_because"] for each in state))):
            names = quote_all(each["input"] for each in state if each["copied_because"] == reason)
            say_wrapped(f"Each run copies {names}, because {reason}.")
        say()


def _show_kernels(calls: list[Report]) -> None:
    def row(call: Report) -> list[str]:
        lists = (", ".join(call[key]) for key in ("results", "operators", "nodes"))
        return [
            call["kernel"],
            call["device"],
            call["algorithm"],
            call["arithmetic"] or "-",
            *lists,
        ]

    headings = ["Kernel", "Device", "Algorithm", "In", "Results"]
    say_listing(headings, map(row, calls), notes=["Fused operators", "ONNX nodes"])


def _show_placement(report: Report) -> None:
    say()
    copies = ([each["tensor"], each["type"], each["to"]] for each in report["transfers"])
    say_listing(["Copy of", "Type", "To the"], copies)
    for call in report["calls"]:
        if reason := call["on_host_because"]:
            say_wrapped(f"{', '.join(call['nodes'])} runs on the host: {reason}.")


def _show_copies(copies: list[Report]) -> None:
    say(f"\nCopies that remain: {len(copies)}")
    for copy in copies:
        nodes = ", ".join(copy["nodes"]) or "A result"
        say_wrapped(f"{nodes} copies {copy['type']}, because {copy['reason']}.", indent="  ")


def _show_choices(calls: list[Report]) -> None:
    def row(call: Report) -> list[str]:
        layer = ("conversion for " if call["is_conversion"] else "") + "".join(call["nodes"][:1])
        cost = "" if call["nanoseconds"] is None else _duration(call["nanoseconds"] / 1e6)
        return [call["choice"], call["chosen_by"], cost, layer, call["runner_up"] or ""]

    say()
    say_listing(["Choice", "Chosen by", "Predicted", "Layer"], map(row, calls), notes=["Runner-up"])
    say(f"\nLayout conversions: {sum(call['is_conversion'] for call in calls)}")


def _tensor_row(tensor: Report) -> list[str]:
    return [tensor["name"], tensor["dtype"], format_shape(tensor["shape"])]


def _conditions(report: Report) -> str:
    return f"{_count(report['runs'], 'run')} on {_count(report['threads'], 'thread')}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(milliseconds: float) -> str:
    return f"{milliseconds:.{4 if milliseconds < 1 else 2}f} ms"


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
