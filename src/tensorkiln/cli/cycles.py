"""`profile` for VTA: each layer's simulated cycles, and what its three modules were doing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkiln.base.vta import CYCLE_NANOSECONDS, DRAM_BYTES_PER_CYCLE
from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import Session
from tensorkiln.cli.terminal import say, say_table
from tensorkiln.runtime.devices.vta.board import Activity
from tensorkiln.runtime.devices.vta.isa import Module
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.manifest import KernelCall
from tensorkiln.runtime.model import executable_of

_WIDTH = 64
_SHADES = " .:=#"


def profile_cycles(session: Session) -> Report:
    """One run is enough, as cycles depend on nothing but the instructions."""
    executable = executable_of(session.model)
    assert isinstance(executable, Executable) and executable.device
    executable.run(session.feeds)
    nanoseconds = executable.time_calls(session.feeds)[:, 0].tolist()
    layers, on_host = [], 0
    for call, lap in zip(executable.manifest.calls, nanoseconds, strict=True):
        if call.device == "vta":
            layers.append(_describe(call, executable.device.functions[call.kernel].activity))
        else:
            on_host += lap
    cycles = sum(layer["cycles"] for layer in layers)
    return {
        "simulated": True,
        "cycles": cycles,
        "utilisation": sum(x["counters"]["gemm_counter"] for x in layers) / (cycles or 1),
        "host_ms": on_host / 1e6,
        "layers": layers,
    }


def _describe(call: KernelCall, activity: Activity) -> Report:
    counters = activity.counters
    computing = sum(count for name, count in counters.items() if name.endswith("_counter"))
    return {
        "kernel": call.kernel,
        "nodes": call.nodes,
        "results": call.results,
        "cycles": activity.cycles,
        "bound": max(computing, -(-(call.traffic_bytes or 0) // DRAM_BYTES_PER_CYCLE)),
        "utilisation": counters["gemm_counter"] / activity.cycles,
        "dram_bytes": sum(count for name, count in counters.items() if name.endswith("_nbytes")),
        "counters": counters,
        "timeline": {
            module.name.lower(): [list(x[1:]) for x in activity.timeline if x.module == module]
            for module in Module
        },
    }


def show_cycles(report: Report) -> None:
    say_table(
        ["Cycles", "Over bound", "GEMM busy", "DRAM KiB", "Result", "Layer"],
        (
            [
                f"{layer['cycles']:,}",
                f"{layer['cycles'] / layer['bound']:.2f}",
                f"{layer['utilisation']:.0%}",
                f"{layer['dram_bytes'] / 1024:,.0f}",
                layer["results"][0].partition("{")[0],
                layer["nodes"][0],
            ]
            for layer in report["layers"]
        ),
    )
    for layer in report["layers"]:
        say(f"\n{layer['nodes'][0]}")
        for module, spans in layer["timeline"].items():
            say(f"  {module:8}|{_shaded(spans, layer['cycles'])}|")
    say(
        f"\nSimulated: {report['cycles']:,} cycles, GEMM busy for {report['utilisation']:.0%}. "
        f"Kernels on the host: {report['host_ms']:.2f} ms."
    )


def _shaded(spans: list[list[Any]], cycles: int) -> str:
    """Darker where the module was busier."""
    edges, busy = np.linspace(0, cycles, _WIDTH + 1), np.zeros(_WIDTH + 1)
    for start, end, _ in spans:
        busy += np.clip(edges, start, end) - start
    shares = np.diff(busy) * _WIDTH / cycles
    return "".join(_SHADES[int(np.ceil(round(share * (len(_SHADES) - 1), 3)))] for share in shares)


def cycle_trace(report: Report) -> dict[str, Any]:
    """Every instruction, with a track for each module, in the Trace Event Format."""

    def events() -> Iterator[Report]:
        first, scale = 0, CYCLE_NANOSECONDS / 1e3
        for track, module in enumerate(Module):
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": 1,
                "tid": track,
                "args": {"name": module.name.lower()},
            }
        for layer in report["layers"]:
            for track, spans in enumerate(layer["timeline"].values()):
                for start, end, name in spans:
                    timing = {"ts": (first + start) * scale, "dur": (end - start) * scale}
                    yield {
                        "ph": "X",
                        "name": name,
                        "cat": layer["nodes"][0],
                        "pid": 1,
                        "tid": track,
                        **timing,
                    }
            first += layer["cycles"]

    return {"traceEvents": list(events()), "displayTimeUnit": "ms"}
