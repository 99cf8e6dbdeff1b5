"""The redirects that Megatron-LM's loop needs on a CPU, on top of megatron-core's."""

import contextlib
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mimo_loader.common import patched

_PACKAGE = "megatron.training"
_BLACKWELL = 10  # for older GPUs, the parser of arguments insists on a CUDA environment variable


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    """From when the package is imported, if it ever is: it needs more than megatron-core's other users have."""
    with contextlib.ExitStack() as undo:
        if _PACKAGE in sys.modules:
            _redirect(undo)
        else:
            finder = _AfterImport(functools.partial(_redirect, undo))
            sys.meta_path.insert(0, finder)
            undo.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _PACKAGE else None
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                del spec.loader.exec_module
                run(module)
                self._then()

            spec.loader.exec_module = exec_module
        return spec


def _redirect(undo: contextlib.ExitStack) -> None:
    arguments, initialize, loop = (
        importlib.import_module(f"{_PACKAGE}.{name}") for name in ("arguments", "initialize", "training")
    )
    start, make_groups = loop.initialize_megatron, initialize._initialize_distributed

    def initialize_distributed(*given: Any, **options: Any) -> Any:
        """It makes no groups without a device, and selects a GPU unless it finds the ranks joined."""
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        with patched(torch.cuda, "device_count", lambda: 1):
            return make_groups(*given, **options)

    redirects: list[tuple[Any, str, Any]] = [
        (arguments, "get_device_arch_version", lambda: _BLACKWELL),
        (initialize, "_initialize_distributed", initialize_distributed),
        (loop, "initialize_megatron", functools.partial(start, allow_no_cuda=True, skip_dependency_compilation=True)),
        (loop, "set_jit_fusion_options", lambda *_, **__: None),
        (loop, "warmup_training_kernels", lambda *_, **__: None),
    ]
    for owner, name, replacement in redirects:
        undo.enter_context(patched(owner, name, replacement))
