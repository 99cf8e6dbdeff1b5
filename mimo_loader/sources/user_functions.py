"""Functions that users give as a callable or as `module:function`."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from tokenize import TokenError
from typing import Any

from ..errors import ConfigError, DataError

HOW_TO_CACHE = (
    "To cache that, set the dataset's `version`, and change it whenever the function's results may change. The "
    "function must be defined at the top of a module, or be given as 'module:function'."
)
_SCRIPTS = ("__main__", "__mp_main__")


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
