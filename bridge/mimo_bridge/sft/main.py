"""Fine-tune a multimodal model whose encoders and language model have their own parallel sizes.

Under torchrun each process is one rank. Started bare, it launches its ranks on this machine.
"""

import argparse
import dataclasses
import importlib.util
import os
import sys
import time
from collections.abc import Sequence

from mimo_loader import ConfigError, Layout, MimoLoaderError
from mimo_loader.cli.console import Parser, guarded, quieten
from mimo_loader.cli.demo import tiny_omni
from mimo_loader.cli.flags import TINY_OMNI, add_config_flags, add_loader_flags, flag_name, read_settings
from mimo_loader.layout import IMAGES, LANGUAGE, check_micro_batch, encoders

from .. import require_megatron
from .launch import launch
from .options import TRAIN_FLAGS, Run, TrainOptions
from .summary import read_summary, warn_of_changes, with_saved_sizes

_DEFAULT_LAYOUT = Layout.parse(["images=dp=2", "language=dp=3"])


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="mimo-sft", description=__doc__, allow_abbrev=False)
    add_config_flags(parser.add_argument_group("training (defaults in brackets)"), TRAIN_FLAGS, switch="store_true")
    add_loader_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    quieten()
    return guarded(lambda: _run(argv))


def _run(argv: Sequence[str] | None) -> int:
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    try:
        run = read_run(argv)
    except MimoLoaderError:
        if launched and os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the node's first rank has the same fault, it reports it and torchrun ends this one
        raise
    if not launched:
        return launch(run)
    from .train import train

    train(run, "env://")
    return 0


def read_run(argv: Sequence[str] | None) -> Run:
    settings = read_settings(make_parser().parse_args(argv), TRAIN_FLAGS, _DEFAULT_LAYOUT)
    options, layout = TrainOptions.from_dict(settings.train), settings.layout
    config = settings.config
    if options.resumed_folder and (summary := read_summary(options.resumed_folder)):
        config = with_saved_sizes(settings, summary, options)
        warn_of_changes(summary, options)
    check_micro_batch(config.micro_batch_size, (module.dp for module in layout.modules.values()))
    _check_layout(layout, options, packed=config.packing != "none")
    if config.batch_format != "megatron":
        raise ConfigError(f"batch_format={config.batch_format!r} is for unsplit models; leave it unset for mimo-sft.")
    if options.dpo_beta and config.objective != "preference":
        raise ConfigError("--dpo-beta has no effect without --objective preference; pass that too.")
    require_megatron()
    for name, package in {"lora": "peft", "tensorboard_dir": "tensorboard"}.items():
        if getattr(options, name) and not importlib.util.find_spec(package):
            raise ConfigError(f"{flag_name(name)} needs {package}; pip install 'mimo-loader[sft]'.")
    if options.hf_model == TINY_OMNI:
        options = dataclasses.replace(options, hf_model=tiny_omni(config.cache_dir))
    return Run(dataclasses.replace(config, processor=config.processor or options.hf_model), layout, options)


def _check_layout(layout: Layout, options: TrainOptions, packed: bool) -> None:
    language, launched = layout.modules[LANGUAGE], int(os.environ.get("WORLD_SIZE", layout.world_size))
    names = set(encoders(layout))
    if names not in ({IMAGES}, {"audio"}, {IMAGES, "audio"}):
        raise ConfigError(
            f"The layout is {layout}, but this recipe trains one encoder named {IMAGES!r}, one named 'audio', or "
            f"both, and the {LANGUAGE!r} module; pass --component images=dp=N --component language=..."
        )
    if options.hf_model and (language.tp > 1 or language.cp > 1):
        raise ConfigError("--hf-model uses transformers' own layers, which have no TP or CP; use pp and dp.")
    if options.hf_model and any(layout.modules[name].pp > 1 for name in names):
        raise ConfigError("--hf-model keeps each encoder in one stage; set the encoders' pp to 1, and raise their dp.")
    if packed and language.cp > 1:
        raise ConfigError("Packing with cp > 1 needs Transformer Engine, which this recipe does not use; set cp=1.")
    if launched != layout.world_size:
        raise ConfigError(
            f"{launched} ranks were launched, and the layout has {layout.world_size}. Launch that many, or give "
            "another with --component; the default is images=dp=2 and language=dp=3."
        )


if __name__ == "__main__":
    sys.exit(main())
