"""Imports every module of a package, and prints each table that another module's import changed.

Run it as a script, so that nothing of the package has been imported before.
"""

import pkgutil
import sys
from collections import deque
from importlib import import_module
from importlib.machinery import SourceFileLoader


def contents(value):
    if isinstance(value, dict):
        return [(key, contents(item)) for key, item in value.items()]
    return list(map(contents, value)) if isinstance(value, list | set | deque) else id(value)


def tables(module):
    """Returns the contents of the module's containers, and of those of its classes."""
    named = dict(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            named |= {f"{name}.{key}": item for key, item in vars(value).items()}
    return {
        (module, name): (value, contents(value))
        for name, value in named.items()
        if isinstance(value, dict | list | set | deque) and "__" not in name
    }


def changed(earlier):
    return {
        f"{module.__name__}.{name}"
        for (module, name), (table, before) in earlier.items()
        if contents(table) != before
    }


def watch(package):
    execute, running, finished, found = SourceFileLoader.exec_module, [], {}, set()

    def exec_module(loader, module):
        if module.__name__.partition(".")[0] != package:
            return execute(loader, module)
        importers = tables(running[-1]) if running else {}
        running.append(module)
        execute(loader, module)
        finished.update(tables(running.pop()))
        return found.update(changed(importers))

    SourceFileLoader.exec_module = exec_module
    for each in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        if not each.name.startswith("tensorkiln.pytorch."):  # These need torch.
            import_module(each.name)
    return sorted(found | changed(finished))


if __name__ == "__main__":
    print(*watch(sys.argv[1]), sep="\n")
