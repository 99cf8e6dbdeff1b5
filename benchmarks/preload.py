"""Imported once by the fork server, so that no measurement includes import time."""

import importlib

for name in (
    "peers",
    "megatron.energon",
    "spdl.pipeline",
    "mimo_loader.loader",
    "transformers.models.qwen2_5_vl.processing_qwen2_5_vl",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.idefics3.processing_idefics3",
    "transformers.models.idefics3.image_processing_idefics3",
):
    importlib.import_module(name)
importlib.import_module("support.oracles").bridge_module("megatron_mimo.canonical_sampler")
