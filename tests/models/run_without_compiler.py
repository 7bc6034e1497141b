"""Runs a package where neither `onnx` nor the compiler can be imported.

python run_without_compiler.py PACKAGE FILE.npz...: replaces each file's inputs with the outputs.
"""

import sys

import numpy as np


class RuntimeOnly:
    @staticmethod
    def find_spec(name, path=None, target=None):
        top, _, rest = name.partition(".")
        is_allowed = rest.partition(".")[0] in ("", "api", "base", "hub", "runtime")
        if top in ("onnx", "onnxruntime") or (top == "tensorkiln" and not is_allowed):
            raise ImportError(f"{name} is not to be needed")


if __name__ == "__main__":
    sys.meta_path.insert(0, RuntimeOnly)
    import tensorkiln as tk

    model = tk.load(sys.argv[1])
    for path in sys.argv[2:]:
        with np.load(path) as feeds:
            outputs = model.run(dict(feeds))
        np.savez(path, *outputs)
