"""Shows the reports of `tune` and `validate`, while they run and afterwards."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tensorkiln.cli.reports import Report
from tensorkiln.cli.terminal import complain, make_table, say, say_table

_TASK_HEADINGS = ("Task", "Algorithm", "Count", "Trials", "Before, ms", "Now, ms", "Gain")
_KEPT = {
    "plan": "The plan is kept.",
    "default": "The plan measured slower than the default choices, so those are kept.",
    "untuned": "Nothing measured faster than the untuned build, so that is kept.",
}


def _task_row(task: Report) -> list[object]:
    before, after = task["before_ms"], task["after_ms"]
    counts = [task[column] for column in ("task", "algorithm", "count", "trials")]
    return [*counts, f"{before:.3f}", f"{after:.3f}", f"{1 - after / (before or 1):.1%}"]


@contextlib.contextmanager
def live_tasks() -> Iterator[Callable[[str, list[Report]], None]]:
    """Gives an observer that shows how the tasks stand.

    On a terminal, it redraws a table between trials. Elsewhere, it prints a line for each change.
    """
    from rich.console import Console
    from rich.live import Live

    console, start, shown = Console(stderr=True), time.monotonic(), list[list[object]]()

    def log(stage: str, tasks: list[Report]) -> None:
        rows = list(map(_task_row, tasks))
        changed = [row for row, old in zip(rows, shown, strict=False) if row != old]
        news = "".join(f"; {row[0]}: {row[3]} trials, gain {row[-1]}" for row in changed)
        complain(f"[{time.monotonic() - start:4.0f} s] {stage}{news}")
        shown[:] = rows

    if not sys.stderr.isatty():
        yield log
        return
    # A thread that redrew it by the clock would take a core from the kernel being timed.
    with Live(console=console, auto_refresh=False, transient=True) as live:

        def draw(stage: str, tasks: list[Report]) -> None:
            table = make_table(_TASK_HEADINGS, map(_task_row, tasks[: max(console.height - 5, 1)]))
            table.caption = f"{stage} ({time.monotonic() - start:.0f} s)"
            live.update(table, refresh=True)

        yield draw


def show_tune(report: Report) -> None:
    plan, before, after = report["plan"], report["before_ms"], report["after_ms"]
    gain = 1 - after / before
    say_table(_TASK_HEADINGS, map(_task_row, report["tasks"]))
    say(f"\nKernels: {report['trials']:,} trials in {report['search_seconds']:.0f} s.")
    proof = "proven optimal" if plan["is_optimal"] else "not proven optimal"
    say(
        f"Graph: {plan['candidates'] - plan['unmeasured']:,} of {plan['candidates']:,} other "
        f"candidates measured. The plan is {proof} for those costs, and has "
        f"{plan['conversions']} conversion(s)."
    )
    say(
        f"It was predicted at {plan['predicted_ms']:.3f} ms and measured at "
        f"{plan['measured_ms']:.3f} ms, against {plan['default_ms']:.3f} ms without it. "
        + _KEPT[report["kept"]]
    )
    say(f"Latency: {before:.3f} ms before, {after:.3f} ms after, a gain of {gain:.1%}.")
    say(f"Tuned for {report['seconds']:.0f} s. Wrote {report['plot']}.")


def show_verdict(line: Report) -> None:
    parts = [f"{line['verdict']:<12}", line["record"], line["algorithm"]]
    if line["ms"] is not None:
        parts.append(f"{line['ms']:.4f} ms (unscheduled {line['baseline_ms']:.4f} ms)")
    if line["detail"]:
        parts.append(" ".join(line["detail"].split()))
    if line["evidence"]:
        parts.append(f"(saved in {line['evidence']})")
    say("  ".join(parts))


def show_validate(report: Report) -> None:
    for damage in report["unparsable"]:
        say(f"{'unparsable':<12}  {damage}")
    counts = report["counts"] | {"unparsable": len(report["unparsable"])}
    say("\n" + ", ".join(f"{verdict}: {count:,}" for verdict, count in counts.items()))
    say(", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in report["phase_seconds"].items()))
    if report["pruned"]:
        say(f"Wrote {report['pruned']} without the failures.")
