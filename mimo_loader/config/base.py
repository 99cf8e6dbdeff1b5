"""What all configs share: pydantic checks the fields, its errors are put in our words, and YAML goes both ways."""

import dataclasses
import datetime
import inspect
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack

import pydantic
import yaml

from ..errors import ConfigError, suggest
from .secrets import Secret, hide

_COMMAND_SECTIONS = ("layout", "train")
_STRICT = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    tuple: "a list",
    Callable: "a function",
    type(None): "None",
}
_SHOWN = 200  # characters of a wrong value


class Metadata(TypedDict, total=False):
    ge: float  # the lowest value, for pydantic
    refused: Mapping[Any, str]  # values that other loaders take, each with the reason why this one does not
    secrets: bool  # its credentials are hidden, and whoever needs them calls `reveal`
    for_family: bool  # a model family may read it; configs that agree in these share one loaded processor
    is_flag: bool
    name: str  # of its flag, where that is not the field's own
    replaces: str  # a field that says the same thing otherwise, which the flag takes out of the config file


def setting(default: Any, help: str, **metadata: Unpack[Metadata]) -> Any:
    """A config key. A class as the default stands for a new instance of it.

    `help` goes into docs/settings.md. Brackets at its end say what a default of None comes to.
    """
    if isinstance(default, type):
        return dataclasses.field(default_factory=default, metadata={"help": help, **metadata})
    return dataclasses.field(default=default, metadata={"help": help, **metadata})


def flag(default: Any, help: str, **metadata: Unpack[Metadata]) -> Any:
    """A setting that the commands also take as a flag."""
    metadata["is_flag"] = True
    return setting(default, help, **metadata)


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Config:
    """Each subclass is a frozen pydantic dataclass. Its `__post_init__` may refuse combinations of fields."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _aliases: ClassVar[Mapping[str, str]] = {}
    _hints: ClassVar[Mapping[str, str]] = {}  # for other tools' keys, what to write instead

    def __init_subclass__(cls) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=_STRICT)
        cls.__init__ = _init_with_config_errors(cls)  # type: ignore[method-assign]

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _check_field(cls, given: Any, validate: Callable[[Any], Any], info: Any) -> Any:
        field = cls.__dataclass_fields__[info.field_name]
        for refused, reason in field.metadata.get("refused", {}).items():
            if given == refused:
                raise ConfigError(f"{field.name}={given!r} is not supported: {reason}")
        value = validate(_as_builtin(given, field))
        if isinstance(given, Secret):  # of which pydantic has made plain text
            return given
        return hide(value, field.name) if field.metadata.get("secrets") else value

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """From plain values, as `to_dict` gives them. Nested configs may be dicts, and an unknown key is refused."""
        return cls(**{str(key): value for key, value in values.items()})

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """From a YAML file with the same keys. Its `layout` and `train` sections are left to the commands."""
        return cls.from_dict({k: v for k, v in read_yaml(path).items() if k not in _COMMAND_SECTIONS})

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with *** for each credential. A config that is made from them asks for it when it is used."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def to_yaml(self, path: str | os.PathLike[str] | None = None) -> str:
        """The YAML text, which is also written to `path` if one is given."""
        text = yaml.dump(self.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text


def types_in(annotation: Any) -> list[Any]:
    """All that an annotation names, at any depth: `tuple[int, ...]` names `tuple` and `int`, a Literal its values."""
    inner = [own for argument in typing.get_args(annotation) for own in types_in(argument)]
    return [typing.get_origin(annotation) or annotation, *inner]


def nested_config(field: dataclasses.Field[Any]) -> type[Config] | None:
    return next((own for own in types_in(field.type) if isinstance(own, type) and issubclass(own, Config)), None)


def _as_builtin(value: Any, field: dataclasses.Field[Any]) -> Any:
    """The conversions that lose nothing. pydantic's strict mode makes none, and its lax mode takes "3" for 3."""
    wanted = types_in(field.type)
    if isinstance(value, bool) or callable(value):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, typing.SupportsFloat) and float in wanted:
        raise ValueError("it is no real number, though pydantic would take it for one")
    if isinstance(value, os.PathLike) and str in wanted:
        return os.fspath(value)
    if type(value) is datetime.date:  # as YAML reads 2026-01-31
        return value.isoformat()
    if isinstance(value, list | tuple) and tuple in wanted:
        return tuple(_as_builtin(item, field) for item in value)
    if not isinstance(value, Mapping):
        return value
    if nested := nested_config(field):
        return nested.from_dict(value)
    items = {str(key): item if Any in wanted else _as_builtin(item, field) for key, item in value.items()}
    # JSON writes a number that is a key as text.
    return {int(key) if int in wanted and key.isdecimal() else key: item for key, item in items.items()}


def _init_with_config_errors(kind: type[Config]) -> Any:
    validate: Any = kind.__init__

    def __init__(self: Config, /, **values: Any) -> None:
        for alias, name in kind._aliases.items():
            if alias in values and values.setdefault(name, values[alias]) != values.pop(alias):
                raise ConfigError(f"{alias} and {name} are one setting but differ; keep {name}.")
        try:
            return validate(self, **values)
        except pydantic.ValidationError as error:
            message = _explain(kind, values, error.errors())
        raise ConfigError(message)  # out here it has no context: pydantic's error quotes credentials

    own_self, keywords = inspect.signature(__init__).parameters["self"], inspect.signature(kind).parameters.values()
    __init__.__signature__ = inspect.Signature([own_self, *keywords])  # type: ignore[attr-defined]
    __init__.__qualname__ = f"{kind.__name__}.__init__"
    return __init__


def _explain(kind: type[Config], values: dict[str, Any], errors: Sequence[Any]) -> str:
    fields, first = {field.name: field for field in dataclasses.fields(kind)}, errors[0]
    if unknown := sorted(values.keys() - fields.keys()):  # first, since a misspelt key is also a missing one
        hint = kind._hints.get(unknown[0]) or _nearest_key(unknown[0], fields)
        return f"{kind.__name__} has no key {unknown[0]!r}. {hint}"
    if isinstance(own_error := first.get("ctx", {}).get("error"), ConfigError):
        return str(own_error)
    name = first["loc"][0]
    if first["type"] == "missing":
        return f"{kind.__name__} needs {name}, which has no default; set it."
    field = fields[name]
    holds_options = field.metadata.get("secrets") and dict in types_in(field.type)
    shown = f"{name}={'...' if holds_options else repr(hide(values[name]))[:_SHOWN]}"
    if "ge" in field.metadata and first["type"] in ("greater_than_equal", "finite_number"):
        return f"{shown} is out of range: it must be at least {field.metadata['ge']}."
    if any(error["type"] == "finite_number" for error in errors):
        return f"{shown} is not valid: a number must be finite."
    return f"{shown} is not valid: it must be {_describe(field.type)}."


def _nearest_key(key: str, fields: Mapping[str, dataclasses.Field[Any]]) -> str:
    for name, field in fields.items():
        if (nested := nested_config(field)) and key in [own.name for own in dataclasses.fields(nested)]:
            return f"It belongs under {name!r} ({nested.__name__})."
    return suggest(key, fields)


def _describe(annotation: Any) -> str:
    origin, args = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe, args))
    if origin is Literal:
        return " or ".join(map(repr, args))
    if origin is dict and args[1] is not Any:
        keys = "from whole numbers, " if args[0] is int else ""
        return f"a mapping {keys}whose values are {_describe(args[1])}"
    return _TYPE_NAMES.get(origin) or f"a {origin.__name__}"


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, Secret):
        return str(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "save_pretrained"):
        raise ConfigError(f"Cannot write a {type(value).__name__} to a config; save it, and name its folder.")
    if callable(value):
        name = getattr(value, "__qualname__", "<unnamed>")
        if "<" in name:
            raise ConfigError(f"Cannot write {value!r} to a config; define it at a module's top level.")
        return f"{value.__module__}:{name}"
    return value


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} stands twice; keep one", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        text = node.value.replace("_", "")
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else node.value


class _Dumper(yaml.SafeDumper):
    """Quotes the text that the loader would take for a number."""


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_decimal)
for _kind in (_StrictLoader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), ["0"])
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+\.?\d*[eE][-+]?\d+$"), list("0123456789"))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a credential.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        names_a_value = re.search("undefined (alias|tag)|for the tag", str(error.problem))
        problem = "a value starts with * or !; put it in quotes" if names_a_value else error.problem
        raise ConfigError(f"{origin}{line} is not valid YAML: {problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin} is not valid YAML in UTF-8 or UTF-16: {error}") from None


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = parse_yaml(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from error
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `micro_batch_size: 12`.")
    return values
