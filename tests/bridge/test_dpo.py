"""mimo-sft --objective preference, run live. test_shared_media.py has its gradients."""

import json
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mimo_bridge.sft.main import read_run
from mimo_loader import ConfigError, MimoLoaderError
from support.models import saved_model
from support.ranks import TESTS, column, needs_megatron, sft
from support.sft_runs import SMALL, assert_same_run

pytestmark = needs_megatron
DPO = "--objective preference --micro-batch-size 4"
ONE = "--component images=dp=1,rank_offset=0 --component language=dp=1,rank_offset=0"


@pytest.mark.slow
def test_the_shipped_config_learns_to_prefer_the_right_colours():
    before, first, *_, after = sft(f"--config {TESTS.parent}/configs/preference.yaml --train-iters 8", "iteration")
    assert before["validation_loss"] == pytest.approx(math.log(2)) and first["reward_margin"] == 0
    assert after["validation_loss"] < 0.5 < after["validation_reward_margin"]
    assert after["validation_reward_accuracy"] > 0.8


@pytest.mark.slow
def test_a_run_resumes_with_its_reference_under_another_layout_and_only_as_dpo(tmp_path):
    saving = f"--checkpoint-dir {tmp_path} --load-checkpoint"
    expected = sft(f"{DPO} {ONE} --train-iters 4")
    log = sft(f"{DPO} {ONE} {saving} --train-iters 2")
    with pytest.raises(MimoLoaderError, match="written with --objective preference; resume it so"):
        sft(f"{ONE} {saving}")
    log += sft(f"{DPO} --component images=dp=1 --component language=tp=2 {saving} --train-iters 4")
    assert_same_run(log, expected)
    assert column(log, "reward_margin") == pytest.approx(column(expected, "reward_margin"), abs=1e-3)


@pytest.mark.slow
def test_an_sft_checkpoint_is_no_start_for_dpo(tmp_path):
    sft(f"{ONE} --micro-batch-size 4 --checkpoint-dir {tmp_path} --train-iters 1")
    with pytest.raises(MimoLoaderError, match="written with --objective sft"):
        sft(f"{DPO} {ONE} --load-checkpoint {tmp_path}")


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("--lora", "--lora"), ("", "--freeze-llm"), ("--freeze-llm", "")])
def test_the_reference_outlasts_other_tuning_and_a_changed_source_and_has_no_dropout(tmp_path, before, after):
    folder = shutil.copytree(saved_model("bytes"), tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    stored["text_config"]["attention_dropout"] = 0.5
    (folder / "config.json").write_text(json.dumps(stored))
    flags = f"{DPO} --hf-model {folder} --lr 0.003 --do-validation --checkpoint-dir {tmp_path}/run --load-checkpoint"
    _, first, _, saved = sft(f"{flags} {ONE} {before} --train-iters 2", "iteration")
    assert first["reward_margin"] == 0 != saved["validation_reward_margin"]
    weights = load_file(folder / "model.safetensors")
    save_file({name: 2 * own for name, own in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    # The 22 held-out pairs needed filler in micro-batches of 4, and now need none.
    resumed, *_ = sft(f"{flags} {SMALL} {after} --train-iters 2 --micro-batch-size 2", "iteration")
    assert resumed == pytest.approx(saved, abs=1e-5)


@pytest.mark.slow
def test_a_loss_that_balances_experts_is_refused():
    with pytest.raises(MimoLoaderError, match=r"has the weight 0\.5.*--moe-aux-loss-coeff 0"):
        sft(f"{DPO} {ONE} --hf-model {saved_model('qwen3_vl_moe')}")


@pytest.mark.parametrize(
    ("flags", "message"), [("--dpo-beta 0.2", "without --objective preference"), (f"{DPO} --dpo-beta 0", "above 0")]
)
def test_a_beta_that_cannot_work_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        read_run(flags.split())
