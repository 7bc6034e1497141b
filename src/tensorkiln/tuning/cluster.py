"""Runs trials on the Dask workers that advertise a key."""

from __future__ import annotations

import logging
import pickle
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from tensorkiln.base.errors import DeviceError
from tensorkiln.base.fingerprint import source_fingerprint
from tensorkiln.base.text import quote_all
from tensorkiln.tuning.cluster_address import Cluster, checked_address
from tensorkiln.tuning.devices import Device, Hardware, LocalDevice
from tensorkiln.tuning.trial import Outcome, Trial, TrialFailure

CONNECT_SECONDS = 5.0
RETURN_SECONDS = 20.0
"""How long trials wait for a worker once the last one with the key has gone."""

_one_at_a_time = threading.Lock()


def open_device(cluster: Cluster | None) -> Device:
    if cluster is None:
        return LocalDevice()
    if not isinstance(cluster, Cluster):
        raise DeviceError(f"A cluster is a tensorkiln.Cluster, not {type(cluster).__name__}.")
    return ClusterDevice(cluster)


class ClusterDevice(Device):
    advice = "Name the workers' CPU in --target, with -mtriple, -mcpu and -num-cores."

    def __init__(self, cluster: Cluster) -> None:
        self._key, self._address = cluster.device_key, checked_address(cluster)
        try:
            import distributed
        except ImportError:
            raise DeviceError(
                "A cluster needs Dask. Install Tensorkiln with its `cluster` extra."
            ) from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Its errors become ours.
        self._dask: Any = distributed
        try:
            self._client = self._dask.Client(
                self._address,
                timeout=CONNECT_SECONDS,
                security=self._security(cluster),
                set_as_default=False,
            )
        except (OSError, RuntimeError, TimeoutError) as error:
            cause = error.__cause__ or error
            raise DeviceError(f"Cannot reach the scheduler at {self._address}: {cause}") from None
        try:
            self._workers = self._with_key(explain=True)
            self.hardware = [self._describe(worker) for worker in self._workers]
        except BaseException:
            self.close()
            raise

    def _security(self, cluster: Cluster) -> Any:
        if cluster.tls_cert is None:
            return self._dask.Security(require_encryption=False)
        files = map(str, (cluster.tls_ca_file, cluster.tls_cert, cluster.tls_key))
        names = ("tls_ca_file", "tls_client_cert", "tls_client_key")
        return self._dask.Security(require_encryption=True, **dict(zip(names, files, strict=True)))

    def _with_key(self, explain: bool = False) -> list[str]:
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        offered = {address: info.get("resources", {}) for address, info in workers.items()}
        found = sorted(address for address, keys in offered.items() if keys.get(self._key, 0) >= 1)
        if explain and not found:
            keys = sorted({key for keys in offered.values() for key in keys})
            others = f"Its keys are {quote_all(keys)}." if keys else "No worker has any key."
            raise DeviceError(
                f"No worker of {self._address} has the key {self._key!r}. {others} "
                "Start one with `dask worker --resources KEY=1`."
            )
        return found

    def _describe(self, worker: str) -> Hardware:
        try:
            fingerprint, hardware = self._client.run(_describe_worker, workers=[worker])[worker]
        except Exception as error:  # Whatever the worker raised arrives as it was.
            raise DeviceError(
                f"The worker {worker} cannot run Tensorkiln ({type(error).__name__}: {error}). "
                "Install this release there."
            ) from None
        if fingerprint != source_fingerprint():
            raise DeviceError(f"The worker {worker} has another release of Tensorkiln than this.")
        described: Hardware = replace(hardware, name=f"The worker {worker}")
        return described

    def run(self, trials: Sequence[Trial]) -> list[Outcome]:
        # The scheduler gives a lost worker's trials to another, and the key keeps them apart.
        futures = [
            self._client.submit(
                _attempt, pickle.dumps(trial), trial.limit, resources={self._key: 1}, pure=False
            )
            for trial in trials
        ]
        return [self._outcome(future) for future in futures]

    def _outcome(self, future: Any) -> Outcome:
        last_seen = time.monotonic()
        while True:
            try:
                reply = future.result(timeout=1)
                return reply if isinstance(reply, TrialFailure) else list(pickle.loads(reply))
            except TimeoutError:
                pass
            except self._dask.KilledWorker:
                return TrialFailure("crashed: every worker that took it was lost.")
            except Exception as error:
                raise self._lost(error) from None
            try:
                last_seen = time.monotonic() if self._with_key() else last_seen
            except Exception as error:
                raise self._lost(error) from None
            if time.monotonic() - last_seen > RETURN_SECONDS:
                raise DeviceError(f"Every worker with the key {self._key!r} has been lost.")

    def _lost(self, error: Exception) -> DeviceError:
        return DeviceError(f"The cluster at {self._address} failed: {type(error).__name__} {error}")

    def close(self) -> None:
        with suppress(OSError, TimeoutError):
            self._client.close(timeout=CONNECT_SECONDS)


def _describe_worker() -> tuple[str, Hardware]:
    return source_fingerprint(), Hardware.here()


@cache
def _workers_device() -> LocalDevice:
    return LocalDevice()


def _attempt(job: bytes, seconds: float | None) -> bytes | TrialFailure:
    """Runs a trial in a child of this worker, so that a crash or a hang loses only the child."""
    with _one_at_a_time:
        return _workers_device().attempt(job, seconds)
