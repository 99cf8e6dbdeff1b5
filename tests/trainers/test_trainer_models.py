"""What a trainer does to the model: 16 bits, flash attention, tensor parallelism, sharding and DeepSpeed."""

import copy
import itertools
import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers as t
from torch.distributed.fsdp import fully_shard
from transformers.masking_utils import find_packed_sequence_indices

from mimo_loader import ConfigError, Layout, MimoLoader, OrderConfig
from mimo_loader.cli.demo import tiny_omni
from mimo_loader.trainers.batches import TrainingBatches
from mimo_loader.trainers.transformers import MimoTrainer
from support import any_processor, clips, frameworks, loading
from support.loading import config, read, rows
from support.models import saved_model
from support.ranks import on_ranks

SINGLE = OrderConfig(dataloader_type="single")
FLASH = "flash_attention_2"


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


def three_axis_model(kind, folder):
    """A tiny one, saved with its processor."""
    processor, settings = any_processor.build(kind, folder), t.AutoConfig.for_model(kind).to_dict()
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 1, "vocab_size": len(processor.tokenizer), "initializer_range": 0.2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    if kind == "glm4v_moe":
        text["rope_parameters"] |= {"partial_rotary_factor": 1.0}
        vision["out_hidden_size"] = 32
    ids = {"image_token_id": processor.image_token_id}
    torch.manual_seed(0)
    settings = t.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)
    model = t.AutoModelForImageTextToText.from_config(settings)
    for part in (processor, model):
        part.save_pretrained(folder)
    return model


@pytest.fixture
def flash_bounds(monkeypatch):
    """The bounds that transformers gives the kernel. That needs a GPU, so torch's attention stands in for it."""
    seen, module = [], t.modeling_flash_attention_utils

    def plain(query, key, value, **_):
        parts = (own.transpose(-2, -3) for own in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*parts, is_causal=True, enable_gqa=True).transpose(-2, -3)

    def varlen(query, key, value, cu_seqlens_q, **_):
        seen.append(cu_seqlens_q.tolist())
        return torch.cat([plain(query[a:b], key[a:b], value[a:b]) for a, b in itertools.pairwise(seen[-1])])

    monkeypatch.setattr(module, "_lazy_imports", lambda *_, **__: (plain, varlen, None, None, None))
    monkeypatch.setattr(module, "_loaded_implementation", None)
    return seen


@pytest.mark.skipif(t.__version__ == "5.6.0", reason="its flash attention fails for any model without attention sinks")
@pytest.mark.parametrize("kind", ["ernie4_5_vl_moe", "glm4v_moe"])
def test_flash_attention_keeps_packed_samples_with_three_axes_apart(kind, flash_bounds, tmp_path):
    model, source = three_axis_model(kind, tmp_path).to(torch.float32).eval(), rows(3, size=(56, 56))
    options = {"processor": str(tmp_path), "micro_batch_size": 3, "batch_format": "transformers", "order": SINGLE}
    apart, packed = (read(config(packing=own, **options), source=source)[0] for own in ("none", "in_batch"))
    expected = pytest.approx(model(**apart).loss.item(), abs=1e-5)
    assert model(**packed).loss.item() == expected

    model.config.text_config._attn_implementation = FLASH
    loss = model(**packed).loss.item()
    assert flash_bounds == [[0, *apart["attention_mask"].sum(1).cumsum(0).tolist()]] and loss == expected

    settings = config(loading.write_jsonl(tmp_path, source), packing="in_batch", **options)
    MimoTrainer(model, arguments(tmp_path), train_dataset=settings)
    model.config.vision_config._attn_implementation = FLASH
    with pytest.raises(ConfigError, match="'vision_config': 'sdpa'"):
        MimoTrainer(model, arguments(tmp_path), train_dataset=settings)


def refusal_of_tp(rank, way, folder):
    from accelerate import ParallelismConfig

    frameworks.as_under_torchrun(rank)
    ParallelismConfig._validate_accelerator = lambda *_: None  # which takes TP only on GPUs
    name, options = f"{folder}/model", {"tp_plan": "auto"} if way == "at load time" else {}
    if way == "by accelerate":
        os.environ.update(ACCELERATE_USE_PARALLELISM_CONFIG="true", PARALLELISM_CONFIG_TP_SIZE="2")
    model = t.AutoModelForImageTextToText.from_pretrained(name, **options)
    with pytest.raises(ConfigError) as refusal:
        MimoTrainer(model, arguments(folder), train_dataset=config(f"{folder}/train.jsonl", processor=name))
    return str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["at load time", "by accelerate"])
def test_tensor_parallelism_is_refused(way, tmp_path):
    (tmp_path / "model").symlink_to(saved_model("bytes"))
    loading.write_jsonl(tmp_path, rows(6))
    assert all("=2, so several ranks need the same samples" in own for own in on_ranks(2, refusal_of_tp, way, tmp_path))


def sharded(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    blocks = [own for own in model.modules() if type(own).__name__.endswith(("Block", "coderLayer"))]
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh)


def sums_over_an_epoch(rank, ranks, path, by_trainer):
    """The losses of training and of evaluation, and the gradient of a vision block."""
    model = t.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(tiny_omni(None))
    settings = config(path, processor=tiny_omni(None), order=SINGLE, micro_batch_size=2, batch_format="transformers")
    if ranks > 1:
        sharded(model)
    if by_trainer:
        frameworks.as_under_torchrun(rank)
        trainer = MimoTrainer(model, arguments(f"{path}.run"), train_dataset=settings, eval_dataset=settings)
        passes = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
    else:
        passes = (MimoLoader(settings, Layout.data_parallel(ranks), evaluation=own) for own in (False, True))
    sums = torch.zeros(2)
    for number, batches in enumerate(passes):
        for batch in batches:
            with torch.set_grad_enabled(number == 0):
                loss = model(**batch).loss * batch.num_supervised_tokens
            if loss.requires_grad:
                (loss * ranks).backward()
            else:  # Trainer gathers as many rows from every rank
                assert len(batch["input_ids"]) == 2 // ranks
            sums[number] += loss.detach()
    gradient = next(own.grad for name, own in model.named_parameters() if "visual.blocks.0.attn.proj" in name)
    if ranks > 1:
        dist.all_reduce(sums)
    return sums, gradient.full_tensor() if ranks > 1 else gradient


@pytest.mark.slow
@pytest.mark.parametrize("by_trainer", [False, True])
def test_every_rank_steps_with_sharded_towers_whatever_media_its_share_has(by_trainer, tmp_path):
    source = clips.mixed_rows(6, ["i", "iv", "", "va", "v", ""])
    path = clips.write_mixed(tmp_path, source)
    expected = sums_over_an_epoch(0, 1, path, False)
    for found in on_ranks(2, sums_over_an_epoch, 2, path, by_trainer):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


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
