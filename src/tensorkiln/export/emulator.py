"""Runs a package's code in a process under qemu, as the caller's side of `c/emulated_main.c`."""

import os
import signal
import socket
import struct
import subprocess
import tempfile
import weakref
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np

from tensorkiln.base.affinity import unpinned
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InputError, InternalError, ToolError
from tensorkiln.export.qemu import qemu_command
from tensorkiln.export.toolchain import Compiler, c_source, find_compiler, link_arguments
from tensorkiln.runtime.manifest import Package

_WORD = struct.Struct("<q")
_MESSAGE = struct.Struct("<3q")


class _Request(IntEnum):
    ALLOCATE = 0
    RELEASE = 1
    WRITE = 2
    READ = 3
    CREATE_POOL = 4
    RUN = 5


class Emulator:
    """Drives an emulated process, for one caller at a time. Addresses are those of that process."""

    def __init__(self, package: Package) -> None:
        command = qemu_command(package.manifest.cpu_features)
        self._channel, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._has_started = False
        with theirs, unpinned(), tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
            self._process = subprocess.Popen(
                [*command, _link(package, Path(folder)), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the caller, which then stops it.
            )
            theirs.close()
            self.close = weakref.finalize(self, _stop, self._process, self._channel, os.getpid())
            self._ask(_Request.READ, 0, 0)  # Once it answers, it no longer needs its file.
        self._has_started = True

    def allocate(self, size: int) -> int:
        """Allocates zeroed memory that ends on a page boundary."""
        return _or_out_of_memory(self._ask(_Request.ALLOCATE, 0, size))

    def release(self, address: int, size: int) -> None:
        self._ask(_Request.RELEASE, address, size)

    def write(self, address: int, array: Array) -> None:
        self._ask(_Request.WRITE, address, array.nbytes, sent=array)

    def read(self, address: int, array: Array) -> None:
        self._ask(_Request.READ, address, array.nbytes, received=array)

    def create_pool(self, threads: int) -> int:
        return _or_out_of_memory(self._ask(_Request.CREATE_POOL, threads, 0))

    def run(self, context: int, frame: int) -> int:
        return self._ask(_Request.RUN, context, frame)

    def _ask(
        self,
        request: _Request,
        first: int,
        second: int,
        sent: Array | None = None,
        received: Array | None = None,
    ) -> int:
        answer = bytearray(_WORD.size)
        try:
            self._channel.sendall(_MESSAGE.pack(request, first, second))
            if sent is not None:
                self._channel.sendall(_bytes_of(sent))
            if received is not None:
                self._receive(_bytes_of(received))
            self._receive(memoryview(answer))
        except ConnectionError:
            raise self._death() from None
        return int(_WORD.unpack(answer)[0])

    def _receive(self, memory: memoryview) -> None:
        while memory:
            if not (count := self._channel.recv_into(memory)):
                raise ConnectionError
            memory = memory[count:]

    def _death(self) -> Exception:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip()
        if self._has_started:
            return InternalError(f"The model's code stopped under qemu ({cause}). {said}")
        return ToolError(f"qemu-aarch64 could not start the model ({cause}). {said}")


def _link(package: Package, folder: Path) -> Path:
    compiler = find_compiler(package.manifest.architecture)
    (folder / "main.o").write_bytes(_main_object(compiler))
    compiler.run(folder, "-o", "model", "main.o", *link_arguments(package, folder))
    return folder / "model"


@cache
def _main_object(compiler: Compiler) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as name:
        Path(name, "main.c").write_text(c_source("emulated_main.c"))
        compiler.run(Path(name), "-O1", "-fPIC", "-c", "main.c", "-o", "main.o")
        return Path(name, "main.o").read_bytes()


def _bytes_of(dense: Array) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data


def _or_out_of_memory(address: int) -> int:
    if not address:
        raise InputError("There is no memory left in the emulated process.")
    return address


def _stop(process: subprocess.Popen[bytes], channel: socket.socket, owner: int) -> None:
    channel.close()
    if os.getpid() == owner:  # After a fork, the parent still uses it.
        process.kill()
        process.wait()
