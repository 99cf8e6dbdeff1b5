"""Video, sound and transforms together, under each way of training. isolated/ has them on the service and on S3."""

import dataclasses

import pytest

from mimo_loader import DatasetConfig, Layout
from mimo_loader.cli.demo import tiny_omni
from support import bridge_runs, clips, frameworks
from support.functions import EVERY_TRANSFORM
from support.loading import assert_same, colocated, read
from support.plain_training import check, plain_loop
from support.ranks import needs_megatron, on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = clips.write_mixed(tmp_path_factory.mktemp("mixed"), clips.mixed_rows(48))
    return DatasetConfig(path=path, holdout=0.15, holdout_by="row_number", **EVERY_TRANSFORM)


def test_colocated_ranks_get_the_transformed_media_of_separate_ones(dataset):
    settings, apart = clips.omni_config(dataset=dataset), Layout.parse(["images=dp=2", "audio=dp=1", "language=dp=2"])
    (sound,) = read(settings, apart, 2, 1)
    for rank in (0, 1):
        (ours,), (pictures,), (text,) = (
            read(settings, *at, 1) for at in ((colocated(2, 2, audio=1), rank), (apart, rank), (apart, 3 + rank))
        )
        text["modality_inputs"] = pictures["modality_inputs"] | sound["modality_inputs"]
        assert_same(ours, text)


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_frameworks_train_on_them_as_one_process_does(framework, dataset, tmp_path):
    small = {"videos_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 84 * 84}}}
    settings = clips.omni_config(
        dataset=dataset, processor=tiny_omni(None), global_batch_size=12, processor_kwargs=small
    )
    check([on_ranks(2, frameworks.run, framework, settings, str(tmp_path))], plain_loop(settings))


def transformed(rank, cfg, config):
    return dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, **EVERY_TRANSFORM))


@needs_megatron
def test_bridges_loop_trains_on_them_alike_under_any_layout():
    flags = "--micro-batch-size 6 --global-batch-size 6 --seq-length 900"
    split, plain = (
        bridge_runs.run(f"images=dp={dp} audio=dp=1 language=dp={2 * dp - 1}", flags, change=transformed)[-1]
        for dp in (2, 1)
    )
    assert split.error is None and split.norms == pytest.approx(plain.norms, rel=1e-3) and len(plain.norms) == 3
