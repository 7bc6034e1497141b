"""Rules for the source as a whole that the import contracts cannot state."""

import ast
import re
from functools import cache
from pathlib import Path

import tensorkiln
from tensorkiln.base.target_syntax import HOST_KIND, KINDS

SOURCE = Path(tensorkiln.__file__).parent


@cache
def nodes():
    """Returns each node of each module's syntax tree, with the path of its file."""
    trees = {x.relative_to(SOURCE): ast.parse(x.read_bytes()) for x in SOURCE.rglob("*.py")}
    return [(path.as_posix(), node) for path, tree in trees.items() for node in ast.walk(tree)]


def test_no_code_outside_targets_drivers_and_their_libraries_names_a_kind_of_device():
    own = "targets/", "runtime/devices/", "offload/nvidia/"
    kind = re.compile("|".join(KINDS.built_in.keys() - {HOST_KIND} | {"gpu"}), re.IGNORECASE)
    docstrings = {node.value for _, node in nodes() if isinstance(node, ast.Expr)}
    naming = {
        path
        for path, node in nodes()
        if not path.startswith(own) and node not in docstrings
        for _, word in ast.iter_fields(node)
        if isinstance(word, str) and kind.search(word)
    }
    # One lists where each kind is, and the other has the help for --graph-pack.
    assert naming <= {"base/target_syntax.py", "cli/compile_options.py"}


SHARED_NAMES = {
    "Backend": {"backend.py", "offload/interface.py"},  # Both are public.
    "Fail": {"ir/expr.py", "onnxruntime/errors.py"},  # The second is ONNX Runtime's own name.
    "Tensor": {"ir/tensor.py", "offload/interface.py"},  # The second is public.
}


def test_no_other_class_name_is_defined_twice():
    homes = {}
    for path, node in nodes():
        if isinstance(node, ast.ClassDef):
            homes.setdefault(node.name, set()).add(path)
    twice = {name: paths for name, paths in homes.items() if len(paths) > 1}
    assert {name: x for name, x in twice.items() if x != SHARED_NAMES.get(name)} == {}
