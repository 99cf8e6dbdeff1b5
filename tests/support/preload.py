"""Imported by the tests' fork server, so that all ranks share one import of the heavy libraries."""

import importlib

from support.ranks import HAS_BRIDGE
from tiny_bridge import stand_ins

importlib.import_module("transformers.models.auto.processing_auto")
importlib.import_module("mimo_loader.trainers.lightning")
importlib.import_module("mimo_loader.trainers.transformers")
if HAS_BRIDGE:
    importlib.import_module("mimo_bridge.sft.preload")
    importlib.import_module("megatron.training")
    stand_ins.install()
    for name in ("training.pretrain_megatron_mimo", "training.megatron_mimo_step", "models.megatron_mimo"):
        importlib.import_module(f"megatron.bridge.{name}")
