"""Keeps states in a checkpoint folder, one for each iteration, beside Megatron's own `iter_*` files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .atomic import atomic_write
from .errors import ConfigError, StateError

_NAME = "mimo_loader_state.json"
Folder = str | os.PathLike[str]


def iteration_folder(folder: Folder, iteration: int) -> Path:
    if not isinstance(iteration, int) or iteration < 0:
        raise ConfigError(f"iteration={iteration!r} is not valid: it must be a whole number from 0.")
    return Path(folder) / f"iter_{iteration:07d}"


def saved_iterations(folder: Folder) -> list[int]:
    numbers = (path.parent.name.removeprefix("iter_") for path in Path(folder).glob(f"iter_*/{_NAME}"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def write_state(folder: Folder, iteration: int, state: Mapping[str, Any]) -> None:
    path = iteration_folder(folder, iteration) / _NAME
    try:
        with atomic_write(path) as out:
            out.write(json.dumps(state).encode())
    except OSError as error:
        raise StateError(f"Cannot write {path}: {error.strerror}. Use a folder that is writable.") from error


def read_state(folder: Folder, iteration: int) -> Any:
    path = iteration_folder(folder, iteration) / _NAME
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StateError(
            f"There is no loader state for iteration {iteration} at {path}, and going on without it would "
            f"repeat samples. Resume from an iteration that has one: {saved_iterations(folder)[-5:]}."
        ) from None
    except (OSError, ValueError) as error:
        raise StateError(f"The state {path} is empty or damaged ({error}). Use an earlier one.") from error
