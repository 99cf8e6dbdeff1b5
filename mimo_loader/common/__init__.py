"""Small tools that know no stage."""

import contextlib
import functools
import importlib
import os
import pkgutil
import threading
from collections.abc import Iterator
from typing import Any


@functools.cache
def discover(package: str) -> dict[str, Any]:
    """The package's modules by name, in alphabetical order."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found)
    return {name: importlib.import_module(f"{package}.{name}") for name in names}


def spread(rows: int, count: int) -> list[int]:
    """At most `count` row numbers, evenly from the first to the last. Frozen, since stored fingerprints rest on it."""
    return sorted({step * (rows - 1) // (count - 1) for step in range(count)})


def fork_safe_lock() -> "threading.RLock":
    """A plain one, since Ctrl-C could keep a wrapper's `__exit__` from releasing it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute of a module, class or object, and put back exactly what was there."""
    own = name in vars(owner)  # and not inherited or absent
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
