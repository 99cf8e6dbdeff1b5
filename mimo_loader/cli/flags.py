"""The flags that every command shares: a config file, and overrides of its keys."""

import argparse
import dataclasses
import logging
from typing import Any

from ..config import LoaderConfig
from ..config.yaml_file import parse_yaml, read_yaml
from ..errors import ConfigError
from ..layout import Layout

logger = logging.getLogger("mimo_loader")
_DEFAULT_LAYOUT = ["images=dp=2", "language=dp=3"]
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}


def _pairs(text: str) -> dict[str, Any]:
    items = [item.partition("=") for item in text.split(",")]
    if not all(equals for _, equals, _ in items):
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=VALUE pairs, separated by commas")
    return {key.strip(): parse_yaml(value, text) for key, _, value in items}


# Flag -> the config key that it sets, its help, and how argparse reads it.
_FLAGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "--dataset-path": ("dataset.path", "a file, folder, pattern, URL or hub name", {"metavar": "PATH"}),
    "--dataset-name": ("dataset.name", "a preset: cord_v2, medpix, raven or rdr", {"metavar": "NAME"}),
    "--dataset-subset": ("dataset.subset", "the dataset's subset", {"metavar": "NAME"}),
    "--dataset-split": ("dataset.split", "the dataset's split (train)", {"metavar": "NAME"}),
    "--schema-adapter": ("dataset.schema", "a schema, or MODULE:FUNCTION (detected)", {"metavar": "NAME"}),
    "--columns": ("dataset.columns", "as in image=photo,answer=label", {"type": _pairs, "metavar": "PAIRS"}),
    "--image-root": ("dataset.image_root", "the folder that image paths start from", {"metavar": "PATH"}),
    "--processor-path": ("processor", "a hub name or folder (a small built-in one)", {"metavar": "PATH"}),
    "--processor-kwargs": ("processor_kwargs", "as in max_pixels=200704", {"type": _pairs, "metavar": "PAIRS"}),
    "--seq-length": ("seq_length", "the most tokens in a sample or pack (2048)", _NUMBER),
    "--micro-batch-size": ("micro_batch_size", "across all DP ranks (twice the grid)", _NUMBER),
    "--global-batch-size": ("global_batch_size", "for each optimizer step (one micro-batch)", _NUMBER),
    "--dataloader-type": ("order.dataloader_type", "cyclic (default) or single", {"metavar": "TYPE"}),
    "--shuffle": ("order.shuffle", "full (default), block or megatron", {"metavar": "KIND"}),
    "--seed": ("order.seed", "of the shuffle (1234)", _NUMBER),
    "--data-sharding": ("order.data_sharding", "as in Megatron, for --shuffle megatron (on)", _SWITCH),
    "--scalable-dp": ("scalable_dp", "each rank reads only its share (on)", _SWITCH),
    "--packing": ("packing", "none (default), in_batch or full", {"metavar": "KIND"}),
    "--pack-sequences-in-batch": ("packing", "--packing in_batch", {"action": "store_const", "const": "in_batch"}),
    "--balance": ("balance", "even out the ranks' work (off)", _SWITCH),
    "--on-bad-sample": ("on_bad_sample", "error (default) or skip", {"metavar": "POLICY"}),
    "--num-workers": ("workers.num_workers", "for each rank (2)", _NUMBER),
    "--service": ("workers.service", "a Ray cluster's HOST:PORT, or local", {"metavar": "ADDRESS"}),
    "--pool": ("workers.pool", "a pool that `mimo-loader serve` runs", {"metavar": "NAME"}),
}


def add_loader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loader (defaults in brackets; with no data named, a drawn demo set)")
    group.add_argument("--config", metavar="FILE", help="YAML with the config's keys; flags override it")
    group.add_argument(
        "--component", action="append", metavar="SPEC", help="a module, as in language=pp=2,dp=3; repeat it"
    )
    for flag, (key, text, options) in _FLAGS.items():
        group.add_argument(flag, dest=key, help=text, default=None, **options)
    group.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="any other config key, as in order.block_size=64"
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    config: LoaderConfig
    layout: Layout
    train: dict[str, Any]  # the file's section for mimo-sft


def read_settings(args: argparse.Namespace) -> Settings:
    values = read_yaml(args.config) if args.config else {}
    overrides = {key: value for key, _, _ in _FLAGS.values() if (value := getattr(args, key)) is not None}
    for item in args.set or []:
        key, equals, text = item.partition("=")
        if not equals:
            raise ConfigError(f"--set {item} has no value; write KEY=VALUE.")
        overrides[key] = parse_yaml(text, f"--set {key}")
    if "scalable_dp" in overrides:
        values.pop("megatron_mimo_scalable_dp", None)
    for key, value in overrides.items():
        _assign(values, key, value)
    modules, train = values.pop("layout", _DEFAULT_LAYOUT), values.pop("train", None) or {}
    modules = args.component or modules
    if not isinstance(modules, dict | list) or not isinstance(train, dict):
        raise ConfigError("The sections `layout` and `train` must hold keys, as in `language: {dp: 3}`.")
    layout = Layout(modules) if isinstance(modules, dict) else Layout.parse(modules)
    values.setdefault("micro_batch_size", 2 * layout.grid_size)
    return Settings(LoaderConfig.from_dict(values), layout, train)


def with_demo_parts(config: LoaderConfig, announce: bool = True) -> LoaderConfig:
    """Fill in the built-in dataset and processor where none is named."""
    from .. import demo

    first = config._datasets[0]
    if len(config._datasets) == 1 and first.path is None and first.name is None:
        config = dataclasses.replace(config, dataset=dataclasses.replace(first, path=demo.dataset(config.cache_dir)))
        if announce:
            logger.info("No data is named, so a drawn set of coloured shapes is used.")
    elif config.processor is None and announce:
        logger.warning("No processor is named, so token counts are those of a small built-in one.")
    return config if config.processor else dataclasses.replace(config, processor=demo.processor(config.cache_dir))


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        if not isinstance(values[section], dict):
            raise ConfigError(f"Cannot set {key}, because {section} is no single mapping; edit the config file.")
        values = values[section]
    values[name] = (
        {**values[name], **value} if isinstance(values.get(name), dict) and isinstance(value, dict) else value
    )
