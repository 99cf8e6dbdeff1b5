import dataclasses

import pytest

from mimo_loader import AlignmentError, ConfigError, DatasetConfig, Layout, MimoLoader, OrderConfig
from support.loading import config, layout, rows, take, write_jsonl
from support.ranks import on_ranks

JOB = Layout.parse(["images=dp=2,pp=2", "language=dp=3,tp=2"])


def check(rank, job, cases):
    outcomes = []
    for settings, odd_rank, changes, extra in cases:
        with MimoLoader(dataclasses.replace(settings, **changes) if rank == odd_rank else settings, job) as loader:
            try:
                for _ in range(2):
                    take(loader, 2 + extra * (rank == odd_rank))
                    loader.check_alignment()
                outcomes.append(None)
            except AlignmentError as error:
                outcomes.append(str(error))
    return outcomes


def test_every_rank_raises_and_names_the_odd_rank_and_what_differs(tmp_path):
    source = rows(100, [1], (112, 112))  # equal sizes, so that nothing else would notice
    settings = config(write_jsonl(tmp_path / "a", source), order=OrderConfig(dataloader_type="single"))
    other = write_jsonl(tmp_path / "b", rows(100, [1], (112, 112), start=1))
    source[2]["answer"] = source[2]["answer"].swapcase()
    edited = write_jsonl(tmp_path / "c", source)
    cases = {
        None: (settings, 0, {"scalable_dp": False}, 0),
        "seed: ranks 0, 2, 3, 4 have 1234; rank 1 has 7": (
            dataclasses.replace(settings, order=OrderConfig()), 1, {"order": OrderConfig(seed=7)}, 0),
        "dataset: ranks 0, 1, 2, 4 have": (settings, 3, {"dataset": DatasetConfig(path=other)}, 0),
        "group 0 images placeholder counts: rank 0 has [4, 4]": (
            settings, 0, {"processor_kwargs": {"max_pixels": 4000}}, 0),
        "position: ranks 0, 1, 2, 3 have 12; rank 4 has 18": (settings, 4, {}, 1),
        "group 2 tokens: rank 0 has": (settings, 0, {"dataset": DatasetConfig(path=edited)}, 0),
    }  # fmt: skip
    first, *others = on_ranks(5, check, layout(), list(cases.values()))
    assert all(other == first for other in others)
    for expected, outcome in zip(cases, first, strict=True):
        assert outcome is None if expected is None else expected in outcome


def test_peers_and_stages_that_read_nothing_raise_no_false_alarm(tmp_path):
    source = rows(60)
    source[5]["answer"] = None
    settings = config(write_jsonl(tmp_path, source), on_bad_sample="skip", order=OrderConfig(dataloader_type="single"))
    packed = dataclasses.replace(settings, packing="full", balance=True, seq_length=160)
    assert on_ranks(10, check, JOB, [(settings, 0, {}, 0), (packed, 0, {}, 0)]) == [[None, None]] * 10


def test_the_guard_refuses_to_pass_without_the_other_ranks():
    with pytest.raises(ConfigError, match="reaches 1 ranks"):
        MimoLoader(config(), layout(), 0, source=rows(6)).check_alignment()
