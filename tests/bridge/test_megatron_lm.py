"""`pretrain_megatron_lm`, in Megatron-LM's real loop. Each fixture is one launch of ranks that runs several jobs."""

import contextlib
import functools
import json
import shutil

import pytest
from PIL import Image

from mimo_loader import AlignmentError, ConfigError, OrderConfig, StateError
from support import loading
from support.lm_runs import GLOBAL, Job, evaluated, run, trained
from support.lm_variants import (
    HELD_OUT,
    ROWS,
    another_seed,
    counting_half,
    drawing_in_one_chunk,
    drawing_twice,
    frozen_tower,
    own_groups,
    own_model_config,
    rejecting,
    split,
    stock_loop,
    weighing,
    without_tokens,
)
from support.ranks import needs_megatron

pytestmark = [needs_megatron, pytest.mark.slow]
BASE = f"--global-batch-size {GLOBAL} --train-iters 6 --eval-interval 1 --eval-iters 1"
SKIP = f"--global-batch-size {GLOBAL} --train-iters 4 --iterations-to-skip 2"
SCHEDULE = f"--step-batch-size-schedule 0:6,{12 * 512}:12 --train-iters 4"  # its thresholds are in tokens
FULL = f"--global-batch-size {GLOBAL} --train-iters 2 --eval-interval 1 --full-validation"
VIRTUAL = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
STOCK = f"--global-batch-size {GLOBAL} --dataloader-type cyclic --num-workers 0 --micro-batch-size 1 --train-iters 5"
ORIGIN = {"shuffle": "megatron", "origin_framework": "megatron-lm", "origin_dp_size": 4, "origin_micro_batch_size": 4}
BALANCED, PACKED = {"balance": True}, {"packing": "in_batch"}


def vqa_rad(folder, rows):
    """Its questions and answers in place of the rows', and as many of its images as each row has, made small."""
    stored = json.loads((folder / "vqa_rad.json").read_text())[::20]

    def image(row):
        with Image.open(folder / "images" / row["image_name"]) as opened:
            opened.thumbnail((112, 112))
            return loading.encoded(opened)

    return [
        {
            "images": list(map(image, stored[number : number + len(row["images"])])),
            **{key: str(stored[number][key]) for key in ("question", "answer")},
        }
        for number, row in enumerate(rows)
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory, request):
    """VQA-RAD where it is present, and otherwise generated pictures."""
    folder, rows = tmp_path_factory.mktemp("lm"), loading.rows(ROWS + HELD_OUT, size=(56, 56))
    with contextlib.suppress(pytest.skip.Exception):
        rows = vqa_rad(request.getfixturevalue("shared_data") / "vqa_rad", rows)
    loading.write_jsonl(folder, rows[:ROWS])
    loading.write_jsonl(folder, rows[ROWS:], "validation.jsonl")
    return folder


def at(folder, interval=2):
    return f"--save {folder} --load {folder} --save-interval {interval}"


@pytest.fixture(scope="module")
def one(data):
    return run(
        1,
        data,
        reference=Job(f"{BASE} --micro-batch-size 12"),
        skip=Job(f"{SKIP} --micro-batch-size 12"),
        schedule=Job(f"{SCHEDULE} --micro-batch-size 6", BALANCED),
        schedule_saved=Job(f"{SCHEDULE} --micro-batch-size 6 {at(data / 'schedule', 100)}", BALANCED),
        full_validation=Job(f"{FULL} --micro-batch-size 12"),
        drawing_twice=Job(BASE, change=functools.partial(drawing_twice, True)),
        evaluating_twice=Job(BASE, change=functools.partial(drawing_twice, False)),
        counting_half=Job(BASE, change=counting_half),
        without_tokens=Job(BASE, change=without_tokens),
        own_model_config=Job(BASE, change=own_model_config),
        too_short=Job(BASE, {"order": OrderConfig(dataloader_type="single")}),
    )


@pytest.fixture(scope="module")
def four(data):
    mapped = f"{BASE} --train-iters 2 --micro-batch-size 3 --pipeline-model-parallel-size 2"
    return run(
        4,
        data,
        stock=Job(f"{STOCK} {at(data / 'stock')} --exit-interval 2", change=stock_loop),
        stock_rest=Job(f"{STOCK} --load {data / 'stock'}", change=stock_loop),
        mapped=Job(f"{mapped} --use-tp-pp-dp-mapping"),
    )


@pytest.fixture(scope="module")
def two(data, one, four):
    short, taking_over = f"{BASE} --train-iters 3 --micro-batch-size 6", f"{STOCK} --micro-batch-size 3"
    taking_over += f" --load {data / 'stock'}"
    rerun = f"{short} --eval-iters 0"
    layouts = run(
        2,
        data,
        saved=Job(f"{short} --micro-batch-size 2 {at(data / 'run')}"),  # iteration 3 is off the interval
        tp=Job(f"{SKIP} --micro-batch-size 12 --tensor-model-parallel-size 2"),
        pp=Job(f"{short} --pipeline-model-parallel-size 2", PACKED, functools.partial(weighing, [1, 0.07, 0.001])),
        virtual=Job(f"{short} {VIRTUAL} {at(data / 'virtual', 3)}"),
        virtual_skip=Job(f"{SKIP} --micro-batch-size 6 {VIRTUAL}"),
    )
    features = run(
        2,
        data,
        full_dataset=Job(f"--global-batch-size {GLOBAL} --micro-batch-size 6 --train-full-dataset"),
        skip_saved=Job(f"{SKIP} --train-iters 2 --micro-batch-size 6 {at(data / 'skip', 100)}"),
        full_validation=Job(f"{FULL} --micro-batch-size 3"),
        schedule=Job(f"{SCHEDULE} --micro-batch-size 3 --load {data / 'schedule'}", BALANCED),
        another_seed=Job(BASE, change=another_seed),
        overlapping=Job(
            f"{rerun} --micro-batch-size 1 --overlap-grad-reduce", {"frozen_encoders": ("images",)}, frozen_tower
        ),
        own_groups=Job(f"{BASE} --micro-batch-size 6", change=own_groups),
        idle_chunk=Job(f"{short} {VIRTUAL}", change=drawing_in_one_chunk),
    )
    reruns = run(
        2,
        data,
        rerun=Job(rerun, change=functools.partial(rejecting, 2, False)),
        rerun_saved=Job(f"{rerun} {at(data / 'rerun', 3)}", change=functools.partial(rejecting, 3, True)),
        rerun_resumed=Job(f"{rerun} --load {data / 'rerun'}"),
    )
    takeovers = run(
        2,
        data,
        stock=Job(taking_over, change=stock_loop),
        taken_over=Job(f"{taking_over} --save {data / 'ours'} --save-interval 4", {"order": OrderConfig(**ORIGIN)}),
        wrong_origin=Job(taking_over, {"order": OrderConfig(**{**ORIGIN, "origin_dp_size": 2})}),
        no_origin=Job(taking_over),
    )
    return layouts | features | reruns | takeovers


@pytest.fixture(scope="module")
def three(data, two):
    shutil.copytree(data / "run", data / "lost", ignore=shutil.ignore_patterns("mimo_loader"))
    taken_over = f"{STOCK} --micro-batch-size 4 --load {data / 'ours'} --ckpt-step 4"
    return run(
        3,
        data,
        resumed=Job(f"{BASE} --micro-batch-size 2 --load {data / 'run'}"),
        virtual=Job(f"{BASE} --train-iters 4 --micro-batch-size 4 --load {data / 'virtual'}"),
        skip=Job(f"{SKIP} --micro-batch-size 4 --load {data / 'skip'}"),
        taken_over=Job(taken_over, {"order": OrderConfig(**ORIGIN)}),
        lost=Job(f"{BASE} --load {data / 'lost'}"),
        lost_single=Job(f"{BASE} --load {data / 'lost'}", {"order": OrderConfig(dataloader_type="single")}),
        lost_origin=Job(f"{BASE} --load {data / 'lost'}", {"order": OrderConfig(**ORIGIN)}),
        only_evaluating=Job(f"{FULL} --skip-train --micro-batch-size 4 --load {data / 'lost'}"),
    )


@pytest.fixture(scope="module")
def five(data):
    flags = f"{BASE} --global-batch-size 30 {at(data / 'mimo')}"  # `split` sets the sizes, once they are parsed
    return run(
        5,
        data,
        saved=Job(f"{flags} --train-iters 3", change=functools.partial(split, 2, 3)),
        resumed=Job(f"{flags} --train-iters 5", change=functools.partial(split, 3, 2)),
    )


def assert_same_run(ranks, expected, iterations):
    """The samples, losses and gradient norms of just these iterations."""
    assert [rank.error for rank in ranks] == [None] * len(ranks)
    assert trained(ranks) == {number: trained(expected)[number] for number in iterations}
    for name in ("losses", "norms"):
        wanted = {number: getattr(expected[-1], name)[number] for number in iterations}
        assert getattr(ranks[-1], name) == pytest.approx(wanted, rel=2e-5), name


def assert_same_validation(ranks, expected, start=0):
    """A launch ends with one more evaluation, which a longer run makes after its next step, with other weights."""
    count = len(ranks[-1].validation)
    assert count > 1 and evaluated(ranks) == evaluated(expected)[start : start + count]
    assert ranks[-1].validation[:-1] == pytest.approx(expected[-1].validation[start : start + count - 1], rel=2e-5)


def assert_stopped(ranks, kind, words):
    for rank in ranks:
        assert isinstance(rank.error, kind) and words in str(rank.error)


def test_one_rank_trains_on_the_loaders_stream_across_an_epochs_end(one, data):
    batches = loading.read(loading.config(f"{data}/train.jsonl", micro_batch_size=GLOBAL), count=6)
    assert trained(one["reference"]) == {number + 1: sorted(own.sample_ids) for number, own in enumerate(batches)}
    assert len(set(one["reference"][0].losses.values())) == 6
    assert evaluated(one["reference"])[:3] == [[*range(12)], [12, 13], [*range(12)]]


@pytest.mark.parametrize("name", ["saved", "pp", "virtual"])
def test_dp_packed_pp_and_a_virtual_pipeline_give_the_run_of_one_rank(one, two, name):
    assert_same_run(two[name], one["reference"], [1, 2, 3])
    assert_same_validation(two[name], one["reference"])


def test_the_chunks_of_a_virtual_pipeline_share_one_reading_of_each_batch(two):
    for rank in two["virtual"]:
        assert all(chunks[0] == chunks[1] for chunks in rank.trained.values())
        assert rank.stats["samples"] == 3 * GLOBAL
    assert [bool(rank.stats["images_decoded"]) for rank in two["virtual"]] == [True, False]


def test_gradients_may_be_reduced_during_the_backward_pass_if_the_tower_is_frozen(one, two):
    """With one sample a micro-batch, some ranks end a step without an image."""
    assert [(rank.error, list(rank.norms)) for rank in two["overlapping"]] == [(None, [1, 2, 3])] * 2
    assert two["overlapping"][0].losses[1] == pytest.approx(one["reference"][0].losses[1], rel=2e-5)


def test_ranks_follow_the_other_order_of_dimensions(one, four):
    assert_same_run(four["mapped"], one["reference"], [1, 2])


@pytest.mark.parametrize(("name", "iterations"), [("resumed", [4, 5, 6]), ("virtual", [4])])
def test_a_resume_at_another_dp_and_micro_batch_size_trains_and_validates_on_the_same_rows(
    one, three, name, iterations
):
    assert_same_run(three[name], one["reference"], iterations)
    assert_same_validation(three[name], one["reference"], start=3)


@pytest.mark.parametrize("name", ["lost", "lost_single", "lost_origin"])
def test_a_missing_loader_state_is_an_error(three, name):
    assert_stopped(three[name], StateError, "There is no loader state in")
    assert not trained(three[name])


def test_every_rank_passes_over_a_skipped_iteration_and_so_does_a_resume(one, two, three):
    assert trained(one["skip"]) == {number: trained(one["reference"])[number] for number in (1, 3, 4)}
    assert_same_run(two["tp"], one["skip"], [1, 3, 4])
    assert two["tp"][0].trained == two["tp"][1].trained
    assert_same_run(two["virtual_skip"], one["skip"], [1, 3, 4])
    assert_same_run(three["skip"], one["skip"], [3, 4])


def test_train_full_dataset_is_one_epoch_of_whole_global_batches(one, two):
    assert_same_run(two["full_dataset"], one["reference"], [1, 2, 3, 4, 5])


def test_full_validation_reads_every_row_once_each_time(one, two, three):
    assert evaluated(one["full_validation"]) == [[*range(HELD_OUT)]] * 3
    assert_same_validation(two["full_validation"], one["full_validation"])
    assert evaluated(three["only_evaluating"]) == [[*range(HELD_OUT)]] and not trained(three["only_evaluating"])


def test_a_batch_size_schedule_holds_within_a_launch_and_across_its_relaunch(one, two):
    steps, whole = trained(one["schedule"]), trained(one["reference"])
    assert [len(ids) for ids in steps.values()] == [6, 6, 12, 12]
    assert [sorted(steps[1] + steps[2]), steps[3], steps[4]] == [whole[1], whole[2], whole[3]]
    assert one["schedule"][0].remembered == two["schedule"][0].remembered == [4]
    assert one["schedule_saved"][0].exit_code == 0
    assert_same_run(one["schedule_saved"], one["schedule"], [1, 2])
    assert_same_run(two["schedule"], one["schedule"], [3, 4])


def test_a_rerun_in_place_repeats_its_batches_and_counts_them_once(one, two):
    whole = trained(one["reference"])
    assert trained(two["rerun"]) == {1: whole[1], 2: sorted(whole[2] * 2), 3: whole[3]}
    assert two["rerun"][0].losses == pytest.approx({n: one["reference"][0].losses[n] for n in whole if n < 4}, rel=2e-5)


def test_a_rerun_from_a_checkpoint_gets_the_samples_of_the_step_that_failed(one, two):
    assert two["rerun_saved"][0].exit_code and list(two["rerun_saved"][0].losses) == [1, 2]
    assert trained(two["rerun_resumed"]) == {3: trained(one["reference"])[3]}


def test_a_job_of_the_stock_sampler_at_dp_4_goes_on_at_dp_2_where_the_stock_loop_repeats_samples(four, two, three):
    begun, rest = trained(four["stock"]), trained(four["stock_rest"])
    assert trained(two["taken_over"]) == rest and list(rest) == [3, 4, 5]
    assert len(set(loading.flat([*begun.values(), *rest.values()]))) == 5 * GLOBAL
    assert set(loading.flat(trained(two["stock"]).values())) & set(loading.flat(begun.values()))
    assert_same_run(three["taken_over"], two["taken_over"], [5])


def test_a_takeover_in_another_order_than_the_checkpoints_is_refused(two):
    assert_stopped(two["wrong_origin"], StateError, "origin_dp_size=4, origin_micro_batch_size=4)")
    assert_stopped(two["no_origin"], StateError, "If the job began on Megatron-LM's own loader")


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("drawing_twice", StateError, "The loader is at 24 samples and Megatron-LM at 12"),
        ("counting_half", StateError, "The loader is at 12 samples and Megatron-LM at 6"),
        ("without_tokens", ConfigError, "returns 2 values"),
        ("own_model_config", ConfigError, "calculate_per_token_loss=False"),
        ("too_short", ConfigError, "ends at iteration 5"),
    ],
)
def test_a_run_that_would_go_wrong_stops_before_the_optimizer_steps(one, name, kind, words):
    assert_stopped(one[name], kind, words)
    assert not one[name][0].norms


def test_an_evaluation_that_draws_more_than_it_counts_stops_the_run(one):
    assert_stopped(one["evaluating_twice"], StateError, "The loader is at 24 samples and Megatron-LM at 12")


def test_process_groups_that_the_config_does_not_describe_are_refused_before_the_model_is_built(two):
    assert_stopped(two["own_groups"], ConfigError, "is number 0 of 1 in its dp group")
    assert not any(rank.is_built for rank in two["own_groups"])


def test_a_virtual_chunk_that_draws_no_batches_stops_the_run(two):
    assert_stopped(two["idle_chunk"], StateError, "[0, 2] batches behind")


def test_one_rank_with_another_seed_stops_every_rank_before_a_forward(two):
    assert_stopped(two["another_seed"], AlignmentError, "rank 1 has 7")
    assert not trained(two["another_seed"])


def test_a_mimo_model_at_2_3_trains_as_the_unsplit_one_and_resumes_at_3_2(one, five):
    for name, encoders, iterations in (("saved", 2, [1, 2, 3]), ("resumed", 3, [4, 5])):
        assert_same_run(five[name][encoders:], one["reference"], iterations)
        assert_same_validation(five[name][encoders:], one["reference"], start=iterations[0] - 1)
        assert trained(five[name][:encoders]) == trained(five[name][encoders:])
