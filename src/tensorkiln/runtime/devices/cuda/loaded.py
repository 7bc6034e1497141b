"""Holds a package in one CUDA context: its functions, its weights and the state of its calls."""

from __future__ import annotations

import ctypes
from contextlib import ExitStack

from tensorkiln.base.errors import PackageError
from tensorkiln.runtime.abi import Context
from tensorkiln.runtime.devices.cuda.call_context import CudaCallContext
from tensorkiln.runtime.devices.cuda.driver import CudaDriver
from tensorkiln.runtime.devices.cuda.result_pool import ResultPool
from tensorkiln.runtime.devices.cuda_abi import Queue
from tensorkiln.runtime.devices.loading import load_package
from tensorkiln.runtime.executable import first_draws
from tensorkiln.runtime.library import Library
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.memory import address_of


class LoadedOnGpu:
    def __init__(
        self, driver: CudaDriver, package: Package, library: Library, threads: int, frame_words: int
    ) -> None:
        self.driver, self._package, self._frame_words = driver, package, frame_words
        self.results = ResultPool(driver)
        self.contexts: list[CudaCallContext] = []
        self._idle: list[CudaCallContext] = []
        self._first_draws = first_draws()
        with ExitStack() as held:
            functions, self._weights = held.enter_context(load_package(driver, package))
            driver.finish()  # The upload may still be in flight, and other streams do not wait.
            # What libraries prepare belongs to one CUDA context, so each has its own pool.
            self._pool = library.pool_create(threads)
            if not self._pool:
                raise PackageError("There is no memory for the model's thread pool.")
            held.callback(_destroy_pool, library, self._pool)
            contexts, everything = self.contexts, held.pop_all()
        driver.release_with(self, lambda: _release(driver, contexts, everything))
        self._records = []
        for program in package.manifest.programs:
            words = [len(program.entries), program.pointers, program.words, program.has_checks]
            for entry in program.entries:
                words += functions[entry.name], *entry.threads, entry.dynamic_shared_bytes
            self._records.append((ctypes.c_uint64 * len(words))(*words))
        self._table = (ctypes.c_uint64 * len(self._records))(*map(ctypes.addressof, self._records))

    def take_context(self) -> CudaCallContext:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        manifest, weights = self._package.manifest, address_of(self._package.weights)
        context = CudaCallContext(self.driver, manifest, self._frame_words, self._pool, weights)
        context.words[Context.DEVICE_WEIGHTS] = self._weights
        context.words[Context.DRAWS] = next(self._first_draws)
        context.queue[Queue.PROGRAMS] = ctypes.addressof(self._table)
        self.contexts.append(context)
        return context

    def give_back(self, context: CudaCallContext) -> None:
        self._idle.append(context)


def _destroy_pool(library: Library, pool: int) -> None:
    """Takes the library, and not only its function, so that the code stays mapped until now."""
    library.pool_destroy(pool)


def _release(driver: CudaDriver, contexts: list[CudaCallContext], held: ExitStack) -> None:
    with held:
        driver.finish_every_stream()
        while contexts:
            contexts.pop().close()
