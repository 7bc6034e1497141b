"""The results of a race, as a chart: speed for each model, and speed against error."""

from benchmarks.report import LABELS, finishers

_COLOURS = ("#d9581e", "#f2a541", "#8c2f0d", "#55606e", "#aab2bd", "#3b7dc4")
_LEAST_ERROR = 1e-8
"""An exact answer is drawn here, as the axis is logarithmic."""


def write_chart(results, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colours = dict(zip(LABELS, _COLOURS, strict=True))
    names = [name for name in LABELS if any(name in result["records"] for result in results)]
    heights = 0.8 + 0.16 * sum(len(_entered(result)) + 1 for result in results), 3
    figure = Figure(figsize=(7.5, sum(heights) + 0.6), layout="constrained")
    bars, points = figure.subplots(2, height_ratios=heights)
    row, middles = 0, []
    for result in results:
        ran, entered = finishers(result), _entered(result)
        middles.append(row + (len(entered) - 1) / 2)
        for name in entered:
            if name in ran and "tensorkiln" in ran:
                speed = ran["tensorkiln"]["ms"] / ran[name]["ms"]
                error = max(ran[name]["error"], _LEAST_ERROR)
                points.scatter(error, speed, s=22, color=colours[name])
            else:
                speed = 0
            text = f"{LABELS[name]} failed"
            if name in ran:
                text = "{ms:.1f} ms, error {error:.0e}".format(**ran[name])
            bar = bars.barh(row, speed, 0.9, color=colours[name])
            bars.bar_label(bar, [text], padding=2, fontsize=7)
            row += 1
        row += 1
    speed_label = "Speed over Tensorkiln's default"
    bars.set_yticks(middles, [result["title"] for result in results])
    bars.set_xlabel(f"{speed_label} (longer is faster)")
    bars.invert_yaxis()
    bars.margins(x=0.25, y=0.01)
    points.set(xscale="log", xlabel="Error, with a point for each model", ylabel=speed_label)
    points.set_ylim(bottom=0, top=1.05 * points.get_ylim()[1])
    for axes in (bars, points):
        axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=colours[name], label=LABELS[name]) for name in names]
    figure.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _entered(result):
    return [name for name in LABELS if name in result["records"]]
