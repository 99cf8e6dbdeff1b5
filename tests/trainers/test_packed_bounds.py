"""`cu_seq_lens_q` and its kin. The kernels that take them need a GPU, so torch stands in, sample by sample."""

import importlib
import itertools

import pytest
import torch
import transformers as t

from mimo_loader import ConfigError, OrderConfig
from mimo_loader.models import checks
from mimo_loader.trainers.transformers import MimoTrainer
from support import any_processor, clips, gradients, loading
from support.loading import config, read, rows
from support.models import saved_model

FLASH = "flash_attention_2"
has_linear_kernels = pytest.mark.skipif(
    not checks.has_linear_kernels({"model_type": "qwen3_5"}), reason="this transformers may pass over Qwen3.5's bounds"
)


def arguments(folder):
    return t.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no")


def settings_for(folder, packing, **options):
    order = OrderConfig(dataloader_type="single")
    options |= {"micro_batch_size": 3, "batch_format": "transformers", "order": order}
    return config(processor=str(folder), packing=packing, **options)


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

    def plain(query, key, value, causal, softmax_scale=None, **_):
        parts = (own.transpose(-2, -3) for own in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*parts, is_causal=causal, scale=softmax_scale, enable_gqa=True).transpose(-2, -3)

    def varlen(query, key, value, cu_seqlens_q, causal, softmax_scale=None, **_):
        seen.append(cu_seqlens_q.tolist())
        return torch.cat(
            [plain(query[a:b], key[a:b], value[a:b], causal, softmax_scale) for a, b in itertools.pairwise(seen[-1])]
        )

    monkeypatch.setattr(module, "_lazy_imports", lambda *_, **__: (plain, varlen, None, None, None))
    monkeypatch.setattr(module, "_loaded_implementation", None)
    return seen


@pytest.mark.skipif(t.__version__ == "5.6.0", reason="its flash attention fails for any model without attention sinks")
@pytest.mark.parametrize("kind", ["ernie4_5_vl_moe", "glm4v_moe"])
def test_flash_attention_keeps_packed_samples_with_three_axes_apart(kind, flash_bounds, tmp_path):
    model, source = three_axis_model(kind, tmp_path).to(torch.float32).eval(), rows(3, size=(56, 56))
    apart, packed = (read(settings_for(tmp_path, own), source=source)[0] for own in ("none", "in_batch"))
    expected = pytest.approx(model(**apart).loss.item(), abs=1e-5)
    assert model(**packed).loss.item() == expected

    model.config.text_config._attn_implementation = FLASH
    loss = model(**packed).loss.item()
    assert flash_bounds == [[0, *apart["attention_mask"].sum(1).cumsum(0).tolist()]] and loss == expected

    settings = settings_for(tmp_path, "in_batch", path=loading.write_jsonl(tmp_path, source))
    MimoTrainer(model, arguments(tmp_path), train_dataset=settings)
    model.config.vision_config._attn_implementation = FLASH
    with pytest.raises(ConfigError, match="'vision_config': 'sdpa'"):
        MimoTrainer(model, arguments(tmp_path), train_dataset=settings)


def gradients_of(model, batch):
    model.zero_grad()
    model(**batch | {"use_cache": False}).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.fixture
def linear_kernels(monkeypatch):
    """Like the real ones, the convolution reads only `seq_idx`, and the recurrence only `cu_seqlens`."""

    def stand_in(module):
        convolve, recur = module.causal_conv1d_fn, module.torch_chunk_gated_delta_rule

        def convolution(states, weight, bias, activation, seq_idx=None, **_):
            assert seq_idx is None or (seq_idx.dtype, seq_idx.shape) == (torch.int32, states[:, 0].shape)
            parts = [states] if seq_idx is None else states.split(seq_idx[0].bincount().tolist(), -1)
            return torch.cat([convolve(part, weight, bias, activation=activation) for part in parts], -1)

        def recurrence(query, key, value, g, beta, cu_seqlens=None, **_):
            bounds = [0, None] if cu_seqlens is None else cu_seqlens.tolist()
            parts = ([own[:, a:b] for own in (query, key, value, g, beta)] for a, b in itertools.pairwise(bounds))
            return torch.cat([recur(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], 1), None

        monkeypatch.setattr(module, "causal_conv1d_fn", convolution)
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", recurrence)

    for kind in ("qwen3_5", "qwen3_5_moe") if checks.has_linear_kernels({"model_type": "qwen3_5"}) else ():
        stand_in(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"))
    monkeypatch.setattr(checks, "_LINEAR_KERNELS", {})


@pytest.mark.slow
@pytest.mark.skipif(not checks.takes_bounds({"model_type": "qwen3_vl"}), reason="its towers would get the bounds")
@pytest.mark.parametrize(
    "kind",
    [
        *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
        *(pytest.param(kind, marks=has_linear_kernels) for kind in ("qwen3_5", "qwen3_5_moe")),
    ],
)
def test_qwens_packed_gradients_equal_the_unpacked_ones(kind, flash_bounds, linear_kernels):
    folder, source = saved_model(kind), clips.mixed_rows(3, ["i", "", "vi"])
    model = t.AutoModelForImageTextToText.from_pretrained(folder)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a new model forgets too fast for a leak to show
            weight.data.fill_(-5)
    apart, packed = (read(settings_for(folder, own), source=source)[0] for own in ("none", "in_batch"))
    expected = gradients_of(model, apart)
    assert gradients.difference(gradients_of(model, packed), expected) < 1e-4

    model.config.text_config._attn_implementation = model.config.vision_config._attn_implementation = FLASH
    assert gradients.difference(gradients_of(model, packed), expected) < 1e-4
    lengths = apart["attention_mask"].sum(1)
    assert flash_bounds[-1] == packed["cu_seq_lens_q"].tolist() == [0, *lengths.cumsum(0).tolist()] != flash_bounds[0]
    assert packed["max_length_q"] == packed["max_length_k"] == lengths.max()
    for needed in ("seq_idx", "cu_seq_lens_q") if "3_5" in kind else ():
        model.config.text_config._attn_implementation = "sdpa"
        without = {name: own for name, own in packed.items() if name != needed}
        assert gradients.difference(gradients_of(model, without), expected) > 1e-3


@pytest.mark.slow
@has_linear_kernels
def test_qwen3_5_is_packed_only_for_kernels_that_take_the_bounds(tmp_path, monkeypatch):
    folder, path = saved_model("qwen3_5"), loading.write_jsonl(tmp_path, rows(3))
    settings, model = settings_for(folder, "in_batch", path=path), t.AutoModelForImageTextToText.from_pretrained(folder)
    monkeypatch.setattr(checks, "_LINEAR_KERNELS", {"mimo_loader.absent": "a-kernel"})
    with pytest.raises(ConfigError, match="Set packing='none', or install a-kernel"):
        read(settings)

    monkeypatch.setattr(checks, "_LINEAR_KERNELS", {})  # installed, but they may fail to import
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        model(**read(settings)[0])
    MimoTrainer(model, arguments(tmp_path), train_dataset=settings)
    model._use_kernels = True
    with pytest.raises(ConfigError, match="Load it without use_kernels"):
        MimoTrainer(model, arguments(tmp_path), train_dataset=settings)
