import dataclasses
import datetime
import pickle
from pathlib import Path

import numpy as np
import pytest

from mimo_loader import ConfigError, DatasetConfig, Layout, LoaderConfig, MimoLoader, OrderConfig, WorkerConfig
from support import loading

CLEAN = "micro_batch_size: 12\nseq_length: 100\norder:\n  seed: 10\nworkers: {timeout: 100.0}\n"


def to_chat(row):
    return row


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OrderConfig(dataloader_type="batch"), "modules would hold different samples"),
        (lambda: OrderConfig(dataloader_type="external"), "outside sampler"),
        (lambda: OrderConfig(drop_last=False), "partial micro-batch"),
        (lambda: OrderConfig(shuffle="random"), "'full' or 'block' or 'megatron'"),
        (lambda: OrderConfig(seed=True), "whole number"),
        (lambda: OrderConfig(seed="3"), "seed='3' is not valid: it must be a whole number"),
        (lambda: OrderConfig(seed=3.0), "whole number"),
        (lambda: DatasetConfig(weight=np.True_), "must be a number"),
        (lambda: DatasetConfig(ignore={"id"}), "must be a list"),
        (lambda: DatasetConfig(version=1.5), "text or a whole number"),
        (lambda: OrderConfig(block_size=4), "set shuffle='block'"),
        (lambda: OrderConfig(shuffle="megatron", origin_dp_size=4), "set origin_framework"),
        (lambda: LoaderConfig(micro_batch_size=12, global_batch_size=30), "use 24 or 36"),
        (lambda: LoaderConfig(micro_batch_size=0), "at least 1"),
        (lambda: LoaderConfig(), "needs micro_batch_size"),
        (lambda: LoaderConfig(micro_batchsize=1), "Did you mean 'micro_batch_size'"),
        (lambda: LoaderConfig(micro_batch_size=1, seq_lenght=5), "Did you mean 'seq_length'"),
        (lambda: LoaderConfig(micro_batch_size=1, drop_last=False), "belongs under 'order'"),
        (lambda: LoaderConfig(micro_batch_size=1, order={"sed": 1}), "Did you mean 'seed'"),
        (lambda: LoaderConfig(micro_batch_size=1, balance="no"), "true or false"),
        (lambda: LoaderConfig(micro_batch_size=1, dataset=[{"weight": 1}, {}]), "every dataset a weight"),
        (lambda: LoaderConfig(micro_batch_size=1, dataset=[{}, {}], order={"shuffle": "megatron"}), "blended"),
        (lambda: LoaderConfig(micro_batch_size=1, dataset=[{}, {}], order={"dataloader_type": "single"}), "blended"),
        (lambda: DatasetConfig(weight=float("nan")), "out of range"),
        (lambda: DatasetConfig(holdout=float("nan")), "must be finite"),
        (lambda: WorkerConfig(timeout=float("inf")), "out of range"),
        (lambda: dataclasses.replace(WorkerConfig(), num_workers=-1), "at least 0"),
        (lambda: WorkerConfig(pool="p"), "set service"),
        (lambda: MimoLoader(loading.config(micro_batch_size=8), loading.layout(), 0), "use 6 or 12"),
        (lambda: MimoLoader(loading.config(), loading.layout(), 0, source=loading.rows(5)), "5 samples.* 6"),
        (lambda: MimoLoader(loading.config(), loading.layout()), "has 5 ranks.* has 1"),
        (
            lambda: MimoLoader(
                loading.config(batch_format="transformers"), loading.layout(), 0, source=loading.rows(6)
            ),
            "unsplit",
        ),
        (lambda: loading.one(loading.rows(1)[0], processor_kwargs={"max_pixel": 9}), "Did you mean 'max_pixels'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_reason(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("key", "given", "kept"),
    [
        ("holdout_seed", np.int64(3), 3),
        ("weight", 2, 2.0),
        ("weight", np.float32(0.5), 0.5),
        ("path", Path("a"), "a"),
        ("version", datetime.date(2026, 1, 31), "2026-01-31"),
        ("columns", {"image": ["a", "b"]}, {"image": ("a", "b")}),
        ("weight_schedule", {"10": 1}, {10: 1.0}),
        ("filter", {"day": [datetime.date(2026, 1, 31)]}, {"day": [datetime.date(2026, 1, 31)]}),
    ],
)
def test_a_value_is_kept_as_the_builtin_type_that_its_key_takes(key, given, kept):
    assert repr(getattr(DatasetConfig(**{"weight": 1, "holdout": 0.1, key: given}), key)) == repr(kept)


def test_bridges_name_for_scalable_dp_is_accepted():
    assert LoaderConfig.from_dict({"micro_batch_size": 1, "megatron_mimo_scalable_dp": False}).scalable_dp is False
    with pytest.raises(ConfigError, match="one setting"):
        LoaderConfig(micro_batch_size=1, megatron_mimo_scalable_dp=False, scalable_dp=True)


def test_a_config_is_frozen_and_survives_yaml_and_pickle(tmp_path):
    datasets = [DatasetConfig(path=tmp_path, weight=2, columns={"image": None}), DatasetConfig(name="rdr", weight=1)]
    config = LoaderConfig(dataset=datasets, micro_batch_size=6, order=OrderConfig(shuffle="block", block_size=3))
    config.to_yaml(tmp_path / "config.yaml")
    assert LoaderConfig.from_yaml(tmp_path / "config.yaml") == config == pickle.loads(pickle.dumps(config))
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seq_length = 1


def test_a_schema_function_is_written_by_name_and_credentials_are_not_written():
    config = DatasetConfig(schema=to_chat, storage_options={"secret": "hunter2"})
    assert config.to_dict()["schema"] == "test_config:to_chat"
    assert "hunter2" not in config.to_yaml() + repr(config)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("10\n", "010\n").replace("100.0", "1e2").encode(),
        f"---\n# comment\n{CLEAN}\nlayout: [language=dp=1]\n".encode(),
    ],
)
def test_a_resaved_config_file_reads_as_the_clean_one(tmp_path, data):
    (tmp_path / "a.yaml").write_bytes(data)
    expected = LoaderConfig(micro_batch_size=12, seq_length=100, order={"seed": 10}, workers={"timeout": 100})
    assert LoaderConfig.from_yaml(tmp_path / "a.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "seq_length: 5\n", "line 6.*'seq_length' stands twice"),
        (CLEAN.replace("  seed", "\tseed"), "line 4"),
        (CLEAN.replace("  seed", "seed"), "belongs under 'order'"),
        (CLEAN.replace("100\n", "1:40\n"), "whole number"),
        ("", "key: value"),
    ],
)
def test_a_config_file_that_could_be_misread_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        LoaderConfig.from_yaml(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("components", "message"),
    [
        (["images=dp=2", "language=dp=3,rank_offset=3"], "gap.* to 2"),
        (["images=dp=2", "language=dp=3,rank_offset=1"], "overlaps"),
        (["images=cp=2", "language=dp=1"], "context parallelism"),
        (["images=dp=2"], "name the language model"),
        (["language=dp=two"], "Cannot read"),
        (["language=dp=1,dp=2"], "each key once"),
        (["language=dp=0"], "at least 1"),
        (["language=rank_ofset=0"], "rank_offset"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(components, message):
    with pytest.raises(ConfigError, match=message):
        Layout.parse(components)


def test_a_layout_places_modules_in_order_and_ignores_expert_sizes():
    layout = Layout.parse(["images=dp=2,rank_offset=0", "language=tp=1,pp=2,dp=3,rank_offset=2"])
    assert layout == Layout({"images": {"dp": 2}, "language": {"pp": 2, "dp": 3}}) == eval(repr(layout))
    assert (layout.grid_size, layout.world_size) == (6, 8)
    assert [list(layout.role(rank).groups) for rank in (0, 1, 3, 6)] == [[0, 1, 2], [3, 4, 5], [2, 3], [2, 3]]
    experts, dense = loading.layout(tp=2, ep=3, etp=2), loading.layout(tp=2)
    assert list(map(experts.role, range(8))) == list(map(dense.role, range(8)))
