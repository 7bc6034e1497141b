"""Runs one schedule on a device, with each buffer an allocation of exactly its size."""

import numpy as np

from tensorkiln.ir.evaluate import evaluate, evaluate_index
from tensorkiln.runtime.devices.driver import driver_for
from tensorkiln.runtime.manifest import DeviceProgram
from tensorkiln.schedule import lower
from tensorkiln.targets.gpu.codegen.statements import emit_source
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.kind import kind_of
from tests.support.kernels import random_inputs


def source_of(schedule, target, symbols=()):
    return emit_source(lower(schedule, "kernel", symbols), Gpu.of(target))


def launch(schedule, target, inputs, sizes):
    function, driver = lower(schedule, "kernel", list(sizes)), driver_for(target.to_json())
    emitted = emit_source(function, Gpu.of(target))
    code = kind_of(target).emit(function, target, False).code
    pointers = [driver.allocate(max(n, 1)) for n in (40, evaluate_index(emitted.workspace, sizes))]
    results = []
    for tensor, storage in function.buffers:
        if tensor in schedule.outputs:
            array = np.empty(evaluate_index(storage.size, sizes), tensor.dtype.numpy)
            pointers.append(driver.allocate(array.nbytes))
            shape = [evaluate_index(extent, sizes) for extent in tensor.shape]
            results.append((array, pointers[-1], storage.layout, shape))
        else:
            array = np.ascontiguousarray(storage.layout.pack(evaluate([tensor], inputs, sizes)[0]))
            pointers.append(driver.allocate(array.nbytes))
            driver.upload(pointers[-1], array.ctypes.data, array.nbytes)
    program = DeviceProgram(emitted.entries, len(pointers) - 1, 1 + len(sizes), False)
    with driver.load(target.to_json(), [program], [code]) as functions:
        grids = [
            (functions[entry.name], entry, evaluate_index(blocks, sizes))
            for entry, blocks in zip(emitted.entries, emitted.blocks, strict=True)
        ]
        driver.launch(grids, pointers, [0, *sizes.values()], False)
        for array, pointer, *_ in results:
            driver.download(array.ctypes.data, pointer, array.nbytes)
    for pointer in pointers:
        driver.free(pointer)
    return [layout.unpack(array, shape) for array, _, layout, shape in results]


def check_schedule(schedule, target, sizes=None, tolerance=1e-4):
    """Against the NumPy evaluator, which knows nothing of schedules."""
    sizes = sizes or {}
    inputs = random_inputs([x for x in schedule.inputs if x.stage is None], sizes)
    expected = evaluate(schedule.outputs, inputs, sizes)
    for result, wanted in zip(launch(schedule, target, inputs, sizes), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
