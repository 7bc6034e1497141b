"""Runs every node case, rewrites refusals.txt and prints the totals.

    python -m tests.conformance.update [PROCESSES]

A crash or a wrong answer is never listed: it is printed, and the exit status is 1.
"""

import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.conformance.cases import (
    REFUSALS,
    WrongValues,
    case_names,
    check_case,
    is_refusal_by_name,
    load_case,
)
from tests.conformance.unmatchable import is_drawn, why_unmatchable

_HEADER = "# The node cases that are refused. Written by `python -m tests.conformance.update`.\n"


def outcome_of(name):
    """`passed`, `refused`, `unmatchable` or `failed`, and the message."""
    case = load_case(name)
    try:
        check_case(case, "llvm")
    except Exception as error:
        message = " ".join(str(error).split())
        if is_refusal_by_name(error, case):
            return "refused", message
        if isinstance(error, WrongValues) and why_unmatchable(name):
            return "unmatchable", message
        return "failed", f"{type(error).__name__}: {message}"
    if is_drawn(name):
        return "unmatchable", "it matched by chance"
    return ("failed", "it passes, but is listed") if why_unmatchable(name) else ("passed", "")


def main(processes):
    names = case_names()
    with ProcessPoolExecutor(processes) as pool:
        outcomes = dict(zip(names, pool.map(outcome_of, names, chunksize=16), strict=True))

    def lines(wanted):
        return [f"{name}: {why}\n" for name, (kind, why) in outcomes.items() if kind == wanted]

    REFUSALS.write_text("".join([_HEADER, *lines("refused")]))
    totals = Counter(kind for kind, _ in outcomes.values())
    print(*lines("failed"), sep="", end="")
    print(f"{len(names)} cases:", ", ".join(f"{n} {kind}" for kind, n in totals.most_common()))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else len(os.sched_getaffinity(0))))
