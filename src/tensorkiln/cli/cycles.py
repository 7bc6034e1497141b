"""Profiles a simulated device: each layer's cycles, and what its modules were doing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import Session
from tensorkiln.cli.terminal import say, say_table
from tensorkiln.runtime.devices.driver import SimulatedDriver
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.model import executable_of

_WIDTH = 64
_SHADES = " .:=#"


def profile_cycles(session: Session) -> Report:
    """Reports each layer's cycles.

    One timed run is enough, as only the instructions decide them.
    """
    executable = executable_of(session.model)
    assert isinstance(executable, Executable) and executable.device
    driver, functions = executable.device.driver, executable.device.functions
    assert isinstance(driver, SimulatedDriver)
    executable.run(session.feeds)
    nanoseconds = executable.time_calls(session.feeds)[:, 0].tolist()
    layers, on_host = [], 0
    for call, lap in zip(executable.manifest.calls, nanoseconds, strict=True):
        if call.kernel in functions:
            layer: Report = {"kernel": call.kernel, "nodes": call.nodes, "results": call.results}
            layers.append(layer | driver.cycles_of(functions[call.kernel], call.traffic_bytes or 0))
        else:
            on_host += lap
    cycles = sum(layer["cycles"] for layer in layers)
    return {
        "simulated": True,
        "cycles": cycles,
        "cycle_ns": driver.cycle_nanoseconds,
        "utilisation": sum(x["utilisation"] * x["cycles"] for x in layers) / (cycles or 1),
        "host_ms": on_host / 1e6,
        "layers": layers,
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
    """Draws a module's timeline as a row of characters, darker where it was busier."""
    edges, busy = np.linspace(0, cycles, _WIDTH + 1), np.zeros(_WIDTH + 1)
    for start, end, _ in spans:
        busy += np.clip(edges, start, end) - start
    shares = np.diff(busy) * _WIDTH / cycles
    return "".join(_SHADES[int(np.ceil(round(share * (len(_SHADES) - 1), 3)))] for share in shares)


def cycle_trace(report: Report) -> dict[str, Any]:
    """Returns every instruction, with a track for each module, in the Trace Event Format."""

    def events() -> Iterator[Report]:
        first, scale = 0, report["cycle_ns"] / 1e3
        for track, module in enumerate(report["layers"][0]["timeline"] if report["layers"] else ()):
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": 1,
                "tid": track,
                "args": {"name": module},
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
