"""Flags, each of which overrides a key of the config file; and those that every command shares."""

import argparse
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..config import LoaderConfig, datasets_of
from ..config.secrets import hide
from ..config.yaml_file import parse_yaml, read_yaml
from ..errors import ConfigError
from ..layout import Layout

logger = logging.getLogger("mimo_loader")
TINY_OMNI = "tiny-omni"  # as --hf-model, a new model for the built-in processor
_DEFAULT_LAYOUT = ["images=dp=2", "language=dp=3"]
SWITCH = {"action": argparse.BooleanOptionalAction}
NUMBER = {"type": int, "metavar": "N"}
PATH, NAME = {"metavar": "PATH"}, {"metavar": "NAME"}


class Flag(NamedTuple):
    name: str
    key: str  # that it sets, with a dot after a section
    help: str
    parsing: Mapping[str, Any]  # for argparse
    replaces: str | None = None  # a key of the file that says the same thing otherwise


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


_PAIRS, _NAMES = {"type": _pairs, "metavar": "PAIRS"}, {"type": _names, "metavar": "NAMES"}
_LOADER_FLAGS = [
    Flag("--dataset-path", "dataset.path", "a file, folder, pattern, URL or hub name", PATH),
    Flag("--dataset-name", "dataset.name", "a preset: cord_v2, medpix, raven or rdr", NAME),
    Flag("--dataset-subset", "dataset.subset", "the dataset's subset", NAME),
    Flag("--dataset-split", "dataset.split", "the dataset's split, or a slice such as train[:90%%] (train)", NAME),
    Flag("--schema-adapter", "dataset.schema", "a schema, or MODULE:FUNCTION (detected)", NAME),
    Flag("--columns", "dataset.columns", "as in image=photo,answer=label", _PAIRS),
    Flag("--ignore", "dataset.ignore", "what may go unread, as in id,turn.score", _NAMES),
    Flag(
        "--overlong", "dataset.overlong", "past --seq-length: error (default), drop or truncate", {"metavar": "POLICY"}
    ),
    Flag("--image-root", "dataset.image_root", "the folder that image paths start from", PATH),
    Flag(
        "--filter",
        "dataset.filter",
        "as in 'lang=en|de,source!=web', or MODULE:FUNCTION",
        {"type": _filter, "metavar": "RULE"},
    ),
    Flag(
        "--holdout", "dataset.holdout", "the share of the rows to keep for evaluation", {"type": float, "metavar": "X"}
    ),
    Flag("--holdout-by", "dataset.holdout_by", "a column whose equal values stay on one side", NAME),
    Flag("--transform", "dataset.transform", "MODULE:FUNCTION, of a row and a generator", NAME),
    Flag("--image-transform", "dataset.image_transform", "MODULE:FUNCTION, of an image and a generator", NAME),
    Flag("--exclude-samples", "exclude_samples", "sample ids to leave out", {**NUMBER, "nargs": "+"}),
    Flag("--processor-path", "processor", "a hub name or folder (a small built-in one)", PATH),
    Flag("--processor-kwargs", "processor_kwargs", "as in max_pixels=200704", _PAIRS),
    Flag("--seq-length", "seq_length", "the most tokens in a sample or pack (2048)", NUMBER),
    Flag("--micro-batch-size", "micro_batch_size", "across all DP ranks (twice the grid)", NUMBER),
    Flag("--global-batch-size", "global_batch_size", "for each optimizer step (one micro-batch)", NUMBER),
    Flag("--dataloader-type", "order.dataloader_type", "cyclic (default) or single", {"metavar": "TYPE"}),
    Flag("--shuffle", "order.shuffle", "full (default), block or megatron", {"metavar": "KIND"}),
    Flag("--keep-lanes", "order.keep_lanes", "in block order, pack and balance within lanes (off)", SWITCH),
    Flag("--seed", "order.seed", "of the shuffle (1234)", NUMBER),
    Flag("--data-sharding", "order.data_sharding", "as in Megatron, for --shuffle megatron (on)", SWITCH),
    Flag("--scalable-dp", "scalable_dp", "each rank reads only its share (on)", SWITCH),
    Flag("--packing", "packing", "none (default), in_batch or full", {"metavar": "KIND"}),
    Flag("--pack-sequences-in-batch", "packing", "--packing in_batch", {"action": "store_const", "const": "in_batch"}),
    Flag("--balance", "balance", "even out the ranks' work (off)", SWITCH),
    Flag("--on-bad-sample", "on_bad_sample", "error (default) or skip", {"metavar": "POLICY"}),
    Flag("--num-workers", "workers.num_workers", "for each rank (2)", NUMBER),
    Flag("--service", "workers.service", "a Ray cluster's HOST:PORT, or local", {"metavar": "ADDRESS"}),
    Flag("--pool", "workers.pool", "a pool that `mimo-loader serve` runs", NAME),
]


def add_config_flags(parser: argparse.ArgumentParser, title: str, flags: list[Flag]) -> Any:
    """Add a group of flags, for `read_settings` to apply, and return it."""
    group = parser.add_argument_group(title)
    for flag in flags:
        group.add_argument(flag.name, dest=flag.key, help=flag.help, default=None, **flag.parsing)
    return group


def add_loader_flags(parser: argparse.ArgumentParser) -> None:
    group = add_config_flags(
        parser, "loader (defaults in brackets; with no data named, a drawn demo set)", _LOADER_FLAGS
    )
    group.add_argument("--config", metavar="FILE", help="YAML with the config's keys; flags override it")
    group.add_argument(
        "--component", action="append", metavar="SPEC", help="a module, as in language=pp=2,dp=3; repeat it"
    )
    group.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="any other config key, as in order.block_size=64"
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    config: LoaderConfig
    layout: Layout
    train: dict[str, Any]  # the file's section for mimo-sft
    given: frozenset[str]  # the config's keys that the user gave in any way, such as "workers.num_workers"

    @property
    def has_micro_batch(self) -> bool:
        return "micro_batch_size" in self.given


def read_settings(
    args: argparse.Namespace, own_flags: Sequence[Flag] = (), components: list[str] | None = None
) -> Settings:
    """`components` take the place of whatever layout is given."""
    values = read_yaml(args.config) if args.config else {}
    if getattr(args, "scalable_dp", None) is not None or any(
        item.startswith("scalable_dp=") for item in args.set or []
    ):
        values.pop("megatron_mimo_scalable_dp", None)
    # --set overrides the loader's flags, and a command's own flags override --set.
    _apply(values, args, _LOADER_FLAGS)
    for item in args.set or []:
        key, equals, text = item.partition("=")
        if not equals:
            raise ConfigError(f"--set {hide(item)} has no value; write KEY=VALUE.")
        _assign(values, key, parse_yaml(text, f"--set {key}"))
    _apply(values, args, own_flags)
    modules, train = values.pop("layout", _DEFAULT_LAYOUT), values.pop("train", None) or {}
    modules = components or args.component or modules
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


def _apply(values: dict[str, Any], args: argparse.Namespace, flags: Sequence[Flag]) -> None:
    typed = [flag for flag in flags if getattr(args, flag.key) is not None]
    for key in filter(None, (flag.replaces for flag in typed)):
        section, name = _section_of(values, key)
        section.pop(name, None)
    for flag in typed:
        _assign(values, flag.key, getattr(args, flag.key))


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
