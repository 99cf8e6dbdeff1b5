"""`heaviest_batch`, judged by the tensors that an epoch really gives each rank."""

import dataclasses

import pytest

from mimo_loader import ConfigError, DatasetConfig, Layout, LoaderConfig, MimoLoader, WorkerConfig
from mimo_loader.plan import heaviest
from support.loading import ONE, config, ids, layout, read, rows, take, write_jsonl

JOB, RANKS = layout(), {"images": (0, 1), "language": (2, 3, 4)}
SETTINGS = {
    "padded": {},
    "packed": {"packing": "in_batch"},
    "full packs": {"packing": "full", "seq_length": 300, "pack_window": 16, "global_batch_size": 6},
    "balanced": {"packing": "in_batch", "balance": True},
}


def weight(batches, module, packed):
    """Of a micro-batch, from its ranks' batches."""
    if module == "images":
        return max(sum(batch.media_tokens["images"]) for batch in batches)
    return max(batch.num_tokens if packed else batch["input_ids"].numel() for batch in batches)


def heaviest_on(ranks, settings, module, after=0, **options):
    found = []
    for rank in ranks:
        with MimoLoader(settings, JOB, rank, **options) as loader:
            take(loader, after)
            found.append(loader.heaviest_batch(module))
    return found


def epoch(settings, module, **options):
    return list(zip(*(read(settings, JOB, rank, **options) for rank in RANKS[module]), strict=True))


@pytest.mark.parametrize("name", SETTINGS)
def test_it_is_the_epochs_heaviest_micro_batch_on_all_ranks(name, monkeypatch):
    settings, source = config(**{"global_batch_size": 12, **SETTINGS[name]}), rows(60)
    for module, ranks in RANKS.items():
        steps, packed = epoch(settings, module, source=source), settings.packing != "none"
        most = max(weight(step, module, packed) for step in steps)
        found = heaviest_on(range(5), settings, module, source=source)
        assert ids(found[:2]) == ids(found[2:]) and ids(found[2:]) in map(ids, steps)
        assert weight([found[rank] for rank in ranks], module, packed) == most
        assert weight(heaviest_on(ranks, settings, module, len(steps) - 1, source=source), module, packed) == most
        for limit in ("_MOST_BALANCED", "_LONGEST_EPOCH"):
            with monkeypatch.context() as patch:
                patch.setattr(heaviest, limit, -1)
                assert most <= weight(heaviest_on(ranks, settings, module, source=source), module, packed) < 3 * most


def test_the_stream_and_the_state_stay_where_they_were(tmp_path):
    settings = config(write_jsonl(tmp_path, rows(30)), cache_dir=str(tmp_path), workers=WorkerConfig(num_workers=1))
    with MimoLoader(settings, ONE) as loader:
        first, before = take(loader, 2), (loader.state_dict(), loader.stats()["samples"])
        assert len(loader.heaviest_batch().sample_ids) == 6
        assert (loader.state_dict(), loader.stats()["samples"]) == before
        assert ids(first + take(loader, 3)) == ids(read(settings))


def test_rows_that_the_run_leaves_out_do_not_count():
    source = rows(36, images=(0,))
    source[3]["answer"], source[20]["answer"], source[30]["answer"] = "a" * 900, "b" * 200, "c" * 150
    settings = config(dataset=DatasetConfig(overlong="drop"), seq_length=400, exclude_samples=[20])
    found = ids(heaviest_on(RANKS["language"], settings, "language", source=source))
    assert 30 in found and not {3, 20} & {*found}


def test_each_sequence_of_a_pair_is_padded(monkeypatch):
    source = [{"prompt": "Q", "chosen": "a" * 100, "rejected": "b" * 100} for _ in range(23)]
    source.append({"prompt": "Q", "chosen": "a" * 150, "rejected": "b"})
    for limit in (heaviest._LONGEST_EPOCH, -1):
        monkeypatch.setattr(heaviest, "_LONGEST_EPOCH", limit)
        assert 23 in ids(heaviest_on(RANKS["language"], config(objective="preference"), "language", source=source))


def test_samples_of_your_own_need_their_costs():
    settings, options = LoaderConfig(micro_batch_size=1, workers={"num_workers": 0}), {"collate_fn": list}
    with pytest.raises(ConfigError, match="give costs"):
        MimoLoader(settings, ONE, source=range(4), **options).heaviest_batch()
    loader = MimoLoader(
        dataclasses.replace(settings, balance=True), ONE, source=range(4), costs=[1, 2, 9, 3], **options
    )
    assert loader.heaviest_batch() == [2]
    with pytest.raises(ConfigError, match=r"ask for one of \['language'\]"):
        loader.heaviest_batch("images")


def test_an_encoder_without_work_does_not_take_the_language_models_place():
    job, source = Layout.parse(["images=dp=1", "audio=dp=1", "language=dp=1"]), rows(12, images=(0,))
    for sample_id, length in zip(ids(read(config(), job, 2, source=source)), [*[100] * 6, 200], strict=False):
        source[sample_id]["answer"] = "a" * length
    with MimoLoader(config(), job, 2, source=source) as loader:
        assert loader.heaviest_batch()["input_ids"].numel() == max(batch["input_ids"].numel() for batch in loader)
