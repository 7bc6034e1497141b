"""Calls an exported library as a C program would, and runs its example program."""

import ctypes
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int64, c_size_t, c_void_p

import numpy as np

OK, BAD_ARGUMENT, BAD_INPUT, OUT_OF_MEMORY, UNSUPPORTED_CPU = range(5)


class Info(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("dtype", c_char_p), ("element_bytes", c_size_t)),
        *(("rank", c_size_t), ("shape", POINTER(c_int64)), ("size_names", POINTER(c_char_p))),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("dtype", c_char_p), ("rank", c_size_t)),
        *(("shape", POINTER(c_int64)), ("data", c_void_p)),
    )

    @classmethod
    def of(cls, array, **changes):
        shape = changes.pop("shape", array.shape)
        fields = {"dtype": array.dtype.name.encode(), "data": array.ctypes.data} | changes
        tensor = cls(rank=len(shape), shape=(c_int64 * len(shape))(*shape), **fields)
        tensor.array = array
        return tensor

    def copy(self):
        array = np.empty(self.shape[: self.rank], self.dtype.decode())
        ctypes.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class CError(Exception):
    """Its arguments are the status and the last error."""


class CLibrary:
    def __init__(self, path, name):
        self._library, self._name = ctypes.CDLL(str(path)), name

    def call(self, function, *arguments, result=ctypes.c_int):
        function = self._library[f"{self._name}_{function}"]
        function.restype = result
        return function(*arguments)

    def checked(self, function, *arguments):
        if status := self.call(function, *arguments):
            raise CError(status, self.call("last_error", result=c_char_p).decode())

    def describe(self, role):
        count = c_size_t()
        return self.call(role, byref(count), result=POINTER(Info))[: count.value]

    def create(self, threads=0):
        instance = c_void_p()
        self.checked("create", threads, byref(instance))
        return instance

    def run(self, instance, tensors):
        inputs = (Tensor * len(tensors))(*tensors)
        outputs = (Tensor * len(self.describe("outputs")))()
        counts = c_size_t(len(inputs)), c_size_t(len(outputs))
        self.checked("run", instance, inputs, counts[0], outputs, counts[1])
        return list(outputs)

    def compute(self, instance, feeds):
        return [output.copy() for output in self.run(instance, [*map(Tensor.of, feeds.values())])]


def run_example(command, size, feeds, like, folder):
    """The outputs of an example program, which must print the types and shapes of `like`."""
    for number, array in enumerate(feeds.values()):
        array.tofile(folder / f"input{number}.bin")
    done = subprocess.run([*command, str(size), folder], capture_output=True, text=True, env={})
    assert done.returncode == 0, done.stderr
    printed = [line.rpartition(": ")[2] for line in done.stdout.splitlines()[-len(like) :]]
    assert printed == [f"{x.dtype} {list(x.shape)}" for x in like]
    return [
        np.fromfile(folder / f"output{number}.bin", x.dtype).reshape(x.shape)
        for number, x in enumerate(like)
    ]
