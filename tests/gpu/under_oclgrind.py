"""Runs every small layer, or one with a fault planted: `oclgrind python -m` this `[FAULT]`."""

import sys
from unittest.mock import patch

import tensorkiln as tk
from tensorkiln.ir.expr import TRUE
from tensorkiln.targets.gpu import forms
from tensorkiln.targets.gpu.codegen import statements
from tests.gpu.launching import check_schedule, launch
from tests.gpu.layers import LAYERS, scheduled
from tests.support.kernels import random_inputs

if __name__ == "__main__":
    target, fault = tk.Target("opencl"), "".join(sys.argv[1:])
    if fault == "barriers":
        patch.object(statements, "with_barriers", lambda body, closes_branches: body).start()
    if fault == "bounds":
        patch.object(forms, "in_range", lambda index, extent: TRUE).start()
    for name in ["open matmul"] if fault else LAYERS:
        schedule, sizes = scheduled(name, target)
        if fault:
            launch(schedule, target, random_inputs(schedule.inputs, sizes), sizes)
        else:
            check_schedule(schedule, target, sizes)
        print(name)
