import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import two_towers
from mimo_loader.cli import demo
from support import clips, frameworks, loading, processors
from support.models import saved_model
from support.ranks import needs_megatron, on_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(rank, name, *arguments):
    """As torchrun would, but from the fork server, which saves each rank its imports."""
    import contextlib
    import io
    import os

    import torch.distributed as dist

    torch.cuda.device_count = lambda: 0  # test_cuda.py has the runs on a GPU
    sys.argv[1:], os.environ["LOCAL_RANK"] = arguments, str(rank)
    dist.init_process_group = dist.destroy_process_group = lambda *_, **__: None  # this rank has joined already
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss'?:? '?(\d[\d.E+]*)", out.getvalue())]


def test_the_sampler_example_cuts_one_micro_batch_in_two_ways(capsys):
    runpy.run_path(str(EXAMPLES / "sampler.py"))
    images, language = capsys.readouterr().out.splitlines()
    assert re.findall(r"\d+", images) == re.findall(r"\d+", language) and language.count("[") == 3


def test_the_own_family_example_gives_an_image_one_position(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", saved("llava"), loading.write_jsonl(tmp_path, loading.rows(2, [1]))])
    runpy.run_path(str(EXAMPLES / "own_family.py"), run_name="__main__")
    tokens, positions = map(int, re.findall(r"\d+", capsys.readouterr().out))
    assert tokens - positions == 16 - 1


def test_the_ddp_example_trains_for_an_epoch(tmp_path):
    processor = processors.small_smolvlm()
    for part in (processor, processors.tiny_smolvlm_model(processor)):
        part.save_pretrained(tmp_path / "model")
    losses = on_ranks(
        2, run_example, "ddp.py", str(tmp_path / "model"), loading.write_jsonl(tmp_path, loading.rows(20))
    )
    assert len(losses[0]) == 2 and all(5 < loss < 20 for loss in losses[0])


@pytest.mark.slow
def test_the_fsdp_example_trains_for_an_epoch(tmp_path):
    path = loading.write_jsonl(tmp_path, loading.rows(8, [1, 1, 0, 0]))
    losses = on_ranks(2, run_example, "fsdp.py", saved_model("bytes"), path)[0]
    assert len(losses) == 2 and all(3 < loss < 20 for loss in losses)


def test_the_two_towers_learn_at_2_3_as_they_do_in_one_process():
    towers, expected = two_towers.towers(), []
    optimizer = torch.optim.Adam([own for tower in towers.values() for own in tower.parameters()], lr=0.03)
    source = {"images": two_towers.Pictures(), "language": two_towers.Captions()}
    options = {"count": two_towers.STEPS, "source": source, "collate_fn": torch.utils.data.default_collate}
    for batch in loading.read(two_towers.CONFIG, loading.colocated(1, 1), **options):
        loss = two_towers.contrastive_loss(*(tower(batch[name]["inputs"]) for name, tower in towers.items()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert on_ranks(5, run_example, "two_towers.py")[0] == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0] / 10


def run_framework_example(rank, *arguments):
    frameworks.as_under_torchrun(rank)
    return run_example(rank, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trainer.py", "lightning_fit.py"])
def test_the_frameworks_examples_train_and_find_their_checkpoints(name, tmp_path):
    arguments = name, saved_model("bytes"), loading.write_jsonl(tmp_path, loading.rows(32)), str(tmp_path / "run")
    losses = on_ranks(2, run_framework_example, *arguments)[0]
    assert losses and all(3 < loss < 20 for loss in losses)
    assert len(on_ranks(3, run_framework_example, *arguments)[0]) < len(losses)  # it is over, so nothing is left


@needs_megatron
@pytest.mark.slow
def test_the_megatron_example_learns():
    losses = on_ranks(5, run_example, "megatron_loop.py", demo.dataset(None), demo.processor(None))[0]
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.3


def run_uncompiled_example(rank, *arguments):
    torch._dynamo.config.disable = True  # compiling Megatron's fused functions would take most of the time
    return run_example(rank, *arguments)


@needs_megatron
@pytest.mark.slow
def test_the_megatron_lm_example_learns():
    flags = ["--data", demo.dataset(None), "--processor", demo.processor(None), "--train-iters", "4"]
    losses = on_ranks(2, run_uncompiled_example, "megatron_lm.py", *flags)[-1]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.2


@needs_megatron
@pytest.mark.slow
def test_the_megatron_bridge_example_learns_at_2_3():
    flags = ["--tiny", "--component", "images=dp=2", "--component", "language=dp=3", "--scalable-dp"]
    losses = on_ranks(5, run_example, "megatron_bridge.py", *flags, "--train-iters", "3")[-1]
    assert len(losses) == 3 and losses[-1] < losses[0] - 0.3


@needs_megatron
@pytest.mark.slow
def test_the_example_of_bridges_ordinary_loop_learns():
    flags = ["--pp", "2", "--packing", "in_batch", "--train-iters", "2"]
    losses = on_ranks(2, run_example, "megatron_bridge_vlm.py", *flags)[-1]
    assert len(losses) == 2 and losses[-1] < losses[0] - 0.3


@needs_megatron
@pytest.mark.slow
def test_the_connector_of_the_own_encoder_example_learns(tmp_path):
    for seed in (0, 9):
        (tmp_path / f"{seed}.wav").write_bytes(clips.sound(0.3 + seed / 100, seed=seed))
    pair = [{"audio": f"{seed}.wav", "question": "Pitch?", "answer": word} for seed, word in ((0, "low"), (9, "high"))]
    for split in ("train", "validation"):
        loading.write_jsonl(tmp_path, pair * 2, f"{split}.jsonl")
    losses = on_ranks(2, run_example, "own_encoder.py", str(tmp_path), "4")[0]
    assert len(losses) == 6 and losses[-1] < losses[0] - 1


def test_the_slurm_example_says_that_it_was_not_run_and_parses():
    subprocess.run(["bash", "-n", EXAMPLES / "slurm.sh"], check=True)
    assert "NOT RUN" in (EXAMPLES / "slurm.sh").read_text()
