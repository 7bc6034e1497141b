"""The converters, a module for each family of operators. Importing this registers them all."""

import importlib
import pkgutil

import tensorkiln.ops  # noqa: F401

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
