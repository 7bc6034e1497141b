"""Keeps a few CUDA graphs of one model, each for one set of addresses of the caller's tensors."""

from __future__ import annotations

import ctypes
from collections import OrderedDict, deque
from typing import TypeAlias

from tensorkiln.runtime.devices.cuda.driver import CudaDriver
from tensorkiln.runtime.devices.cuda_abi import UNCAPTURABLE, CapturedGraph

GraphWords: TypeAlias = "ctypes.Array[ctypes.c_int64]"
Addresses: TypeAlias = tuple[int, ...]
"""Of each input and output that is used where it lies, and 0 for each of the others."""

MOST_GRAPHS = 8
STALE_RUNS = 64
"""A capture costs many runs, so only a graph that has been idle for so many makes way."""


class GraphCache:
    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self.staged: GraphWords = _empty_graph()
        """The graph that uses none of the caller's addresses. It is always kept."""
        self._graphs: OrderedDict[Addresses, tuple[GraphWords, int]] = OrderedDict()
        """Each with the run that last used it, and in that order."""
        self._missed: deque[Addresses] = deque(maxlen=MOST_GRAPHS)
        self._runs = 0

    def graph_for(self, addresses: Addresses) -> GraphWords | None:
        """Returns a graph, which may be empty, or None if these addresses do not merit one."""
        if not any(addresses):
            return self.staged
        self._runs += 1
        if addresses in self._graphs:
            graph = self._graphs[addresses][0]
            self._graphs.move_to_end(addresses)
        elif len(self._graphs) < MOST_GRAPHS or (addresses in self._missed and self._drop_stale()):
            graph = _empty_graph()
        else:
            self._missed.append(addresses)
            return None
        self._graphs[addresses] = graph, self._runs
        return graph

    def _drop_stale(self) -> bool:
        addresses, (graph, used) = next(iter(self._graphs.items()))
        if self._runs - used < STALE_RUNS:
            return False
        del self._graphs[addresses]
        self._destroy(graph)
        return True

    def close(self) -> None:
        for graph in (self.staged, *(graph for graph, _ in self._graphs.values())):
            self._destroy(graph)

    def _destroy(self, graph: GraphWords) -> None:
        """Destroys a graph. The driver lets a launch of it finish first."""
        if (executable := graph[CapturedGraph.EXECUTABLE]) not in (0, UNCAPTURABLE):
            with self._driver.current() as api:
                api.cuGraphExecDestroy(executable)


def _empty_graph() -> GraphWords:
    return (ctypes.c_int64 * len(CapturedGraph))()
