"""The converters, a module for each family of operators. Importing this registers them all."""

import importlib
import pkgutil

import tensorkiln.ops  # noqa: F401

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
