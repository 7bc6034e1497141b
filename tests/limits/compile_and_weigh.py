"""Compiles and runs a model, and prints its peak memory in bytes.

python compile_and_weigh.py FOLDER: reads model.onnx and x.npy, and writes y.npy.
"""

import re
import sys
from pathlib import Path

import numpy as np

import tensorkiln as tk

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = tk.compile(folder / "model.onnx")
    np.save(folder / "y.npy", model.run({"x": np.load(folder / "x.npy")})[0])
    # Unlike `getrusage`, this does not start from the parent's peak.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(int(peak[1]) * 1024)
