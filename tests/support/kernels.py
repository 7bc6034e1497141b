"""Runs a schedule as native code, with every buffer against a page that faults when touched."""

import ctypes
import mmap
import re

import numpy as np

from tensorkiln.assemble.kernels import support_code
from tensorkiln.base.dtypes import INT64
from tensorkiln.codegen.llvm.statements import emit_host, emit_kernel
from tensorkiln.codegen.llvm.support import MAIN
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.ir.evaluate import evaluate, evaluate_index
from tensorkiln.ir.loops import Function, Invoke, Storage, address_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import Context
from tensorkiln.runtime.library import Library
from tensorkiln.schedule import lower

THREADS = 3
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(size):
    """Bytes that read as NaN, and that end at an inaccessible page."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    memory[:pages] = 0xFF
    assert _mprotect(memory.ctypes.data + pages, mmap.PAGESIZE, 0) == 0
    return memory[pages - size : pages]


class Native:
    def __init__(self, schedule, target, symbols=()):
        self.schedule, self.function = schedule, lower(schedule, "kernel", symbols)
        self.emitted = emit_kernel(self.function, target.cpu)
        count = 1 + len(self.function.buffers) + len(symbols)
        context, frame = Tensor("context", (1,), INT64), Tensor("frame", (count,), INT64)
        call = Invoke("kernel", (address_of(context), *(frame[n] for n in range(count))))
        main = Function(MAIN, tuple((t, Storage.whole(t)) for t in (context, frame)), (), call)
        self.library = Library(
            [
                support_code(target.cpu),
                compile_ir(emit_host(main, target.cpu), target.cpu, optimise=False).data,
                compile_ir(self.emitted.text, target.cpu).data,
            ]
        )

    def __call__(self, inputs, sizes=None, padding=None):
        """`padding` replaces the zeros that fill up the blocks of the inputs' layouts."""
        sizes, buffers, results = sizes or {}, [], []
        for tensor, storage in self.function.buffers:
            if tensor in self.schedule.outputs:
                shape = [evaluate_index(extent, sizes) for extent in tensor.shape]
                places = storage.layout.pack(
                    np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
                )
                buffers.append(fenced(places.size * tensor.dtype.size).view(tensor.dtype.numpy))
                order = np.argsort(places.ravel())[places.size - np.prod(shape, dtype=int) :]
                results.append((buffers[-1], order, shape))
            else:
                (array,) = evaluate([tensor], inputs, sizes)
                packed = storage.layout.pack(array)
                if padding is not None and packed.size > array.size:
                    packed = np.where(storage.layout.pack(np.ones_like(array)), packed, padding)
                buffers.append(fenced(packed.nbytes).view(packed.dtype))
                buffers[-1][:] = packed.ravel()
        shared, each = (evaluate_index(size, sizes) for size in self.emitted.workspace)
        buffers.insert(0, fenced(shared + THREADS * each))
        words = [b.ctypes.data for b in buffers] + [sizes[s] for s in self.function.symbols]
        context = (ctypes.c_int64 * Context.SLOTS)()
        context[Context.POOL] = self.library.pool_create(THREADS)
        self.library.run(context, (ctypes.c_int64 * len(words))(*words))
        self.library.pool_destroy(context[Context.POOL])
        return [buffer[order].reshape(shape) for buffer, order, shape in results]


def random_inputs(tensors, sizes=None, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [[evaluate_index(extent, sizes or {}) for extent in t.shape] for t in tensors]
    return {
        t: np.asarray(rng.standard_normal(shape) * (1 if t.dtype.is_float else 20)).astype(
            t.dtype.numpy
        )
        for t, shape in zip(tensors, shapes, strict=True)
    }


def assembly(schedule, target, symbols=()):
    text = emit_kernel(lower(schedule, "kernel", symbols), target.cpu).text
    return compile_ir(text, target.cpu, listings=True).listings["asm"]


def innermost_loops(listing, containing):
    """The instructions of each loop of one block that has a line matching `containing`."""
    blocks = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+)", listing, re.MULTILINE)
    loops = []
    for label, text in blocks:
        lines = text.splitlines()
        ends = [n for n, line in enumerate(lines) if line.endswith(label)]
        if ends and any(re.search(containing, line) for line in lines[: ends[0]]):
            loops.append(lines[: ends[0] + 1])
    return loops


def spills(loop):
    """The instructions that move a vector to or from the stack."""
    on_stack = r"[xyz]mm.*\(%r[sb]p\)|\(%rsp\).*[xyz]mm|\bq\d+.*\[(sp|x29)"
    return [line for line in loop if re.search(on_stack, line)]
