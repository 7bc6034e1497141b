"""Reports where a model's time goes, kernel by kernel."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import Session
from tensorkiln.cli.terminal import say, say_table
from tensorkiln.runtime.manifest import KernelCall
from tensorkiln.runtime.model import executable_of

if TYPE_CHECKING:
    from tensorkiln.tuning.roofline import Roofline

_WARM_UP_RUNS = 3
_NODES_SHOWN = 2


def profile_session(session: Session, at_least: int, seconds: float) -> Report:
    from tensorkiln.base.target import Target
    from tensorkiln.tuning.roofline import measure_roofline

    executable = executable_of(session.model)
    is_cpu = not executable.manifest.has_device
    roofline = measure_roofline(Target().cpu, executable.threads) if is_cpu else None
    laps, deadline = list[Array](), time.perf_counter() + seconds
    while len(laps) < _WARM_UP_RUNS + at_least or time.perf_counter() < deadline:
        laps.append(executable.time_calls(session.feeds))
    nanoseconds, launches = np.median(laps[_WARM_UP_RUNS:], axis=0).T
    calls = zip(executable.manifest.calls, nanoseconds.tolist(), launches.tolist(), strict=True)
    described = [_describe(call, lap, int(count), roofline) for call, lap, count in calls]
    return {
        "runs": len(laps) - _WARM_UP_RUNS,
        "threads": executable.threads,
        "peak_gflops": roofline.flops_per_second / 1e9 if roofline else None,
        "peak_gbps": roofline.bytes_per_second / 1e9 if roofline else None,
        "total_ms": float(nanoseconds.sum()) / 1e6,
        "calls": described,
        "kinds": _totals(described),
    }


def _totals(calls: list[Report]) -> list[Report]:
    """Adds up the calls of each algorithm and windows, the slowest first."""
    kinds: dict[tuple[str, tuple[str, ...]], Report] = {}
    for call in calls:
        empty = {"algorithm": call["algorithm"], "windows": call["windows"], "launches": 0, "ms": 0}
        kind = kinds.setdefault((call["algorithm"], call["windows"]), empty)
        kind["launches"] += call["launches"]
        kind["ms"] += call["ms"]
    return sorted(kinds.values(), key=lambda kind: -kind["ms"])


def _describe(
    call: KernelCall, nanoseconds: float, launches: int, roofline: Roofline | None
) -> Report:
    report: Report = {
        "kernel": call.kernel,
        "device": call.device,
        "algorithm": call.algorithm,
        "arithmetic": call.arithmetic,
        "operators": call.operators,
        "windows": call.windows,
        "nodes": call.nodes,
        "results": call.results,
        "launches": launches,
        "ms": nanoseconds / 1e6,
    }
    rates: dict[str, float | None] = dict.fromkeys(("gflops", "gbps", "roofline"))
    if call.operations is not None and call.traffic_bytes is not None and nanoseconds:
        flops, traffic = call.operations * launches, call.traffic_bytes * launches
        share = roofline.least_seconds(flops, traffic) * 1e9 / nanoseconds if roofline else None
        rates = {"gflops": flops / nanoseconds, "gbps": traffic / nanoseconds, "roofline": share}
    return report | rates


def show_profile(report: Report) -> None:
    def rate(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    def share(part: Report) -> str:
        return rate(part["ms"] / report["total_ms"] if report["total_ms"] else None, ".1%")

    def kind_of(part: Report) -> str:
        return f"{part['algorithm']} {', '.join(part['windows'])}".strip()

    def nodes(names: list[str]) -> str:
        more = f" and {len(names) - _NODES_SHOWN} more" if len(names) > _NODES_SHOWN else ""
        return ", ".join(names[:_NODES_SHOWN]) + more

    say_table(
        ["ms", "Share", "GFLOP/s", "GB/s", "Roofline", "Algorithm", "In", "Result", "ONNX nodes"],
        (
            [
                f"{call['ms']:.3f}",
                share(call),
                rate(call["gflops"], ".1f"),
                rate(call["gbps"], ".1f"),
                rate(call["roofline"], ".0%"),
                kind_of(call),
                call["arithmetic"] or "-",
                ", ".join(call["results"]),
                nodes(call["nodes"]),
            ]
            for call in sorted(report["calls"], key=lambda call: -call["ms"])
        ),
    )
    say("")
    say_table(
        ["ms", "Share", "Launches", "Kind"],
        ([f"{x['ms']:.3f}", share(x), str(x["launches"]), kind_of(x)] for x in report["kinds"]),
    )
    say(f"\nIn kernels: {report['total_ms']:.3f} ms (medians of {report['runs']} runs)")
    if report["peak_gflops"] is None:
        say("These are the device's own times. Copies, and gaps between launches, are not in them.")
        return
    say(
        f"Roofline on {report['threads']} thread(s): {report['peak_gflops']:.0f} GFLOP/s in "
        f"float32, {report['peak_gbps']:.0f} GB/s from memory"
    )


def chrome_trace(report: Report) -> dict[str, Any]:
    """Lays the calls end to end, in program order, in the Trace Event Format, for Perfetto."""
    events, start = [], 0.0
    for call in report["calls"]:
        name, duration = " ".join(call["operators"]), call["ms"] * 1e3
        timing = {"ph": "X", "ts": start, "dur": duration, "pid": 1, "tid": 1}
        events.append({"name": name, "cat": call["algorithm"], **timing, "args": call})
        start += duration
    return {"traceEvents": events, "displayTimeUnit": "ms"}
