"""Flags that are made from the configs' fields, and how they and a config file come to one command's settings."""

import argparse
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from ..config import LoaderConfig, datasets_of
from ..config.base import Config, nested_config, parse_yaml, read_yaml, types_in
from ..config.secrets import hide
from ..errors import ConfigError
from ..layout import Layout

logger = logging.getLogger("mimo_loader")
TINY_OMNI = "tiny-omni"  # as --hf-model, a new model for the built-in processor
_DEFAULT_LAYOUT = ["images=dp=2", "language=dp=3"]
Flags = Mapping[str, dataclasses.Field[Any]]  # by the key that each sets, with a dot after a section


def _pairs(text: str) -> dict[str, Any]:
    """No error shows the text, which may hold a token."""
    items = [item.partition("=") for item in text.split(",")]
    if not all(equals for _, equals, _ in items):
        raise argparse.ArgumentTypeError("it must be KEY=VALUE pairs, separated by commas")
    try:
        return {key.strip(): parse_yaml(value, f"The value of {key}") for key, _, value in items}
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _filter(text: str) -> str | dict[str, Any]:
    if "=" not in text:
        return text
    matches: dict[str, Any] = {}
    for column, equals, values in (item.partition("=") for item in text.split(",")):
        name, wanted = column.removesuffix("!").strip(), [value.strip() for value in values.split("|")]
        if not equals or name in matches:
            raise argparse.ArgumentTypeError(
                f"{text!r} must name each column once and join its values with |, as in lang=en|de,source!=web"
            )
        matches[name] = {"not": wanted} if column.endswith("!") else wanted
    return matches


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def flags_of(kind: type[Config], prefix: str = "") -> Flags:
    flags: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(kind):
        if nested := nested_config(field):
            flags.update(flags_of(nested, f"{prefix}{field.name}."))
        elif "help" in field.metadata:
            flags[prefix + field.name] = field
    return flags


def add_config_flags(group: Any, flags: Flags, switch: Any = argparse.BooleanOptionalAction) -> None:
    """Add flags for `read_settings` to apply. `switch` is the action of those that take no value."""
    for key, field in flags.items():
        name, help = field.metadata.get("name") or flag_name(field.name), field.metadata["help"].replace("%", "%%")
        if field.type is bool:
            help += " (on)" if field.default else " (off)"
        elif type(field.default) in (int, float, str):
            help += f" ({field.default})"
        parsing = {"action": switch} if field.type in (bool, bool | None) else _parsing(field)
        group.add_argument(name, dest=key, help=help, default=None, **parsing)


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """How argparse reads the field's value. The config checks it, choices too, since it can say why one is refused."""
    wanted = types_in(field.type)
    if choices := [own for own in wanted if isinstance(own, str)]:
        return {"metavar": "|".join(choices)}
    if dict in wanted:
        return {"type": _filter, "metavar": "RULE"} if Callable in wanted else {"type": _pairs, "metavar": "PAIRS"}
    if tuple in wanted:
        return {"type": int, "metavar": "N", "nargs": "+"} if int in wanted else {"type": _names, "metavar": "NAMES"}
    if str not in wanted:
        return {"type": int, "metavar": "N"} if int in wanted else {"type": float, "metavar": "X"}
    alone = {"nargs": "?", "const": True} if bool in wanted else {}
    return {"metavar": field.name.split("_")[-1].upper(), **alone}


def add_loader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loader (defaults in brackets; with no data named, a drawn demo set)")
    add_config_flags(group, flags_of(LoaderConfig))
    group.add_argument(
        "--pack-sequences-in-batch", dest="packing", action="store_const", const="in_batch", help="--packing in_batch"
    )
    group.add_argument("--config", metavar="FILE", help="YAML with the config's keys; flags override it")
    group.add_argument(
        "--component", action="append", metavar="SPEC", help="a module, as in language=pp=2,dp=3; repeat it"
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any other config key, as in order.block_size=64",
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    config: LoaderConfig
    layout: Layout
    train: dict[str, Any]  # the file's section for mimo-sft
    given: frozenset[str]  # the config's keys that the user gave in any way, such as "workers.num_workers"


def read_settings(args: argparse.Namespace, own_flags: Flags | None = None, any_layout: bool = False) -> Settings:
    """With `any_layout`, one rank stands in where no layout is given and the default cannot take the batch sizes."""
    values = read_yaml(args.config) if args.config else {}
    if args.scalable_dp is not None or any(item.startswith("scalable_dp=") for item in args.set):
        values.pop("megatron_mimo_scalable_dp", None)
    # --set overrides the loader's flags, and a command's own flags override --set.
    _apply(values, args, flags_of(LoaderConfig))
    for item in args.set:
        key, equals, text = item.partition("=")
        if not equals:
            raise ConfigError(f"--set {hide(item)} has no value; write KEY=VALUE.")
        _assign(values, key, parse_yaml(text, f"--set {key}"))
    _apply(values, args, own_flags or {})
    sizes, grid = (
        [values.get(f"{kind}_batch_size") for kind in ("micro", "global")],
        Layout.parse(_DEFAULT_LAYOUT).grid_size,
    )
    is_alone = any_layout and any(isinstance(size, int) and size % grid for size in sizes)
    modules, train = (
        values.pop("layout", ["language=dp=1"] if is_alone else _DEFAULT_LAYOUT),
        values.pop("train", None) or {},
    )
    modules = args.component or modules
    if not isinstance(modules, dict | list) or not isinstance(train, dict):
        raise ConfigError("The sections `layout` and `train` must hold keys, as in `language: {dp: 3}`.")
    layout = Layout(modules) if isinstance(modules, dict) else Layout.parse(modules)
    given, whole, grid = _dotted_keys(values), values.get("global_batch_size"), layout.grid_size
    values.setdefault("micro_batch_size", grid if isinstance(whole, int) and whole % (2 * grid) else 2 * grid)
    return Settings(LoaderConfig.from_dict(values), layout, train, given)


def names_no_data(config: LoaderConfig) -> bool:
    first, *others = datasets_of(config)
    return not others and first.path is None and first.name is None


def with_demo_parts(config: LoaderConfig, layout: Layout, announce: bool = True) -> LoaderConfig:
    """Fill in the built-in dataset and processor where none is named. They have sound if a module takes it."""
    from . import demo

    first, has_audio = datasets_of(config)[0], "audio" in layout.modules
    if names_no_data(config):
        path = (demo.mixed_dataset if has_audio else demo.dataset)(config.cache_dir)
        config = dataclasses.replace(config, dataset=dataclasses.replace(first, path=path))
        if announce:
            logger.info(
                "No data is named, so a drawn set of coloured shapes%s is used.", " and tones" if has_audio else ""
            )
    elif config.processor is None and announce:
        logger.warning(
            "No processor is named, so token counts are those of a small built-in one.%s",
            "" if has_audio else " It takes video and sound only if the layout has an `audio` module.",
        )
    if config.processor:
        return config
    return dataclasses.replace(
        config, processor=(demo.omni_processor if has_audio else demo.processor)(config.cache_dir)
    )


def _apply(values: dict[str, Any], args: argparse.Namespace, flags: Flags) -> None:
    typed = [key for key in flags if getattr(args, key) is not None]
    for key in typed:
        section, _ = _section_of(values, key)
        if replaced := flags[key].metadata.get("replaces"):
            section.pop(replaced, None)
    for key in typed:
        _assign(values, key, getattr(args, key))


def _dotted_keys(values: dict[str, Any]) -> frozenset[str]:
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return frozenset([*values, *(f"{name}.{key}" for name, section in sections.items() for key in section)])


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    section, name = _section_of(values, key)
    both_mappings = isinstance(section.get(name), dict) and isinstance(value, dict)
    section[name] = {**section[name], **value} if both_mappings else value


def _section_of(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The mapping that holds a dotted key, and the key's name in it."""
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        if not isinstance(values[section], dict):
            raise ConfigError(f"Cannot set {key}, because {section} is no single mapping; edit the config file.")
        values = values[section]
    return values, name
