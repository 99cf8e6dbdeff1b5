"""mimo-sft cuts transformers' models into chunks that train as the whole model does."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2_5OmniConfig

from mimo_loader import MimoLoader, MimoLoaderError
from support.gradients import TOLERANCE, difference, run_split, unsplit_transformers
from support.loading import colocated, config, layout, read, rows
from support.models import KINDS, saved_model
from support.ranks import needs_megatron, on_ranks, sft

pytestmark = needs_megatron
SLOW = {"marks": pytest.mark.slow}


def balanced(folder, source):
    """With transformers' own auxiliary loss, taken for each sample and layer."""
    from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import load_balancing_loss_func

    network, total = AutoModelForImageTextToText.from_pretrained(folder), 0
    settings = config(processor=folder, micro_batch_size=1, batch_format="transformers")
    batches = read(settings, source=source, evaluation=True)
    for batch in batches:
        routers = network.model(**{k: v for k, v in batch.items() if k != "labels"}, output_router_logits=True)
        aux = sum(load_balancing_loss_func((logits,), 4, 2) for logits in routers.router_logits) / 4
        total += (network(**batch).loss + 0.5 * aux) * batch.num_supervised_tokens
    (loss := total / sum(batch.num_supervised_tokens for batch in batches)).backward()
    weights = dict(network.named_parameters())
    return loss.item(), {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}


def check(kind, job, train=None, tolerance=TOLERANCE, **options):
    source, folder = rows(12, (1, 0, 2, 0, 0, 0, 0, 1, 3)), saved_model(kind)
    settings = config(processor=folder, global_batch_size=12, **options)
    loss, gradients, _ = run_split(settings, job, source, model=folder, train=train)
    expected_loss, expected = (balanced if kind.endswith("moe") else unsplit_transformers)(folder, source)
    assert loss == pytest.approx(expected_loss, rel=tolerance) and difference(gradients, expected) < tolerance
    return difference(gradients, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("job", [layout(2, 3), layout(1, 2, pp=2)], ids=["2,3", "pipeline"])
def test_a_split_model_gives_the_unsplit_ones_loss_and_gradients(kind, job):
    check(kind, job)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", *(pytest.param(kind, **SLOW) for kind in ("gemma3", "qwen3_5"))])
def test_so_it_does_packed_and_with_recomputed_layers(kind):
    # Qwen3.5's recurrent layers round more in float32: 1.4e-5 has been seen.
    train, tolerance = {"recompute_granularity": "full"}, TOLERANCE * (10 if kind == "qwen3_5" else 1)
    check(kind, layout(2, 1, pp=2), train, tolerance, packing="in_batch", micro_batch_size=2)


@pytest.mark.slow
def test_so_it_does_on_colocated_ranks_and_nearly_in_bfloat16():
    check("qwen3_vl", colocated(3, 3), micro_batch_size=3)
    assert check("qwen3_vl", layout(1, 1, pp=2), {"bf16": True}, tolerance=0.05) > 100 * TOLERANCE


def loaded(rank, folder, job):
    """The names of the tensors that transformers reads from the files, and of the weights that stay."""
    from transformers import core_model_loading

    from mimo_bridge import cpu_mode
    from mimo_bridge.sft.options import TrainOptions
    from mimo_bridge.sft.train import make_trainer

    reads, stock = [], core_model_loading.spawn_materialize
    core_model_loading.spawn_materialize = lambda *arguments, **options: reads.append(1) or stock(*arguments, **options)
    with cpu_mode(), MimoLoader(config(processor=folder), job, source=rows(6)) as loader:
        return len(reads if (trainer := make_trainer(TrainOptions(hf_model=folder), loader)) else ()), [
            *trainer.weights
        ]


def test_each_rank_reads_only_its_own_weights():
    whole = dict(AutoModelForImageTextToText.from_pretrained(saved_model("qwen3_5")).named_parameters())
    by_rank = on_ranks(4, loaded, saved_model("qwen3_5"), layout(1, 1, pp=3))
    assert all(reads == len(names) for reads, names in by_rank)
    held = sorted(name for _, names in by_rank for name in names)
    assert held == sorted([*whole, "model.language_model.embed_tokens.weight"])  # the tied one is at both ends


@pytest.mark.slow
def test_a_model_that_lacks_weights_is_refused(tmp_path):
    small = "--component images=dp=1 --component language=dp=1 --train-iters 1"
    model = AutoModelForImageTextToText.from_pretrained(saved_model("bytes"))
    model.model.visual.merger = torch.nn.Identity()
    model.save_pretrained(tmp_path)
    with pytest.raises(MimoLoaderError, match=r"lacks 5 weights, such as model\.visual\.merger"):
        sft(f"{small} --hf-model {tmp_path} --processor-path {saved_model('bytes')}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "omni"])
def test_an_export_has_the_weights_that_transformers_does_not_load(tmp_path, kind):
    from mimo_loader.cli.demo import tiny_omni

    source = shutil.copytree(tiny_omni(None) if kind == "omni" else saved_model(kind), tmp_path / "in")
    weights, unread = load_file(source / "model.safetensors"), ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"]
    if kind == "omni":  # laid out as the published one
        weights = {f"thinker.{name}": weight for name, weight in weights.items()}
        unread = ["talker.model.layers.0.mlp.up_proj.weight", "token2wav.code2wav_dit_model.proj_out.weight"]
        Qwen2_5OmniConfig(thinker_config=AutoConfig.from_pretrained(source).to_dict()).save_pretrained(source)
        (source / "spk_dict.pt").write_bytes(b"voices")
    weights |= {name: torch.full((2, 3), 0.5) for name in unread}
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    one = "--component images=dp=1,rank_offset=0 --component language=dp=1,rank_offset=0"
    sft(f"{one} --hf-model {source} --train-iters 1 --lr 0.01 --output-dir {tmp_path}/out")

    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert exported.keys() == weights.keys()
    same = {name for name in weights if torch.equal(weights[name], exported[name])}
    assert {name for name in same if "up_proj" in name or name in unread} == set(unread)
    assert type(AutoConfig.from_pretrained(tmp_path / "out")) is type(AutoConfig.from_pretrained(source))
    assert kind != "omni" or (tmp_path / "out" / "spk_dict.pt").read_bytes() == b"voices"
