"""Imported by the tests' fork server, so that all ranks share one import of megatron-core and of the trainers."""

import importlib

from tiny_bridge import stand_ins

importlib.import_module("mimo_bridge.sft.preload")
importlib.import_module("mimo_loader.trainers.lightning")
importlib.import_module("mimo_loader.trainers.transformers")
stand_ins.install()
for name in ("training.pretrain_megatron_mimo", "training.megatron_mimo_step", "models.megatron_mimo"):
    importlib.import_module(f"megatron.bridge.{name}")
