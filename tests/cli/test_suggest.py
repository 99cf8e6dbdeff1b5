"""`mimo-loader plan --gpus`."""

import json
import re
import shlex

import numpy as np
import pytest
import transformers

from mimo_loader import Layout, LoaderConfig
from mimo_loader.cli.demo import tiny_omni
from mimo_loader.cli.main import main
from mimo_loader.cli.suggest import Demand, ModuleSize, estimate, module_sizes
from support import clips, loading, processors


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The flags for a model of Qwen2.5-VL-7B's sizes, which has no weights."""
    folder = tmp_path_factory.mktemp("model")
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16, "out_hidden_size": 3584}
    for part in (transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision), processors.qwen()):
        part.save_pretrained(folder)
    data = loading.write_jsonl(folder / "data", loading.rows(20, (1, 0, 2), (280, 280)))
    return ["plan", "--hf-model", str(folder), "--dataset-path", data]


def test_the_sizes_are_the_published_ones(job):
    sizes = module_sizes(job[2])
    assert (round(sizes["images"].weights, -7), round(sizes["language"].weights, -8)) == (680e6, 7.6e9)


def test_it_ends_with_flags_that_plan_takes_and_says_what_it_estimates_from(job, capsys):
    assert main([*job, "--gpus", "16"]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("These are estimates", "20 samples of your data", "colocated", "separate"))
    assert re.search(r"--global-batch-size 12\d --packing none", shown.splitlines()[-1])
    assert re.search(r"--balance --encoder-work images=0\.[23]\d*$", shown.splitlines()[-1])
    assert main(["plan", *shlex.split(shown.splitlines()[-1])]) == 0 and "16 ranks" in capsys.readouterr().out


def test_layouts_fill_the_gpus_fit_their_memory_and_divide_the_global_batch(job, capsys):
    assert main([*job, "--gpus", "24", "--gpu-memory", "30", "--global-batch-size", "240", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    # 100 tokens for each image are 400 patches, and the language model has about 140 tokens a sample.
    assert 0.15 < report["modules"]["images"]["work"] < 0.3
    for own in report["layouts"]:
        layout = Layout.parse(own["components"])
        assert layout.world_size == 24 and own["gigabytes"] <= 30 and 240 % own["micro_batch_size"] == 0
        assert layout.modules["language"].tp * layout.modules["language"].pp > 1
    assert [own["idle"] for own in report["layouts"]] == sorted(own["idle"] for own in report["layouts"])


def test_a_model_with_two_towers_gets_three_modules(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(clips.sound(1))
    data = loading.write_jsonl(tmp_path, [{**row, "audio": "a.wav"} for row in loading.rows(4)])
    assert main(["plan", "--gpus", "6", "--hf-model", tiny_omni(None), "--dataset-path", data, "--json"]) == 0
    assert {len(own["components"]) for own in json.loads(capsys.readouterr().out)["layouts"]} == {3}


def test_the_idle_share_of_even_work_is_what_arithmetic_gives():
    size = ModuleSize(1, 1, 4, 1, 1, 1)
    demands = {
        name: Demand(size, np.ones(1), np.array([work]), False) for name, work in (("images", 1.0), ("language", 3.0))
    }

    def idle(layout, micro, whole, **settings):
        return estimate(layout, demands, LoaderConfig(micro_batch_size=micro, global_batch_size=whole, **settings)).idle

    assert idle(loading.layout(1, 3), 3, 27) == pytest.approx(1 / 10)  # 9 micro-batches, and 1 to fill
    assert idle(loading.layout(2, 2), 2, 2000) == pytest.approx(1 / 3, abs=1e-3)
    assert idle(loading.layout(2, 2), 2, 2000, frozen_encoders=["images"]) == pytest.approx(4 / 9, abs=1e-3)
    assert idle(loading.colocated(4, 4), 4, 8) == pytest.approx(0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 1", "is estimated to fit"),
        ("--gpus 7 --global-batch-size 1 --gpu-memory 999", "choose a size"),
        ("--gpus 0", "pass both"),
        ("--gpus 99999", "from 1 to 16,384"),
    ],
)
def test_what_cannot_be_laid_out_is_explained(job, capsys, flags, message):
    assert main([*job, *flags.split()]) == 1 and message in capsys.readouterr().err


def test_a_micro_batch_that_does_not_fit_names_only_the_modules_dp_sizes(capsys):
    modules = ["--component", "images=dp=2", "--component", "language=dp=3"]
    assert main(["plan", "--micro-batch-size", "8", *modules]) == 1 and "DP sizes [2, 3]," in capsys.readouterr().err
