"""`pretrain`, in Megatron-Bridge's real ordinary loop, with its `vlm_step` and its Qwen2.5-VL at a tiny size.

Transformer Engine and ModelOpt are stood in for, since they need a GPU, and so attention is torch's.
"""

import dataclasses
import functools
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mimo_loader import AlignmentError, ConfigError, DatasetConfig, OrderConfig, StateError, WorkerConfig
from support import clips, loading, sequences, vlm_runs
from support.ranks import HAS_BRIDGE, needs_megatron, on_ranks
from support.vlm_runs import launch

pytestmark = [needs_megatron, pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")]
slow = pytest.mark.slow
IN_ORDER = OrderConfig(dataloader_type="single")
NO_WORKERS = {"workers": WorkerConfig(num_workers=0)}
SKIP = {"train.iterations_to_skip": [2]}
VIRTUAL = {"model.virtual_pipeline_model_parallel_size": 2}
SECRET = "hunter2-key"


def assert_same_run(ranks, expected, start=0, stop=None, names=("losses", "norms", "validation")):
    assert [rank.error for rank in ranks] == [None] * len(ranks)
    for name in names:
        ours, wanted = getattr(ranks[-1], name), getattr(expected[-1], name)
        if name == "validation":  # Bridge evaluates once more after the last iteration
            ours, wanted = ours[:-1], wanted[:-1]
        assert ours == pytest.approx(wanted[start:stop], rel=1e-4), name
    assert ranks[-1].losses


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    mixed = clips.write_mixed(folder, clips.mixed_rows(40, ("i", "", "v", "iv", "", "ii", "")))
    held_out = DatasetConfig(path=loading.write_jsonl(folder, loading.rows(10, [1, 0]), "held_out.jsonl"))
    data = {"dataset": DatasetConfig(path=mixed), "processor": vlm_runs.video_processor(), **NO_WORKERS}
    return SimpleNamespace(folder=folder, data=data, held_out=held_out)


def written(files, name, rows, **settings):
    return {"dataset": DatasetConfig(path=loading.write_jsonl(files.folder, rows, name)), "order": IN_ORDER, **settings}


def weighted(scales):
    """Each step has a scale. At 0.001, a whole global batch weighs less than one token."""
    rows = loading.rows(16, [0, 1])
    for number, row in enumerate(rows):
        answer = {"role": "assistant", "content": row.pop("answer"), "weight": scales[number // 8] * (1 + number % 3)}
        row["messages"] = [{"role": "user", "content": row.pop("question")}, answer]
    return rows


def reasoning(files, is_apart, **settings):
    rows = sequences.reasoned(12)  # each six have twelve answers
    rows, size = (loading.flat(map(sequences.apart, rows)), 12) if is_apart else (rows, 6)
    settings |= {"processor": sequences.thinking_processor(), "micro_batch_size": 2, "global_batch_size": size}
    return written(files, f"reasoning-{size}.jsonl", rows, **settings)


def failing_in_step_3(forward_step):
    def step(state, data_iterator, model):
        output, loss = forward_step(state, data_iterator, model)
        return (output * torch.nan if state.train_state.step == 2 else output), loss

    return step


def drawing_twice(forward_step):
    def step(state, data_iterator, model):
        if data_iterator.loader.consumed_samples == 8:
            next(data_iterator)
        return forward_step(state, data_iterator, model)

    return step


def drawing_twice_in_evaluation(forward_step):
    def step(state, data_iterator, model):
        if not model.training:
            next(data_iterator)
        return forward_step(state, data_iterator, model)

    return step


def wrapped(forward_step):
    return lambda state, data_iterator, model: forward_step(state, data_iterator, model)


def with_a_loss_for_pairs(forward_step):
    def margin(mask, losses):
        chosen, rejected = (losses * mask).sum(1).view(-1, 2).T
        total, pairs = (chosen - rejected).sum(), torch.tensor(len(chosen), dtype=torch.int)
        return total, pairs, {"margin": torch.stack([total.detach(), pairs])}

    def step(state, data_iterator, model):
        output, loss = forward_step(state, data_iterator, model)
        return output, functools.partial(margin, loss.args[0])

    return step


def with_a_mean_for_a_loss(forward_step):
    def step(state, data_iterator, model):
        output, loss = forward_step(state, data_iterator, model)
        return output, lambda losses: loss(losses)[::2]

    return step


def without_video(cfg, config):
    def narrow(chunks):
        chunks[0].forward = lambda input_ids, pixel_values: None
        return chunks

    cfg.model.register_pre_wrap_hook(narrow)


def pairs(files):
    return written(files, "pairs.jsonl", sequences.pairs(19)[3:], objective="preference")


@pytest.fixture(scope="module")
def one(files):
    rerun = {"flags": f"--checkpoint-dir {files.folder}/rerun"}
    rerun["bridge"] = {"rerun_state_machine.rerun_mode": "validate_results", "checkpoint.save_interval": 1}
    return launch(
        1,
        files.data,
        plain={"held_out": files.held_out},
        alone={"held_out": files.held_out, "loader": {"micro_batch_size": 1}},
        skipping={"bridge": SKIP},
        apart={"flags": "--train-iters 2", "loader": reasoning(files, True)},
        whole_weights={"flags": "--train-iters 2", "loader": written(files, "whole.jsonl", weighted([1, 1]))},
        failed={**rerun, "wrap": failing_in_step_3},
        rerun=rerun,
        greedy={"wrap": drawing_twice},
        greedy_evaluation={"wrap": drawing_twice_in_evaluation, "held_out": files.held_out},
        two_values={"wrap": with_a_mean_for_a_loss},
        without_video={"change": without_video, "loader": {"order": IN_ORDER}},
        pairs={"flags": "--train-iters 2", "loader": pairs(files), "wrap": with_a_loss_for_pairs},
        wrapped_pairs={"flags": "--train-iters 2", "loader": pairs(files), "wrap": wrapped},
        no_weights={"bridge": {"checkpoint.pretrained_checkpoint": str(files.folder)}},
    )


def with_secret(cfg, config):
    return dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, storage_options={"key": SECRET}))


def misread(row):
    return {**row, "answer": row["answer"].replace("Answer 11", "Bnswer 11")}  # in step 2


def misread_on_rank_1(cfg, config):
    dataset = dataclasses.replace(config.dataset, schema=misread)
    return dataclasses.replace(config, dataset=dataset) if dist.get_rank() else config


def with_groups_of_its_own(cfg, config):
    from megatron.core import parallel_state

    from tiny_bridge.unsplit import on_cpu

    with on_cpu():
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)


@pytest.fixture(scope="module")
def two(files):
    held_out, short = {"held_out": files.held_out}, "--train-iters 2"
    saving = f"{short} --checkpoint-dir {files.folder}/run"
    virtual = {**VIRTUAL, "model.overlap_p2p_comm": True, "model.batch_p2p_comm": False}
    return launch(
        2,
        files.data,
        saved={"flags": saving, "change": with_secret, **held_out},
        tp={"flags": f"{short} --tp 2 --packing in_batch", **held_out},
        virtual={"flags": f"{short} --pp 2 --packing in_batch", "bridge": virtual, **held_out},
        sequences={"flags": f"{short} --pp 2", "loader": reasoning(files, False)},
        packed_sequences={"flags": f"{short} --packing in_batch", "loader": reasoning(files, False)},
        fractions={"flags": f"{short} --pp 2", "loader": written(files, "parts.jsonl", weighted([0.07, 0.001]))},
        skip_saved={"flags": f"--pp 2 --train-iters 3 --checkpoint-dir {files.folder}/skip", "bridge": SKIP | virtual},
        skip_resumed={"flags": f"--checkpoint-dir {files.folder}/skip"},
        pairs={"flags": short, "loader": pairs(files), "wrap": with_a_loss_for_pairs},
        misread={
            "flags": "--pp 2",
            "loader": written(files, "text.jsonl", loading.rows(40, [0])),
            "change": misread_on_rank_1,
        },
        own_groups={"change": with_groups_of_its_own},
    )


@pytest.fixture(scope="module")
def four(files, two):
    shutil.copytree(files.folder / "run", files.folder / "lost", ignore=shutil.ignore_patterns("mimo_loader"))
    resume, held_out = f"--checkpoint-dir {files.folder}", {"held_out": files.held_out}
    return launch(
        4,
        files.data,
        resumed={"flags": f"{resume}/run", "loader": {"micro_batch_size": 8}, **held_out},
        lost={"flags": f"{resume}/lost"},
        middle={"flags": "--pp 4 --train-iters 3", "bridge": SKIP},
        mapped={"flags": "--pp 2 --train-iters 2", "bridge": {"dist.use_tp_pp_dp_mapping": True}, **held_out},
    )


@slow
def test_a_batch_trains_and_evaluates_as_its_samples_do_alone(one):
    assert len(set(one["plain"][0].losses)) == 4 and len(set(one["plain"][0].validation)) == 5
    assert one["plain"][0].stats["images_decoded"] and one["plain"][0].stats["video_decoded"]
    assert_same_run(one["plain"], one["alone"])


@slow
@pytest.mark.parametrize("job", ["saved", "tp", "virtual"])
def test_dp_tp_and_a_virtual_pipeline_give_the_run_of_one_rank_packed_or_not(one, two, job):
    assert_same_run(two[job], one["plain"], stop=2)


@slow
def test_ranks_may_be_ordered_with_dp_last(one, four):
    assert_same_run(four["mapped"], one["plain"], stop=2)


@slow
def test_a_run_saved_at_dp_2_goes_on_at_dp_4_with_the_same_training_and_validation_rows(one, four):
    """Ten validation rows are 12 slots in micro-batches of 4, and 16 in those of 8."""
    assert_same_run(four["resumed"], one["plain"], start=2)


@slow
def test_a_checkpoint_without_its_loader_state_is_refused(four):
    for rank in four["lost"]:
        assert isinstance(rank.error, StateError) and "no loader state" in str(rank.error) and not rank.ids


@slow
def test_no_file_of_a_checkpoint_holds_a_credential(files, two):
    saved = [path for path in (files.folder / "run").rglob("*") if path.is_file()]
    assert "run_config.yaml" in {path.name for path in saved}
    assert not [path for path in saved if SECRET.encode() in path.read_bytes()]


@slow
def test_middle_stages_skip_an_iteration_too_and_only_the_first_stage_decodes(one, four):
    plain, ranks = one["plain"][0].ids, four["middle"]
    assert [rank.ids for rank in ranks] == [plain[:2] + plain[4:6]] * 4
    assert_same_run(ranks, one["skipping"], stop=2)
    assert [bool(rank.stats["images_decoded"] + rank.stats["video_decoded"]) for rank in ranks] == [1, 0, 0, 0]


@slow
def test_a_skip_holds_under_a_virtual_pipeline_and_across_a_resume(one, two):
    assert_same_run(two["skip_saved"], one["skipping"], stop=2)
    assert_same_run(two["skip_resumed"], one["skipping"], start=2)


@slow
def test_a_save_by_the_rerun_state_machine_resumes_with_the_samples_of_the_failed_step(one):
    (plain,), (failed,), (rerun,) = one["plain"], one["failed"], one["rerun"]
    assert isinstance(failed.error, SystemExit) and failed.ids == plain.ids[:6] + plain.ids[4:6]
    assert rerun.ids[:2] == plain.ids[4:6]


@slow
@pytest.mark.parametrize("job", ["sequences", "packed_sequences"])
def test_a_sample_of_several_sequences_trains_as_those_do_alone(one, two, job):
    assert_same_run(two[job], one["apart"])


@slow
def test_fractional_weights_give_the_mean_of_whole_ones_in_the_same_proportions(one, two):
    assert_same_run(two["fractions"], one["whole_weights"])


@slow
def test_pairs_go_to_a_loss_of_ones_own_and_never_to_bridges(one, two):
    assert_same_run(two["pairs"], one["pairs"])
    assert "rejected answers" in str(one["wrapped_pairs"][0].error)


@slow
def test_a_loss_that_does_not_give_its_tokens_is_refused_before_a_step(one):
    assert "returns 2 values" in str(one["two_values"][0].error) and not one["two_values"][0].norms


@slow
def test_a_forward_step_that_draws_too_many_batches_is_stopped(one):
    (training,), (evaluating,) = one["greedy"], one["greedy_evaluation"]
    assert "at 20 samples and Bridge at 16" in str(training.error) and len(training.norms) == 1
    assert "at 16 samples and Bridge at 8" in str(evaluating.error)


@slow
def test_stages_that_differ_stop_before_that_optimizer_step(two):
    for rank in two["misread"]:
        assert isinstance(rank.error, AlignmentError) and "tokens" in str(rank.error) and len(rank.norms) == 1


@slow
def test_media_that_the_step_would_drop_missing_weights_and_foreign_groups_are_refused(one, two):
    assert "pixel_values_videos, which the model's forward does not take" in str(one["without_video"][0].error)
    assert isinstance(one["no_weights"][0].error, FileNotFoundError)
    assert all("another rank's samples" in str(rank.error) for rank in two["own_groups"])


def gpt_step(_):
    from megatron.bridge.training.gpt_step import forward_step

    return functools.partial(forward_step)


def on_two_ranks(cfg, config):
    """Bridge's size is for one rank, so the same number is a mix-up."""
    cfg.get_data_parallel_size = lambda world_size: 2


def with_two_stages(cfg, config):
    cfg.get_data_parallel_size = lambda world_size: 1
    cfg.model.pipeline_model_parallel_size = 2


def with_halved_size(cfg, config):
    on_two_ranks(cfg, config)
    cfg.train.micro_batch_size = 2


def as_gemma(cfg, config):
    from megatron.bridge.models.gemma_vl.gemma3_vl_provider import Gemma3VLModelProvider

    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "calculate_per_token_loss": True}
    cfg.model = Gemma3VLModelProvider(**sizes, bf16=False, params_dtype=torch.float32)


def with_untuned_images(cfg, config):
    from mimo_loader.models.processor import load_processor

    with_two_stages(cfg, config)
    family = load_processor(config).family
    family.adapters["images"] = family.offers()["images"][-1](family)


HELD_OUT = DatasetConfig(path="never opened")
MISMATCHES = {
    "4 on each of 2 DP ranks.*micro_batch_size=8": {"change": on_two_ranks},
    "global_batch_size is 16": {"bridge": {"train.global_batch_size": 16}},
    "rampup_batch_size.*ignores": {"bridge": {"train.rampup_batch_size": [4, 4, 16]}},
    "depends on the layout": {"bridge": {"model.calculate_per_token_loss": False}},
    "variable_seq_lengths=True": {"bridge": {"model.variable_seq_lengths": False}, "change": with_two_stages},
    "overlap_p2p_comm=True": {"bridge": VIRTUAL, "change": with_two_stages},
    "overlap_grad_reduce is on": {"bridge": {"ddp.overlap_grad_reduce": True}},
    "would pack": {"bridge": {"dataset": SimpleNamespace(enable_in_batch_packing=True)}},
    "neither media nor": {"bridge": {"model.overlap_moe_expert_parallel_comm": True}},
    "tp_comm_overlap needs": {"bridge": {"model.tp_comm_overlap": True}},
    "Under FSDP": {"bridge": {"dist.use_torch_fsdp2": True}, "change": with_halved_size},
    "probe_horizon": {"bridge": {"train.num_epochs": 1}},
    "seq_length=512.*at most 256": {"bridge": {"model.seq_length": 256}},
    r"image_token_id is 5.*set that id to \d+": {"bridge": {"model.image_token_id": 5}},
    "patch_size=16.*patch_size=14": {"bridge": {"model.vision_config.patch_size": 16}},
    "apart in Bridge's Gemma": {"flags": "--packing in_batch", "change": as_gemma},
    "would not evaluate": {"bridge": {"validation.eval_iters": 0}, "held_out": HELD_OUT},
    "micro-batches of 8.*over 2 DP ranks": {
        "bridge": {"validation.eval_micro_batch_size": 4},
        "change": with_halved_size,
        "held_out": HELD_OUT,
    },
    "from megatron.bridge.training.gpt_step": {"wrap": gpt_step},
    "rejected answers": {"loader": {"objective": "preference"}},
    "leave it unset": {"loader": {"batch_format": "transformers"}},
    "later stages need the grids": {"change": with_untuned_images},  # last, since the processor stays changed
}


def refusals(rank):
    return {message: vlm_runs.run(**job) for message, job in MISMATCHES.items()}


def test_a_config_that_does_not_fit_is_refused_with_the_fix_before_a_model_is_built():
    wrong = {
        message: seen.error
        for message, seen in on_ranks(1, refusals)[0].items()
        if seen.is_built or not (isinstance(seen.error, ConfigError) and re.search(message, str(seen.error)))
    }
    assert not wrong
