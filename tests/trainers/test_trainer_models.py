"""What a trainer does to the model: 16 bits, tensor parallelism and DeepSpeed's settings."""

import copy
import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as t
from torch.distributed.device_mesh import init_device_mesh
from transformers.masking_utils import find_packed_sequence_indices

from mimo_loader import ConfigError, Layout, MimoLoader
from mimo_loader.trainers.batches import TrainingBatches
from mimo_loader.trainers.transformers import MimoTrainer
from support import clips, frameworks, loading
from support.loading import config, rows
from support.models import saved_model
from support.ranks import on_ranks


def arguments(folder, **options):
    return t.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no", **options)


def test_float_positions_and_seconds_survive_the_cast_to_16_bits(saved, tmp_path):
    from lightning.pytorch.plugins import HalfPrecision
    from lightning.pytorch.utilities import move_data_to_device

    source = [{**row, "answer": "a " * 400} for row in clips.mixed_rows(2, ["iva"])]
    path = clips.write_mixed(tmp_path, source)
    settings = config(path, processor=saved("omni", 3), micro_batch_size=2, packing="in_batch")
    batch = next(iter(TrainingBatches(settings, 1, 0)))
    for own in (batch, copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        cast = HalfPrecision("bf16-true").convert_input(move_data_to_device(own, "cpu"))
        assert find_packed_sequence_indices(cast["position_ids"][0]).max() + 1 == 2
        loading.assert_same(cast["position_ids"], batch["position_ids"])
        loading.assert_same(cast["video_second_per_grid"], batch["video_second_per_grid"])
        assert cast["pixel_values_videos"].dtype == torch.bfloat16


def refusals_of_parallelism(rank, folder):
    from accelerate import ParallelismConfig

    frameworks.as_under_torchrun(rank)
    ParallelismConfig._validate_accelerator = lambda *_: None  # which takes TP only on GPUs
    name = f"{folder}/model"
    settings, load = (
        config(f"{folder}/train.jsonl", processor=name, micro_batch_size=4),
        t.AutoModelForImageTextToText.from_pretrained,
    )
    with pytest.raises(ConfigError, match="tp_size x cp_size x sp_size=4, so several ranks need the same samples"):
        args = arguments(folder, parallelism_config=ParallelismConfig(tp_size=4))
        MimoTrainer(load(name), args, train_dataset=settings)

    model = load(name)  # only its sizes and its mesh are looked at
    model._tp_size, model._device_mesh = 2, init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "fsdp"))
    with pytest.raises(ConfigError, match=rf"TP peers are the ranks \[{rank % 2}, {rank % 2 + 2}\]"):
        MimoTrainer(model, arguments(folder), train_dataset=settings)
    model._device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    with pytest.raises(ConfigError, match="eval_use_gather_object would give each row once for every TP peer"):
        MimoTrainer(model, arguments(folder, eval_use_gather_object=True), train_dataset=settings)
    as_trls = type("Trainer", (t.Trainer,), {"__module__": "trl.trainer"})
    with pytest.raises(ConfigError, match="TRL's trainers are served only with data parallelism"):
        type("Mine", (MimoTrainer, as_trls), {})(model, arguments(folder), train_dataset=settings)


@pytest.mark.slow
def test_tensor_parallelism_that_cannot_be_served_is_refused(tmp_path):
    (tmp_path / "model").symlink_to(saved_model("bytes"))
    loading.write_jsonl(tmp_path, rows(8))
    on_ranks(4, refusals_of_parallelism, tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [("llava", None, "no config.json beside it"), ("llama4", {"attention_chunk_size": 4096}, "chunks of 4096")],
)
def test_packing_is_refused_for_an_unknown_model_and_for_chunked_attention(saved, tmp_path, kind, options, message):
    folder = shutil.copytree(saved("llava"), tmp_path / "model")
    if options:
        t.AutoConfig.for_model(kind, text_config=options).save_pretrained(folder)
    settings = config(processor=str(folder), seq_length=2048, batch_format="transformers", packing="in_batch")
    with pytest.raises(ConfigError, match=message):
        MimoLoader(settings, Layout.data_parallel(2), 0, source=rows(6))
    if options:
        MimoLoader(settings, Layout.data_parallel(3), 0, source=rows(6))


def test_deepspeeds_auto_keys_get_the_configs_sizes(tmp_path, monkeypatch):
    """transformers and Accelerate fill them in without DeepSpeed. Trainer would need it, and is stopped."""
    from accelerate.utils.deepspeed import HfDeepSpeedConfig
    from transformers.integrations import deepspeed

    def stop(trainer, model, args, **_):
        raise InterruptedError(args.deepspeed_plugin.deepspeed_config)

    as_if_installed = type("Config", (deepspeed.HfTrainerDeepSpeedConfig, HfDeepSpeedConfig), {})
    monkeypatch.setattr(deepspeed, "HfTrainerDeepSpeedConfig", as_if_installed)
    monkeypatch.setattr(deepspeed, "dep_version_check", lambda _: None)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # where TrainingArguments turns DeepSpeed on
    monkeypatch.setattr(t.Trainer, "__init__", stop)
    sizes = {"train_batch_size": 18, "train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": 3}
    args = arguments(tmp_path, deepspeed={**dict.fromkeys(sizes, "auto"), "zero_optimization": {"stage": 2}})
    with pytest.raises(InterruptedError) as stopped:
        MimoTrainer(None, args, train_dataset=config(global_batch_size=18))
    assert stopped.value.args[0].items() >= sizes.items()


def test_deepspeeds_tensor_parallelism_is_refused(tmp_path, monkeypatch):
    engine = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": 2}})

    def with_deepspeed(trainer, model, args, **_):
        trainer.model, trainer.args, trainer.is_deepspeed_enabled = model, args, True
        trainer.accelerator = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=engine))

    monkeypatch.setattr(t.Trainer, "__init__", with_deepspeed)
    with pytest.raises(ConfigError, match="autotp_size=2, so several ranks need the same samples"):
        MimoTrainer(torch.nn.Linear(1, 1), arguments(tmp_path), train_dataset=config())
