"""Three back ends whose code calls back into Python, so that a test sees what they are asked."""

import ctypes
import math
from collections import Counter

import numpy as np

from tensorkiln.ir.layout import Layout
from tensorkiln.offload import Backend, Code, anything, op

FUNCTIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum}
BAD_DATA = 7
REGIONS, STATES, EVENTS = [], {}, Counter()
_Words = ctypes.POINTER(ctypes.c_int64)


def _memory(region, addresses, tensor):
    address = addresses[(region.inputs + region.outputs).index(tensor)]
    floats = ctypes.c_float * math.prod(tensor.shape)
    return np.ctypeslib.as_array(floats.from_address(address))


def _read(region, addresses, tensor):
    layout = Layout.parse(region.layouts[tensor])
    return layout.unpack(_memory(region, addresses, tensor), tensor.shape).copy()


@ctypes.CFUNCTYPE(ctypes.c_int64, _Words, _Words, _Words, ctypes.c_int64)
def _prepare(state, description, addresses, threads):
    """Only here are the weights read."""
    EVENTS["prepare"] += 1
    region, state[0] = REGIONS[description[0]], max(STATES, default=0) + 1
    weights = {x: _read(region, addresses, x) for x in region.inputs if x.is_constant}
    STATES[state[0]] = region, weights
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, _Words, ctypes.c_int64)
def _run(state, addresses, threads):
    EVENTS["run"] += 1
    region, weights = STATES[state]
    known = weights | {x: _read(region, addresses, x) for x in region.inputs if x not in weights}
    if any(np.isnan(x).any() for x in known.values()):
        return BAD_DATA

    def value(x):
        if x.operator:
            return FUNCTIONS[x.operator](*map(value, x.operands))
        return known[x] if x.scalar is None else np.float32(x.scalar)

    for match in region.matches:
        known[match.result] = value(match.result)
    for x in region.outputs:
        _memory(region, addresses, x)[:] = Layout.parse(region.layouts[x]).pack(known[x]).ravel()
    return 0


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _release(state):
    EVENTS["release"] += 1
    del STATES[state]


def _forwarding(name, callback, result, parameters):
    address = ctypes.cast(callback, ctypes.c_void_p).value
    value, kept = ("", "") if result == "void" else ("%status", "%status =")
    return f"""define internal {result} @{name}({parameters}) {{
      {kept} call {result} inttoptr (i64 {address} to ptr)({parameters})
      ret {result} {value}
    }}
    """


class Toy(Backend):
    def decline(self, match):
        return None

    def generate(self, region):
        REGIONS.append(region)
        return Code(
            "run",
            "prepare",
            "release",
            description=np.int64(len(REGIONS) - 1).tobytes(),
            llvm_ir=_forwarding("prepare", _prepare, "i64", "ptr %a, ptr %b, ptr %c, i64 %d")
            + _forwarding("run", _run, "i64", "ptr %a, ptr %b, i64 %c")
            + _forwarding("release", _release, "void", "ptr %a"),
            errors={BAD_DATA: "it was given NaN"},
        )


def _binary(names):
    return {name: op(name, anything("a"), anything("b")) for name in names.split()}


class Columns(Toy):
    """It takes only column-major tensors, and has a pattern of two nodes."""

    patterns = _binary("add sub") | {"fma": op("mul", anything(), anything()) + anything()}

    def decline(self, match):
        is_weighted = match.pattern == "sub" and match.named["b"].is_constant
        return "it subtracts no weights" if is_weighted else None

    def layouts(self, match, tensor):
        return ["1,0"]


class Rows(Toy):
    patterns = _binary("add sub mul")


class Singles(Toy):
    patterns = _binary("mul max")
    merges = False


BACKENDS = {each.__name__.lower(): each for each in (Columns, Rows, Singles)}
