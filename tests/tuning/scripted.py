"""A measurer whose times are given, so that a test of a choice needs no clock and no device."""

from functools import cache

import numpy as np

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.database.records import trace_text
from tensorkiln.database.store import Database
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.harness import BuiltKernel
from tensorkiln.tuning.measurer import Measurer, _lineup, _records_of


@cache
def _scheduled(candidate):
    """Its code is never run, so it has none."""
    problem, trace, decisions = candidate.problem, candidate.trace, dict(candidate.decisions)
    if trace is None and candidate.algorithm in algorithms_of(problem.target):
        trace = trace_text(
            algorithms_of(problem.target)[candidate.algorithm].scheduled(problem, decisions).trace
        )
    request = KernelRequest(problem, candidate.algorithm, trace)
    return BuiltKernel(request, candidate.sizes, None, decisions)


class ScriptedMeasurer(Measurer):
    def __init__(self, seconds, database=None):
        """`seconds` is given each kernel that is timed."""
        super().__init__(LocalDevice(), database or Database(), 0)
        self.seconds, self.timed = seconds, []

    def build(self, candidates):
        return [_scheduled(each) for each in candidates]

    def _time(self, groups, copies, timing):
        lineup = _lineup(groups)
        entries = [(group.yardstick, each) for group in groups for each in group.built_kernels]
        self.timed += [each.request for _, each in entries]
        return _records_of(entries, lineup, np.array([list(map(self.seconds, lineup))], float))

    def check(self, built_kernel):
        return None
