"""Lets Megatron-Bridge 0.8's training loop run where Transformer Engine and ModelOpt are not installed.

For trying and testing only. The two packages become empty shells that raise when they are used, and the
loop then runs on megatron-core's local layers and torch's Adam. Call `install()` before importing Bridge.
Megatron's checkpoints fit that Adam only inside `mimo_bridge.cpu_mode()`.
"""

import ast
import builtins
import functools
import importlib
import importlib.util
import logging
import sys
import types
from pathlib import Path

_SHELLS = ("transformer_engine", "modelopt")


@functools.cache
def install():
    if all(map(importlib.util.find_spec, _SHELLS)):
        return
    importlib.import_module("megatron.core")
    logging.getLogger("megatron.bridge.utils.import_utils").disabled = True  # a traceback for each absent name
    builtins.__import__ = functools.partial(_import_with_shells, builtins.__import__)
    for package in ("megatron.bridge", "megatron.bridge.models"):
        _register_lazily(package)
    importlib.import_module("megatron.bridge.models.conversion")  # first, because it is part of an import cycle
    checkpointing = importlib.import_module("megatron.bridge.training.checkpointing")
    for name in ("save_modelopt_state", "save_sharded_modelopt_state", "restore_modelopt_state"):
        setattr(checkpointing, name, lambda *_, **__: None)


class _Shell(type):
    """Stands for a module, class or function. It can be subclassed and asked for members, but not called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _shell(f"{cls.__name__}.{name}")


@functools.cache
def _shell(name):
    def refuse(*_, **__):
        raise RuntimeError(f"{name} is only a stand-in here; install the real package to use it.")

    return _Shell(name, (), {"__init__": refuse})


def _import_with_shells(real_import, name, globals=None, locals=None, fromlist=(), level=0):
    """Only Bridge gets the shells. megatron-core must find the packages missing, and so take its local layers."""
    package, importer = name.partition(".")[0], (globals or {}).get("__name__") or ""
    if level == 0 and package in _SHELLS and importer.startswith("megatron.bridge"):
        return _shell(name if fromlist else package)
    return real_import(name, globals, locals, fromlist, level)


def _register_lazily(name):
    """Make a package without running its `__init__`, which imports every model family and their kernels."""
    spec = importlib.util.find_spec(name)
    imports = [node for node in ast.parse(Path(spec.origin).read_text()).body if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: node.module for node in imports for alias in node.names}

    def fetch(member):
        if member not in homes:
            raise AttributeError(member)
        return getattr(importlib.import_module(homes[member]), member)

    package = sys.modules[name] = types.ModuleType(name)
    package.__path__, package.__spec__, package.__getattr__ = spec.submodule_search_locations, spec, fetch
    parent, _, own_name = name.rpartition(".")
    setattr(sys.modules[parent], own_name, package)
