"""Functions that users give as a callable or as `module:function`."""

import inspect
import pkgutil
import sys
import uuid
from collections.abc import Callable
from typing import Any

from ..errors import ConfigError, DataError


class UserFunction:
    """`setting` is the config key that names it, and `here` the trainer's working directory."""

    def __init__(self, given: str | Callable[..., Any], setting: str, here: str) -> None:
        self.setting = setting
        self._function = given if callable(given) else import_named(given, setting, here)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._function(*arguments)
        except DataError:
            raise
        except Exception as error:  # not skipped: it may have a cause that other ranks do not meet
            raise DataError(f"the {self.setting} function raised {error!r}; mend the function or the row") from error

    @property
    def label(self) -> list[Any]:
        """Tells it from other functions: its name, its own code as it was loaded, and plain values bound to it."""
        function = getattr(self._function, "func", self._function)
        bound = [*getattr(self._function, "args", ()), *getattr(self._function, "keywords", {}).values()]
        plain = [value for value in bound if isinstance(value, str | int | float)]
        return [
            getattr(function, "__qualname__", type(function).__qualname__),
            _words(getattr(function, "__code__", None)),
            plain,
        ]

    def identity(self, with_globals: bool = False) -> list[str]:
        """Its module's source, which holds its helpers too, and whatever it has bound.

        `with_globals` adds the values that it names, such as a blocklist that its module reads from a file.
        """
        from datasets.fingerprint import Hasher

        module: Any = inspect.getmodule(getattr(self._function, "func", self._function))
        try:
            source = inspect.getsource(module)
        except (OSError, TypeError):  # typed at a prompt, where the hash below covers its code
            source = ""
        try:
            return [source, Hasher.hash(self._function), *map(Hasher.hash, self._globals() if with_globals else ())]
        except Exception:  # it holds something that cannot be hashed, so nothing built earlier can be trusted
            return [uuid.uuid4().hex]

    def takes(self, count: int) -> bool:
        try:
            inspect.signature(self._function).bind(*[None] * count)
        except TypeError:
            return False
        except ValueError:  # it has no signature to tell by
            pass
        return True

    def _globals(self) -> list[Any]:
        """The values that it names, itself or through the functions of its module."""
        function = getattr(self._function, "func", self._function)
        scope, found, waiting = getattr(function, "__globals__", {}), dict[str, Any](), [function]
        while waiting:
            for name in _names(getattr(waiting.pop(), "__code__", None)) & scope.keys() - found.keys():
                found[name] = inspect.unwrap(scope[name]) if callable(scope[name]) else scope[name]
                if getattr(found[name], "__globals__", None) is scope:
                    waiting.append(found[name])
        return [value for _, value in sorted(found.items()) if not inspect.ismodule(value)]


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


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names, code.co_consts)) if inspect.iscode(code) else set()


def _words(code: Any) -> Any:
    """Its instructions, names and constants, without its place in a file."""
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return [code.co_code, code.co_names, list(map(_words, code.co_consts))] if inspect.iscode(code) else repr(code)
