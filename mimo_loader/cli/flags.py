"""Flags that are made from the configs' fields, and how they and a config file come to one command's settings."""

import argparse
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from ..config import LoaderConfig
from ..config.base import Config, flag, nested_config, parse_yaml, read_yaml, types_in
from ..config.derived import datasets_of, order_kind
from ..config.secrets import hide
from ..errors import ConfigError
from ..layout import Layout

logger = logging.getLogger("mimo_loader")
TINY_OMNI = "tiny-omni"  # as --hf-model, a new model for the built-in processor
DEFAULT_ITERATIONS = 40
_MICRO_BATCH = 12  # without a layout. A run of mimo-sft has as many then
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
        elif "is_flag" in field.metadata:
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
        "--pack-sequences-in-batch",
        dest="packing",
        action="store_const",
        const="in_batch",
        help="Megatron-Bridge's name for --packing in_batch",
    )
    group.add_argument("--config", metavar="FILE", help="a YAML file of config keys; flags override it")
    group.add_argument(
        "--component", action="append", metavar="SPEC", help="one module's sizes, as in language=pp=2,dp=3; repeat it"
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set any config key, as in order.block_size=64",
    )


class RunLength(Config):
    """The keys of the section `train` that `check` and mimo-sft both read."""

    train_iters: int | None = flag(
        None,
        "the optimizer steps in all, counting those before a resume (40 in mimo-sft)",
        replaces="train_full_dataset",
        ge=0,
    )
    train_full_dataset: bool = flag(False, "train for exactly one epoch", replaces="train_iters")

    def __post_init__(self) -> None:
        if self.train_full_dataset and self.train_iters is not None:
            raise ConfigError("--train-full-dataset and --train-iters both set the run's length; keep one.")


LENGTH_FLAGS = flags_of(RunLength, "train.")


@dataclasses.dataclass(frozen=True)
class Settings:
    config: LoaderConfig
    layout: Layout
    train: dict[str, Any]  # the file's section for mimo-sft
    given: frozenset[str]  # the keys that the user gave in any way, such as "workers.num_workers" or "layout"

    def assumed(self) -> list[str]:
        """What decides a batch's samples and was not given, as sentences."""
        config, notes = self.config, []
        if "micro_batch_size" not in self.given:
            notes.append(f"No micro_batch_size is given, so {config.micro_batch_size} is assumed.")
        by_ranks = config.balance or (order_kind(config.order) == "megatron" and not config.order.origin_dp_size)
        if by_ranks and "layout" not in self.given:
            cause = "balancing" if config.balance else "Megatron's order"
            notes.append(f"No layout is given, and {cause} depends on it, so one rank is assumed.")
        return notes


def read_settings(args: argparse.Namespace, own_flags: Flags | None = None, default: Layout | None = None) -> Settings:
    """Where no layout is given, one rank runs the whole model, which fits any batch size; a trainer has a `default`."""
    from . import demo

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
    in_file, train = values.pop("layout", None), values.pop("train", None) or {}
    modules = args.component or in_file
    if not isinstance(modules, dict | list | None) or not isinstance(train, dict):
        raise ConfigError("The sections `layout` and `train` must hold keys, as in `language: {dp: 3}`.")
    given, layout = _dotted_keys(values), default
    if modules is not None:
        given, layout = given | {"layout"}, Layout(modules) if isinstance(modules, dict) else Layout.parse(modules)
    values.setdefault("micro_batch_size", _micro_batch(layout, values.get("global_batch_size")))
    config = demo.with_drawn_sets(LoaderConfig.from_dict(values))
    return Settings(config, layout or Layout.data_parallel(1), train, given)


def _micro_batch(layout: Layout | None, global_batch: object) -> int:
    whole = global_batch if isinstance(global_batch, int) else 0
    if layout is None:
        return math.gcd(_MICRO_BATCH, whole)
    return layout.grid_size if whole % (2 * layout.grid_size) else 2 * layout.grid_size


def names_no_data(config: LoaderConfig) -> bool:
    first, *others = datasets_of(config)
    return not others and first.path is None and first.name is None


def with_demo_parts(config: LoaderConfig, layout: Layout, announce: bool = True, clips: bool = False) -> LoaderConfig:
    """Fill in the built-in dataset and processor where none is named.

    They have video and sound if a module takes sound, a dataset's settings tell of video, or the data has such `clips`.
    """
    from . import demo

    datasets = datasets_of(config)
    clips |= any(own.fps or own.max_frames or own.max_video_tokens or demo.is_clips(own.path) for own in datasets)
    first, has_audio = datasets[0], clips or "audio" in layout.modules
    if names_no_data(config):
        path = demo.for_objective((demo.mixed_dataset if has_audio else demo.dataset)(config.cache_dir), config)
        config = dataclasses.replace(config, dataset=dataclasses.replace(first, path=path))
        if announce:
            logger.info(
                "No data is named, so a drawn set of coloured shapes%s is used.", " and tones" if has_audio else ""
            )
    elif config.processor is None and announce:
        logger.warning(
            "No processor is named, so token counts are those of a small built-in one.%s",
            "" if has_audio else " It takes only images; for video or sound, pass --processor-path.",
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
    section, *rest = key.split(".")
    while rest:
        if values.get(section) is None:
            values[section] = {}
        inner = values[section]
        if isinstance(inner, list) and inner and all(isinstance(entry, dict) for entry in inner):
            if len(rest) < 2 or not rest[0].isdecimal() or int(rest[0]) >= len(inner):
                raise ConfigError(
                    f"Cannot set {key}, because {section} is a list of {len(inner)}. Name one entry's key by its "
                    f"number from 0, as in --set {section}.0.{'KEY' if rest[-1].isdecimal() else rest[-1]}=VALUE."
                )
            entries, number = inner, int(rest.pop(0))
            inner = entries[number] = dict(entries[number])  # with a YAML alias, entries share one mapping
        if not isinstance(inner, dict):
            raise ConfigError(f"Cannot set {key}, because {section} is no single mapping; edit the config file.")
        values, section = inner, rest.pop(0)
    return values, section
