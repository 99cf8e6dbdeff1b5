"""Nine real ranks in three modules give the gradients of transformers' own unsplit Qwen2.5-Omni thinker."""

import pytest
import torch
from transformers import Qwen2_5OmniThinkerForConditionalGeneration as Thinker

from mimo_loader import Layout, OrderConfig
from mimo_loader.cli.demo import tiny_omni
from support import bridge_runs
from support.clips import mixed_rows, omni_config, sound, video
from support.gradients import TOLERANCE, run_split
from support.loading import colocated, read
from support.ranks import needs_megatron, sft
from support.sft_runs import assert_same_run

pytestmark = [needs_megatron, pytest.mark.slow]
JOB = Layout.parse(["images=dp=2", "audio=dp=3", "language=dp=4"])
NINE = "--component images=dp=2 --component audio=dp=3 --component language=dp=4 --micro-batch-size 12"
FOUR = "--component images=dp=1 --component audio=dp=2 --component language=dp=1 --micro-batch-size 12"


def settings(source, **options):
    order = OrderConfig(dataloader_type="single")
    small = {"videos_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 84 * 84}}}
    defaults = {"micro_batch_size": 12, "global_batch_size": len(source), "order": order, "processor_kwargs": small}
    return omni_config(processor=tiny_omni(None), **defaults | options)


def unsplit(source, **options):
    """The model finds its own positions, one sample at a time."""
    network, sums = Thinker.from_pretrained(tiny_omni(None)), []
    own = settings(source, micro_batch_size=1, batch_format="transformers", **options)
    for batch in read(own, source=source, evaluation=True):
        batch.pop("position_ids", None)
        with_sound = own.use_audio_in_video and bool(batch.num_media.get("audio"))
        sums.append((network(**batch, use_audio_in_video=with_sound).loss, batch.num_supervised_tokens))
    loss = sum(mean * count for mean, count in sums) / sum(count for _, count in sums)
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in network.named_parameters() if weight.grad is not None}


def errors(gradients, expected):
    """The relative error of each module's gradient."""
    found = {}
    for part in ("visual", "audio_tower", "language_model"):
        names = [name for name in expected if part in name]
        ours, theirs = (torch.cat([side[name].flatten() for name in names]) for side in (gradients, expected))
        found[part] = ((ours - theirs).norm() / theirs.norm()).item()
    return found


def check(source, job=JOB, packing="none", **options):
    loss, gradients, _ = run_split(settings(source, packing=packing, **options), job, source, model=tiny_omni(None))
    expected_loss, expected = unsplit(source, **options)
    assert loss == pytest.approx(expected_loss, rel=TOLERANCE)
    assert max(errors(gradients, expected).values()) < TOLERANCE


@pytest.mark.parametrize("packing", ["none", "in_batch"])
def test_three_modules_give_one_processs_gradients_also_where_a_micro_batch_lacks_a_modality(packing):
    lacking = [row for mixes in (["v", "i", ""], ["a", "", "", "", "", "aa"], [""]) for row in mixed_rows(12, mixes)]
    check(mixed_rows(12) + lacking, packing=packing)


def test_so_they_do_on_the_same_ranks():
    check(mixed_rows(12) + mixed_rows(12, ["a", "", "", "", "", "", "v"]), colocated(2, 2, audio=1), "in_batch")


def test_a_videos_own_sound_trains_as_in_one_process():
    videos = [video(6 + n, 4, seed=n, kind="matroska", seconds_of_sound=n % 3 * 1.3) for n in range(12)]
    source = [{"video": content, "question": "Q", "answer": f"A{n}"} for n, content in enumerate(videos)]
    check(source, Layout.parse(["images=dp=2", "audio=dp=3", "language=dp=1"]), use_audio_in_video=True)


@pytest.mark.parametrize(("column", "tower"), [("audio", "audio_tower"), ("video", "visual")])
def test_a_control_with_two_swapped_clips_fails_that_check(column, tower):
    source = [
        {"audio": sound(0.5, seed=n), "video": video(4, seed=n), "question": "Q", "answer": chr(97 + n) * 3}
        for n in range(12)
    ]
    expected = unsplit(source)[1]
    source[1][column], source[9][column] = source[9][column], source[1][column]
    job = Layout.parse(["images=dp=1", "audio=dp=2", "language=dp=1"])
    gradients = run_split(settings(source), job, source, model=tiny_omni(None))[1]
    assert errors(gradients, expected)[tower] > 1000 * TOLERANCE


def test_a_run_resumes_under_another_layout(tmp_path):
    expected = sft(f"{FOUR} --train-iters 12")
    sft(f"{NINE} --train-iters 3 --checkpoint-dir {tmp_path}/run")
    assert expected[-1]["loss"] < expected[0]["loss"] / 1.5
    assert_same_run(sft(f"{FOUR} --train-iters 12 --load-checkpoint {tmp_path}/run"), expected[3:])


def test_the_thinker_trains_and_is_saved_with_both_towers(tmp_path):
    sft(f"{FOUR} --hf-model tiny-omni --lr 0.01 --train-iters 2 --freeze-vision --output-dir {tmp_path}")
    before, after = (dict(Thinker.from_pretrained(path).named_parameters()) for path in (tiny_omni(None), tmp_path))
    changed = {name for name, weight in before.items() if not torch.equal(weight, after[name])}
    towers = {name.split(".")[2] for name in changed if "visual" in name or "audio_tower" in name}
    assert towers == {"merger", "proj"} and "lm_head.weight" in changed


def test_bridges_own_loop_trains_three_modules_as_it_does_with_one_rank_for_each():
    flags = "--micro-batch-size 12 --global-batch-size 12 --seq-length 900"
    split, plain = (
        bridge_runs.run(f"images=dp={images} audio=dp={audio} language=dp={language}", flags)[-1]
        for images, audio, language in ((2, 3, 4), (1, 1, 1))
    )
    assert split.error is None and split.note["stats"]["audio"] and len(split.losses) == 3
    assert split.losses == pytest.approx(plain.losses, rel=1e-4) and split.norms == pytest.approx(plain.norms, rel=1e-3)
