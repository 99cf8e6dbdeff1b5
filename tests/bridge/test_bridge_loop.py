"""`pretrain`, in Megatron-Bridge's real loop. Transformer Engine and ModelOpt are stood in for; they need a GPU."""

import dataclasses
import functools
import json

import pytest
import torch

from mimo_loader import AlignmentError, ConfigError, DatasetConfig, OrderConfig
from mimo_loader.loader import saved_states
from support import bridge_runs, loading, sequences
from support.bridge_runs import run
from support.ranks import HAS_BRIDGE, needs_megatron, on_ranks

pytestmark = [needs_megatron, pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")]
ONE_ONE, TWO_THREE = "images=dp=1 language=dp=1", "images=dp=2 language=dp=3"
SIX_STEPS = "--train-iters 6 --eval-interval 1"


def assert_same_run(ranks, expected, start=0, stop=None):
    assert [rank.error for rank in ranks] == [None] * len(ranks)
    for name in ("losses", "norms", "validation"):
        wanted = getattr(expected[-1], name)[start:stop]
        assert getattr(ranks[-1], name) == pytest.approx(wanted, rel=2e-5), name
    assert ranks[-1].losses


@pytest.fixture(scope="module")
def reference():
    ranks = run(ONE_ONE, SIX_STEPS)
    assert len(set(ranks[-1].losses)) == len(set(ranks[-1].validation)) == 6
    return ranks


@pytest.mark.parametrize(
    ("components", "options"),
    [
        ("images=dp=2 language=dp=1", {"scalable_dp": False}),
        pytest.param(
            "images=dp=3 language=dp=2,pp=2", {"packing": "in_batch", "balance": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_any_layout_gives_the_losses_and_gradient_norms_of_one_rank_each(reference, components, options):
    assert_same_run(run(components, "--eval-interval 1", options), reference, stop=3)


def staged_encoder(rank, cfg, config):
    """Its second stage passes the embeddings on. Megatron asks these two things of any pipelined module."""
    kind = cfg.model.modality_submodules_spec["images"].module
    kind.pre_process, kind.share_embeddings_and_output_weights = True, False


@pytest.mark.slow
@pytest.mark.parametrize(("language", "size"), [("dp=1,tp=2", 2), ("dp=3", 3)])
def test_an_encoder_has_stages_that_draw_no_batch_at_any_dp_pair(reference, language, size):
    ranks = run(f"language={language} images=dp=2,pp=2", "--eval-interval 1", change=staged_encoder)
    assert_same_run(ranks[:size], reference, stop=3)


def test_colocated_modules_are_refused_before_bridge_starts():
    (rank,) = run("images=dp=1,rank_offset=0 language=dp=1,rank_offset=0")
    assert "Bridge's loop cannot run" in str(rank.error)


@pytest.mark.slow
def test_a_run_saved_at_2_3_resumes_at_3_2_with_the_same_training_and_validation_losses(reference, tmp_path):
    flags = f"--eval-interval 1 --checkpoint-dir {tmp_path} --checkpoint-interval 2"  # step 3 is off the interval
    first = run(TWO_THREE, flags)
    assert_same_run(first, reference, stop=3)
    assert [rank.note["stats"]["samples"] for rank in first] == [18, 18, 12, 12, 12]
    assert [bool(rank.note["stats"]["images_decoded"]) for rank in first] == [True, True, False, False, False]
    assert_same_run(run("images=dp=3 language=dp=2", f"{flags} --train-iters 6"), reference, start=3)


def save_through_msc(rank, cfg, config):
    from megatron.core.msc_utils import MultiStorageClientFeature

    MultiStorageClientFeature.enable()


@pytest.mark.slow
def test_a_run_resumes_from_a_remote_path_with_the_same_validation_rows_in_smaller_micro_batches(
    reference, tmp_path, monkeypatch
):
    """The 22 validation rows would be 24 slots in micro-batches of 6, and 22 in those of 2."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "store").mkdir()
    profile = {"storage_provider": {"type": "file", "options": {"base_path": str(tmp_path / "store")}}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"runs": profile}}))
    monkeypatch.setenv("MSC_CONFIG", str(tmp_path / "msc.json"))
    flags = "--checkpoint-dir msc://runs/a --eval-interval 1"
    run(ONE_ONE, f"{flags} --train-iters 2 --checkpoint-interval 2", change=save_through_msc)
    assert saved_states.saved_iterations(tmp_path / "store/a/mimo_loader") == [0, 2]
    assert not (tmp_path / "msc:/runs/a/mimo_loader").exists()
    resumed = run(ONE_ONE, f"{flags} --train-iters 4 --micro-batch-size 2", change=save_through_msc)
    assert_same_run(resumed, reference, start=2, stop=4)


def another_seed(rank, cfg, config):
    return dataclasses.replace(config, order=OrderConfig(seed=7)) if rank == 1 else None


def test_one_rank_with_another_seed_stops_every_rank_before_a_forward():
    for rank in run("images=dp=2 language=dp=1", change=another_seed):
        assert isinstance(rank.error, AlignmentError) and "rank 1 has 7" in str(rank.error)
        assert rank.forwards == 0


def in_order(path, config):
    return dataclasses.replace(config, dataset=DatasetConfig(path=path), order=OrderConfig(dataloader_type="single"))


def own_copy(paths, rank, cfg, config):
    return in_order(paths[rank], config)


def misread(row):
    return {**row, "answer": row["answer"].replace("Answer 15", "Bnswer 15")}  # in step 2


def own_schema(path, rank, cfg, config):
    config = in_order(path, config)
    return dataclasses.replace(config, dataset=DatasetConfig(path=path, schema=misread)) if rank else config


def test_a_difference_that_shows_later_stops_the_job_before_that_optimizer_step(tmp_path):
    path = loading.write_jsonl(tmp_path, loading.rows(100, [0]))
    for rank in run(ONE_ONE, change=functools.partial(own_schema, path)):
        assert isinstance(rank.error, AlignmentError) and "tokens" in str(rank.error)
        assert (len(rank.norms), rank.forwards) == (1, 4)


def thinking(path, processor, rank, cfg, config):
    return dataclasses.replace(in_order(path, config), processor=processor)


@pytest.mark.slow
def test_chats_that_share_their_images_train_as_their_sequences_do_alone(tmp_path):
    source = sequences.reasoned(18)  # each six have twelve answers
    whole, apart = (
        functools.partial(thinking, loading.write_jsonl(tmp_path, rows, name), sequences.thinking_processor())
        for name, rows in (("whole.jsonl", source), ("apart.jsonl", loading.flat(map(sequences.apart, source))))
    )
    ranks = run(TWO_THREE, "--global-batch-size 6", change=whole)
    assert_same_run(ranks, run(ONE_ONE, change=apart))
    assert sum(rank.note["stats"]["images_decoded"] for rank in ranks) == sum(len(row["images"]) for row in source)


def on_pairs(rank, path, is_own):
    """With a forward step that has a loss of its own, or else one that wraps Bridge's."""
    cfg, config, _ = bridge_runs.job(ONE_ONE, "--train-iters 1")
    from megatron.bridge.training.megatron_mimo_step import forward_step

    import mimo_bridge

    config, seen = dataclasses.replace(in_order(path, config), objective="preference"), []

    def margin(mask, losses):
        chosen, rejected = (losses * mask).sum(1).view(-1, 2).T
        total, pairs = (chosen - rejected).sum(), torch.tensor(len(chosen), dtype=torch.int)
        return total, pairs, {"lm loss": torch.stack([total.detach(), pairs])}

    def forward(state, data_iterator, model):
        if not is_own:
            output, loss = forward_step(state, data_iterator, model)
            if loss:
                with pytest.raises(ConfigError, match="rejected answers"):
                    loss(output)
            return output, loss and functools.partial(margin, loss.args[0])
        batch = next(data_iterator)
        seen.append(batch.sequence_samples)
        output, mask = model(**batch)
        return output, functools.partial(margin, mask)

    with mimo_bridge.cpu_mode():
        with pytest.raises(ConfigError, match=r"rejected answers.*mimo-sft --objective preference"):
            mimo_bridge.pretrain(cfg, forward_step, config)
        mimo_bridge.pretrain(cfg, forward, config)
    return seen


@pytest.mark.parametrize("is_own", [pytest.param(True, marks=pytest.mark.slow), False])
def test_pairs_go_to_a_loss_of_ones_own_and_never_to_bridges(tmp_path, is_own):
    seen = on_ranks(2, on_pairs, loading.write_jsonl(tmp_path, sequences.pairs(15)[3:]), is_own)[-1]
    assert not is_own or seen == [sorted([*range(6)] * 2)] * 2


def deep_stack(path, rank, cfg, config):
    """An encoder three times as wide as the language model, under a model class of its family's own."""
    from megatron.core.models.mimo import MimoModel

    from tiny_bridge.model import WIDTH

    class DeepStackModel(MimoModel):
        def align_embeddings_by_token_positions(self, modality_embeddings, *arguments, **options):
            if modality_embeddings["images"].numel():  # as Qwen3-VL's, it passes an empty one on untouched
                first, second, third = modality_embeddings["images"].split(WIDTH, dim=-1)
                modality_embeddings = {**modality_embeddings, "images": first + 2 * second - third}
            return super().align_embeddings_by_token_positions(modality_embeddings, *arguments, **options)

    def reclass(models):
        models[0].__class__ = DeepStackModel
        return models

    cfg.model.register_pre_wrap_hook(reclass)
    cfg.model.modality_submodules_spec["images"].submodules["encoders"]["qwen_visual"].params["width"] = 3 * WIDTH
    return in_order(path, config)


@pytest.mark.slow
def test_a_wide_encoder_trains_though_ranks_have_no_image_and_keeps_its_model_class(tmp_path):
    # At <2,3>: a sender with none, a receiver with none beside one with some, and a micro-batch with none at all.
    images = [0, 0, 0, 1, 2, 1] + [1, 1, 0, 0, 0, 0] + [0] * 6 + [1, 0, 0, 0, 0, 2]
    change = functools.partial(deep_stack, loading.write_jsonl(tmp_path, loading.rows(36, images)))
    expected, ranks = run(ONE_ONE, change=change), run(TWO_THREE, change=change)
    assert_same_run(ranks, expected)
    assert ranks[0].note["classes"][1:4] == ["CanonicalMimoModel", "DeepStackModel", "MimoModel"]


@pytest.mark.slow
def test_fractional_weights_give_the_mean_of_whole_ones_in_the_same_proportions(tmp_path):
    def chats(name, scales):
        """Each step has a scale. At 0.001, a whole global batch weighs less than one token."""
        source = loading.rows(36)
        for number, row in enumerate(source):
            weight = scales[number // 12] * (1 + number % 3)
            answer = {"role": "assistant", "content": row.pop("answer"), "weight": weight}
            row["messages"] = [{"role": "user", "content": row.pop("question")}, answer]
        return functools.partial(own_copy, [loading.write_jsonl(tmp_path, source, name)] * 3)

    expected = run(ONE_ONE, "--eval-interval 1", change=chats("whole.jsonl", [1, 1, 1]))
    ranks = run("images=dp=1 language=dp=2", "--eval-interval 1", change=chats("parts.jsonl", [0.07, 0.001, 0.3]))
    assert_same_run(ranks, expected)


def language_config(cfg):
    return cfg.model.language_model_spec.params["config"]


def encoder_spec(cfg):
    return cfg.model.modality_submodules_spec["images"].submodules["encoders"]["qwen_visual"]


def plain_optimizer(cfg):
    cfg.optimizer.use_distributed_optimizer = cfg.ddp.use_distributed_optimizer = False


def stock_dataset(cfg, **options):
    from megatron.bridge.data.base import DataloaderConfig

    cfg.dataset = DataloaderConfig(dataloader_type="cyclic")
    vars(cfg.dataset).update(options)


def rename_encoder(cfg):
    cfg.model.modality_submodules_spec["images"].submodules["encoders"] = {"clip": encoder_spec(cfg)}


MISMATCHES = {
    r"special_token_ids\['images'\] is 5.*set that id to \d+": lambda cfg: cfg.model.special_token_ids.update(images=5),
    r"key 'qwen_visual'.*\['clip'\].*encoder_key": rename_encoder,
    "patch_size=16.*patch_size=14": lambda cfg: encoder_spec(cfg).params.update(patch_size=16),
    "spatial_merge_size=4": lambda cfg: setattr(encoder_spec(cfg).params["config"], "spatial_merge_size", 4),
    "mtp_num_layers=1.*mtp=True": lambda cfg: setattr(language_config(cfg), "mtp_num_layers", 1),
    "'batch'.*set it to 'cyclic'": lambda cfg: stock_dataset(cfg, dataloader_type="batch"),
    "would pack": lambda cfg: stock_dataset(cfg, enable_in_batch_packing=True),
    "depends on the layout": lambda cfg: setattr(language_config(cfg), "calculate_per_token_loss", False),
    "use_distributed_optimizer=True": plain_optimizer,
    "global_batch_size is 24": lambda cfg: setattr(cfg.train, "global_batch_size", 24),
    "would not evaluate": lambda cfg: setattr(cfg.validation, "eval_iters", 0),
    "set cfg.validation.eval_micro_batch_size": lambda cfg: setattr(cfg.validation, "eval_micro_batch_size", 12),
    "evaluate 8 samples": lambda cfg: setattr(cfg.validation, "eval_global_batch_size", 8),
}


def refusals(rank):
    import mimo_bridge

    for message, change in MISMATCHES.items():
        cfg, config, validation = bridge_runs.job("images=dp=2 language=dp=3,pp=2", "--eval-interval 1")
        change(cfg)
        with pytest.raises(ConfigError, match=message):
            mimo_bridge.pretrain(cfg, None, config, validation)
    cfg, config, _ = bridge_runs.job("images=dp=1,tp=3 language=dp=1")
    with pytest.raises(ValueError, match="power of 2"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "get_world_size", lambda: 4)
        mimo_bridge.pretrain(cfg, None, config)


def test_a_bridge_config_that_does_not_fit_is_refused_with_the_fix_before_a_model_is_built():
    on_ranks(1, refusals)


def too_short(rank, cfg, config):
    cfg.train.train_iters = 21
    return dataclasses.replace(config, order=OrderConfig(dataloader_type="single"))


def test_a_single_order_that_ends_too_early_is_refused_before_a_forward():
    for rank in run(ONE_ONE, change=too_short):
        assert "ends at iteration 20" in str(rank.error) and rank.forwards == 0


def group_timeouts(rank):
    import torch.distributed as dist

    from mimo_bridge.timeouts import group_timeout, groups_with_timeout

    with groups_with_timeout(group_timeout(loading.config(workers={"timeout": 1000}))):
        groups = [dist.new_group([0]), dist.new_subgroups_by_enumeration([[0]])[0]]
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


def test_process_groups_wait_longer_than_the_loader():
    assert on_ranks(1, group_timeouts) == [[2200, 2200]]


def with_controls(rank, cfg, config):
    cfg.train.iterations_to_skip = [2]
    own = {"transform": "support.functions:reword", "image_transform": "support.functions:torchvision"}
    chosen = {"filter": {"answer": {"not": "none"}}, "holdout": 0.1}
    return dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, **own, **chosen))


@pytest.mark.slow
def test_transforms_a_filter_and_a_skipped_iteration_hold_across_layouts_and_a_resume(reference, tmp_path):
    expected = run(ONE_ONE, "--train-iters 4", change=with_controls)
    assert len(expected[-1].losses) == 3 and expected[-1].losses[0] != reference[-1].losses[0]
    assert expected[-1].note["stats"]["samples"] == 36
    flags = f"--checkpoint-dir {tmp_path} --checkpoint-interval 2"
    assert_same_run(
        run("images=dp=2 language=dp=1", f"{flags} --train-iters 2", change=with_controls), expected, stop=1
    )
    assert_same_run(run(ONE_ONE, f"{flags} --train-iters 4", change=with_controls), expected, start=1)


@pytest.mark.slow
def test_a_run_goes_on_with_appended_rows_once_they_are_accepted(tmp_path):
    def data(count):
        return {"dataset": DatasetConfig(path=loading.write_jsonl(tmp_path, loading.rows(count, [1])))}

    flags = f"--checkpoint-dir {tmp_path}/run --checkpoint-interval 2"  # step 3 is off the interval
    assert run(ONE_ONE, flags, data(48))[0].error is None
    assert "give pretrain() accept_changes=True" in str(run(ONE_ONE, f"{flags} --train-iters 6", data(72))[0].error)
    ranks = run("images=dp=2 language=dp=1", f"{flags} --train-iters 6", data(72), accept_changes=True)
    assert sorted(ranks[-1].note["iterations"]) == [[1 + number // 12] for number in range(72)]
