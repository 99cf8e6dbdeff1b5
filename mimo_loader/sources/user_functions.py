"""Functions that users give, and the random numbers that make their transforms the same on every rank."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from ..common.hashing import digest
from ..config import DatasetConfig
from ..errors import ConfigError, DataError
from ..media import modalities

HOW_TO_CACHE = (
    "To cache that, set the dataset's `version`, and change it whenever the function's results may change. The "
    "function must be defined at the top of a module, or be given as 'module:function'."
)
_SCRIPTS = ("__main__", "__mp_main__")
ROW = "row"


class UserFunction:
    """`setting` is the config key that names it, and `here` the trainer's working directory."""

    def __init__(self, given: str | Callable[..., Any], setting: str, here: str) -> None:
        self.setting, self._given = setting, given
        self._function = given if callable(given) else import_named(given, setting, here)
        self._inner = getattr(self._function, "func", self._function)  # of a functools.partial
        self._name = getattr(self._inner, "__qualname__", type(self._inner).__qualname__)
        self._source = _source_of(self._inner) if inspect.isfunction(self._inner) else ""

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._function(*arguments)
        except DataError:
            raise
        except Exception as error:  # not skipped: it may have a cause that other ranks do not meet
            raise DataError(f"the {self.setting} function raised {error!r}; mend the function or the row") from error

    @property
    def label(self) -> list[Any]:
        """Tells it from other functions: its name, its source text, and the plain values that a partial binds."""
        bound = [*getattr(self._function, "args", ()), *getattr(self._function, "keywords", {}).values()]
        return [self._name, self._source, [value for value in bound if isinstance(value, str | int | float)]]

    @property
    def imported(self) -> list[str]:
        """What a worker must find when it imports the function. Any other is sent whole, perhaps without its file."""
        is_imported = _is_top_level(self._inner) and self._inner.__module__ not in _SCRIPTS
        return [self._name, self._source if is_imported else ""]

    def cache_key(self, version: str | int | None) -> list[Any] | None:
        """None if its results may not be kept. Lambdas, closures and partials that differ can share one name."""
        name = f"{self._function.__module__}:{self._name}" if _is_top_level(self._function) else None
        name = self._given if isinstance(self._given, str) else name
        return [name, self._source, str(version)] if name and version is not None else None

    def takes(self, count: int) -> bool:
        try:
            inspect.signature(self._function).bind(*[None] * count)
        except TypeError:
            return False
        except ValueError:  # it has no signature to tell by
            pass
        return True


def import_named(name: str, setting: str, here: str, noun: str = "function") -> Callable[..., Any]:
    if here not in sys.path:  # as `python -m` has it, and an installed command does not
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {setting}={name!r}: {error}. Write it as 'module:{noun}', and install that module wherever "
            "the loader runs, also on a service's nodes."
        ) from error


def _is_top_level(function: Any) -> bool:
    return inspect.isfunction(function) and "<" not in function.__qualname__


@functools.cache  # the file may be edited later, and a forked or warm worker still runs what it has loaded
def _source_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError, TokenError):  # typed at a prompt, a wrapped built-in, or its file is half edited
        return ""


class SampleSeed(NamedTuple):
    """All that is random about one use of a sample."""

    seed: int
    dataset: int  # its place in the blend as the run began, which a resume keeps
    row: int
    pass_number: int

    def generator(self, *purpose: object) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(int(digest(*self, *purpose), 16)))


class Transforms:
    """`functions` has that of the row under `ROW`, and each other under its modality's name."""

    def __init__(self, config: DatasetConfig, here: str) -> None:
        settings = {ROW: "transform", **{name: f"{modality.noun}_transform" for name, modality in modalities().items()}}
        self.functions = {
            name: UserFunction(given, setting, here)
            for name, setting in settings.items()
            if (given := getattr(config, setting, None)) is not None
        }
        self.changes_rows = ROW in self.functions

    def of_row(self, row: Any, seed: SampleSeed) -> Any:
        if not self.changes_rows:
            return row
        result = self.functions[ROW](copy_of(row), seed.generator(ROW))
        if not isinstance(result, Mapping | list) and type(result) is not type(row):
            raise DataError(
                f"the transform function returned {str(result)[:60]}; return the row. To leave rows out, use filter"
            )
        return result


def copy_of(value: Any) -> Any:
    """The function may change its row in place, and the stored one must serve the next epoch too. Media are shared."""
    if isinstance(value, Mapping):
        return {key: copy_of(item) for key, item in value.items()}
    return list(map(copy_of, value)) if type(value) is list else value
