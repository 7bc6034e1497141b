"""Holds the events that mark the ends of one context's runs. Results may outlive the model."""

from __future__ import annotations

import ctypes
import time
from functools import partial

from tensorkiln.runtime.devices.cuda.api import Cu
from tensorkiln.runtime.devices.cuda.driver import CudaDriver
from tensorkiln.runtime.devices.cuda_abi import RUNS_IN_FLIGHT

_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.0001


class RunEvents:
    """Keeps a ring of events. A later run may take one over, but it then ends after the earlier."""

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self.handles = (ctypes.c_uint64 * RUNS_IN_FLIGHT)()
        driver.release_with(self, partial(_destroy, driver, self.handles))
        with driver.current() as api:
            for position in range(RUNS_IN_FLIGHT):
                self.handles[position] = driver.made(api.cuEventCreate, Cu.CU_EVENT_DISABLE_TIMING)

    def put_behind(self, stream: int, run: int) -> None:
        """Has the work that a stream is given from now on follow a run, counted from 0."""
        with self._driver.current() as api:
            self._driver.check(api.cuStreamWaitEvent(stream, self.handles[run % RUNS_IN_FLIGHT], 0))

    def wait_for(self, run: int) -> None:
        """Polls, since a signal's handler cannot run while the driver blocks."""
        event, began = self.handles[run % RUNS_IN_FLIGHT], time.monotonic()
        with self._driver.current() as api:
            while (result := api.cuEventQuery(event)) == Cu.CUDA_ERROR_NOT_READY:
                if time.monotonic() - began > _SPIN_SECONDS:
                    time.sleep(_NAP_SECONDS)
        self._driver.check(result)


def _destroy(driver: CudaDriver, handles: ctypes.Array[ctypes.c_uint64]) -> None:
    for event in filter(None, handles):
        driver.api.cuEventDestroy_v2(event)
