"""A Dask scheduler and its workers, as processes that listen on 127.0.0.1 alone."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import distributed

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_PATIENCE = 120


@dataclass
class Farm:
    address: str
    workers: list[subprocess.Popen]
    client: distributed.Client


def wait_for(found):
    deadline = time.monotonic() + _PATIENCE
    while not (result := found()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _address_in(file):
    with suppress(FileNotFoundError, ValueError):
        return json.loads(file.read_text())["address"]


@contextmanager
def farm(folder, keys, tls=None):
    """One worker for each key. `tls` is a certificate that signs itself, and its key."""
    flags, security, processes = [*_LOOPBACK, "--protocol", "tls" if tls else "tcp"], None, []
    if tls:
        cert, key = map(str, tls)
        flags += ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
        security = distributed.Security(
            tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key, require_encryption=True
        )

    def start(*arguments):
        with (folder / f"{len(processes)}.log").open("w") as log:
            command = [sys.executable, "-m", "dask", *map(str, arguments), *flags]
            processes.append(subprocess.Popen(command, stderr=log, cwd=folder, process_group=0))

    try:
        start("scheduler", "--port", 0, "--scheduler-file", folder / "scheduler.json")
        address = wait_for(lambda: _address_in(folder / "scheduler.json"))
        for each in keys:
            start("worker", address, "--nthreads", 1, "--no-nanny", "--resources", f"{each}=1")
        with distributed.Client(address, security=security, set_as_default=False) as client:
            client.wait_for_workers(len(keys), timeout=_PATIENCE)
            yield Farm(address, processes[1:], client)
    finally:
        for process in processes:
            kill(process)
