"""The results of a race, as a table and as a bar chart."""

import statistics

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def speed_up(result):
    """Over the faster peer."""
    return min(result[peer]["ms"] for peer in PEERS if peer in result) / result["tensorkiln"]["ms"]


def write_table(results, path):
    headings = ["Model", "Tensorkiln, ms", *(f"{peer}, ms" for peer in PEERS.values())]
    headings += ["Speed-up", "Share of peak", "Error", "Compile cold / cached, s"]
    headings += ["Peak memory, ours / ONNX Runtime, MiB"]
    rows = [headings, ["---"] + ["--:"] * (len(headings) - 1)]
    for result in results:
        own = result["tensorkiln"]
        times = (f"{result[e]['ms']:.2f}" if e in result else "-" for e in ("tensorkiln", *PEERS))
        rows.append(
            [
                result["title"],
                *times,
                f"{speed_up(result):.2f}",
                f"{result['peak_share']:.0%}" if result["peak_share"] else "-",
                f"{own['error']:.0e}",
                f"{result['cold_s']:.1f} / {result['cached_s']:.1f}",
                f"{own['mib']:.0f} / {result['onnxruntime']['mib']:.0f}",
            ]
        )
    mean = statistics.geometric_mean(map(speed_up, results))
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    text += f"\nGeometric mean of the speed-up over the faster peer: {mean:.2f}\n"
    path.write_text(text)
    return text


def write_chart(results, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1 + 0.55 * len(results)), layout="constrained")
    axes = figure.subplots()
    engines = {"tensorkiln": "Tensorkiln", **PEERS}
    colours = ("#d9581e", "#55606e", "#aab2bd")
    for slot, ((name, label), colour) in enumerate(zip(engines.items(), colours, strict=True)):
        ran = [(row, result) for row, result in enumerate(results) if name in result]
        speeds = [result["onnxruntime"]["ms"] / result[name]["ms"] for _, result in ran]
        bars = axes.barh(
            [row + 0.27 * (slot - 1) for row, _ in ran], speeds, 0.25, label=label, color=colour
        )
        axes.bar_label(
            bars, [f"{result[name]['ms']:.1f} ms" for _, result in ran], padding=2, fontsize=7
        )
    axes.set_yticks(range(len(results)), [result["title"] for result in results])
    axes.set_xlabel("Speed relative to ONNX Runtime (longer is faster)")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
