"""Modules declare values, and tables are built from those. No import registers anything."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkiln import ops
from tensorkiln.base.declarations import table
from tensorkiln.base.errors import InternalError
from tensorkiln.frontend import converters
from tensorkiln.graph.operator import operators

WATCH = Path(__file__).parents[1] / "support" / "import_watch.py"


def tables_changed_by_importing(package, folder):
    program = f"import runpy; runpy.run_path({str(WATCH)!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, package]
    return subprocess.check_output(command, cwd=folder, text=True).split()


def test_importing_a_module_changes_no_table_of_another():
    # A module's lock must be held across forks from the moment that it exists.
    assert tables_changed_by_importing("tensorkiln", None) == ["tensorkiln.base.forking._guards"]


def test_an_import_that_registers_is_noticed(tmp_path):
    sources = {
        "__init__": "EARLY = []\nfrom toy import first",
        "first": "import toy\ntoy.EARLY.append(1)\nOWN = []\nOWN.append(1)",
        "registry": "NESTED = {'a': {}}\nclass Base:\n    known = set()",
        "user": "from toy import registry as r\nr.NESTED['a'][1] = 2\nr.Base.known.add(1)",
    }
    (tmp_path / "toy").mkdir()
    for name, source in sources.items():
        (tmp_path / "toy" / f"{name}.py").write_text(source)
    changed = ["toy.EARLY", "toy.registry.Base.known", "toy.registry.NESTED"]
    assert tables_changed_by_importing("toy", tmp_path) == changed


@pytest.mark.parametrize("package", [ops, converters])
def test_every_module_of_declarations_is_listed(package):
    prefix = f"{package.__name__}."
    modules = pkgutil.walk_packages(package.__path__, prefix)
    assert set(package.MODULES) == {x.name.removeprefix(prefix) for x in modules if not x.ispkg}


def test_a_table_is_read_only():
    with pytest.raises(TypeError):
        operators()["relu"] = operators()["max"]


def test_two_declarations_may_not_share_a_key():
    assert table(["ab", "ab"], len) == {2: "ab"}
    with pytest.raises(InternalError, match="2 is declared twice"):
        table(["ab", "cd"], len)
