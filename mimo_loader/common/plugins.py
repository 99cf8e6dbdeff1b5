"""Finds the modules of a package, so that a new format, schema or family is one new file."""

import functools
import importlib
import pkgutil
from typing import Any


@functools.cache
def discover(package: str) -> dict[str, Any]:
    """The package's modules by name, in alphabetical order."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found)
    return {name: importlib.import_module(f"{package}.{name}") for name in names}
