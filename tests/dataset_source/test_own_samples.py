"""A user's own map-style dataset and collate_fn, with no processor."""

import collections
import dataclasses
import itertools
import os
import random
import socket

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from mimo_loader import (
    Batch,
    CanonicalGroupBatchSampler,
    ConfigError,
    DataError,
    LoaderConfig,
    MimoLoader,
    StateError,
    WorkerError,
    probe_horizon,
)
from mimo_loader.loader.guard import misalignment
from mimo_loader.loader.internals import claims_of
from mimo_loader.sample_source import SampleSource
from support import functions
from support.loading import ONE, assert_same, colocated, ids, layout, read, state_after, take

WORKERS = [{"num_workers": 0}, {"num_workers": 3}, {"num_workers": 2, "kind": "thread"}]
ORDERS = [
    {},
    {"dataloader_type": "single"},
    {"shuffle": "megatron"},
    {"shuffle": "block", "block_size": 4},
    {"shuffle": "block", "block_size": 4, "keep_lanes": True},
]


class Numbers:
    def __init__(self, count, first=0, make=lambda number: {"number": number}):
        self.count, self.first, self.make, self.asked = count, first, make, []

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        self.asked.append(number)
        return self.make(self.first + number)


def config(**options):
    return LoaderConfig(**{"micro_batch_size": 6, "workers": {"num_workers": 0}, **options})


def own(source, **more):
    return {"source": source, "collate_fn": default_collate, **more}


def numbers(batches):
    return [number for batch in batches if batch for number in batch["number"].tolist()]


def by_module(settings, job, count, **options):
    """The numbers that each module's ranks get, joined in DP order."""
    found = {}
    for module in job.modules:
        ranks = [rank for rank in range(job.world_size) if job.role(rank).module == module]
        steps = zip(*(read(settings, job, rank, count, **options) for rank in ranks), strict=True)
        found[module] = [number for step in steps for number in numbers(step)]
    return found


@settings(max_examples=40)
@given(st.data())
def test_all_modules_get_one_stream_and_a_resume_under_any_layout_goes_on_with_it(data):
    order, sizes = data.draw(st.sampled_from(ORDERS)), st.sampled_from([1, 2, 3, 6])
    first, second = (layout(data.draw(sizes), data.draw(sizes)) for _ in range(2))
    is_blend = order.get("shuffle") != "megatron" and "dataloader_type" not in order and data.draw(st.booleans())
    settings = config(order=order, **({"dataset": [{"weight": 3}, {"weight": 1}]} if is_blend else {}))
    options, done = own([Numbers(40), Numbers(21, 40)] if is_blend else Numbers(61)), data.draw(st.integers(0, 9))
    whole = by_module(settings, first, 10, **options)
    assert whole["images"] == whole["language"] and (is_blend or len(set(whole["images"])) == 60)
    rest = by_module(settings, second, 10 - done, state=state_after(done, settings, first, **options), **options)
    assert rest["images"] == rest["language"] == whole["images"][6 * done :]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_the_state_counts_what_has_arrived_and_not_what_is_prefetched(workers):
    with MimoLoader(config(micro_batch_size=12, workers=workers), ONE, **own(Numbers(500))) as loader:
        batches, state = take(loader, 10), loader.state_dict()
        assert state["consumed_samples"] == loader.stats()["samples"] == 120
    assert isinstance(batches[0], Batch) and numbers(batches) == ids(batches)
    resumed = read(config(micro_batch_size=12), count=2, state=state, **own(Numbers(500)))
    assert_same(batches + resumed, read(config(micro_batch_size=12), count=12, **own(Numbers(500))))


def test_a_samplers_state_goes_on_in_the_loader():
    sampler = CanonicalGroupBatchSampler(50, 6, [1], 1, 0)
    list(itertools.islice(sampler, 3))
    assert ids(read(config(), count=1, state=sampler.state_dict(), **own(Numbers(50)))) == next(iter(sampler))


def test_a_module_reads_only_its_share_of_its_own_source():
    source = {"images": Numbers(24), "language": Numbers(24, 100)}
    with MimoLoader(config(), layout(), 3, **own(source)) as loader:
        batches, _ = list(loader), (loader.state_dict(), claims_of(loader))
    assert source["images"].asked == [] and source["language"].asked == ids(batches) and len(ids(batches)) == 8
    assert_same(read(config(), layout(), 3, **own({"language": source["language"]})), batches)


def test_a_colocated_rank_gets_a_batch_for_each_module():
    source = {"images": Numbers(24), "language": Numbers(24, 100)}
    whole = ids(read(config(), count=1, **own(Numbers(24))))
    (batch,) = read(config(), colocated(2, 3), 5, 1, source=source, collate_fn={"images": list, "language": len})
    assert batch == {"images": [{"number": n} for n in whole[3:]], "language": 2} and batch.sample_ids == whole[4:]


def noisy(number):
    return {"number": number, "noise": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


def shuffled(samples):
    return {**default_collate(samples), "mix": torch.randperm(100)}


def test_random_augmentation_follows_from_the_sample_and_its_pass_and_leaves_the_trainers_generators():
    options = {"source": Numbers(12, make=noisy), "collate_fn": shuffled}
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    inline = read(config(), count=4, **options)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert len(torch.cat([batch["noise"] for batch in inline]).unique()) == 4 * 6 * 3
    assert_same(read(config(workers={}), count=3, state=state_after(1, config(), **options), **options), inline[1:])
    assert torch.equal(read(config(), layout(2, 2), 1, 1, **options)[0]["noise"], inline[0]["noise"][3:])


def test_threads_seed_torch_alike_and_refuse_the_generators_that_they_cannot_seed():
    threads, options = config(workers={"kind": "thread"}), {"source": Numbers(12), "collate_fn": shuffled}
    assert_same(read(threads, **options), read(config(), **options))
    for make, whose in ((seldom_noisy, "NumPy's"), (twice, "torch's")):
        with pytest.raises(ConfigError, match=rf"uses {whose} global generator.*kind='process'"):
            MimoLoader(threads, ONE, **own(Numbers(12, make=make)))


def seldom_noisy(number):
    return noisy(number) if number and torch.rand(()) < 0.3 else 0


def twice(number):
    with torch.random.fork_rng([]):
        first = torch.rand(())
    return first, torch.rand(())


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_random_collate_fn_may_not_serve_modules_whose_shares_differ(workers):
    with pytest.raises(ConfigError, match="collate_fn draws from torch's generator, and the modules' DP sizes differ"):
        read(config(workers=workers), layout(), 0, source=Numbers(12), collate_fn=shuffled)
    assert read(config(workers=workers), layout(), 0, source=Numbers(12), collate_fn={"images": shuffled})


@pytest.mark.slow
def test_a_start_method_gives_processes_and_never_threads():
    source = TensorDataset(torch.arange(6))
    (pid,) = read(config(workers={"num_workers": 1, "start_method": "spawn"}), source=source, collate_fn=functions.pid)
    assert pid != os.getpid()


def test_a_dataset_is_asked_as_a_data_loader_would_ask_it():
    class Batched(Numbers):
        def __getitems__(self, rows):
            return [{"number": 100 + row} for row in rows]

    assert min(numbers(read(config(), **own(Batched(6))))) == 100


@pytest.mark.parametrize(
    ("workers", "collate_fn", "error", "words"),
    [
        ({"num_workers": 0}, lambda samples: next(iter(())), DataError, "collate_fn raised StopIteration"),
        ({}, lambda samples: (own for own in samples), WorkerError, "cannot pickle 'generator'"),
    ],
)
def test_a_fault_of_collate_fn_is_reported_as_that(workers, collate_fn, error, words):
    with pytest.raises(error, match=words):
        read(config(workers=workers), source=Numbers(6), collate_fn=collate_fn)


def test_a_dataclass_goes_to_the_device():
    holder = dataclasses.make_dataclass("Holder", ["tensors"], frozen=True)
    (batch,) = read(config(device="meta"), source=Numbers(6), collate_fn=lambda own: holder(default_collate(own)))
    assert batch.tensors["number"].is_meta


def test_balancing_evens_out_the_costs_and_resumes_inside_a_global_batch():
    lengths = np.random.default_rng(0).integers(1, 1000, (2, 96)) ** 4  # large, as counts of operations are
    costs, plain = dict(zip(("images", "language"), lengths, strict=True)), config(global_batch_size=48)
    balanced, options = dataclasses.replace(plain, balance=True), own(Numbers(96), costs=costs)
    before, after = by_module(plain, layout(), 8, **own(Numbers(96))), by_module(balanced, layout(), 8, **options)
    assert after["images"] == after["language"] and sorted(after["images"]) == sorted(before["images"])
    for name, dp in (("images", 2), ("language", 3)):
        was, now = (costs[name][own[name]].reshape(8, dp, -1).sum(2).max(1).sum() for own in (before, after))
        assert now < 0.85 * was
    state = state_after(3, balanced, layout(), **options)
    assert by_module(balanced, layout(), 5, state=state, **options)["images"] == after["images"][18:]
    other = by_module(balanced, layout(), 5, state=state, **own(Numbers(96), costs={**costs, "images": lengths[1]}))
    assert other["images"] != after["images"][18:] and sorted(other["images"]) == sorted(after["images"][18:])


def test_datasets_of_one_length_keep_their_places_when_their_weights_swap():
    source = [Numbers(30), Numbers(30, 30)]
    before, after = (config(dataset=[{"weight": weight}, {"weight": 3 - weight}]) for weight in (2, 1))
    first = read(before, count=3, **own(source))
    rest = read(after, count=4, state=state_after(3, before, **own(source)), **own(source))
    assert len(set(numbers(first + rest))) == 42 and sum(number < 30 for number in numbers(rest)) == 8
    assert first[0].datasets == [f"the source ({number // 30})" for number in numbers(first[:1])]


@pytest.mark.parametrize(
    ("changed", "source", "words"),
    [({}, Numbers(25), "grown by 1 row"), ({"dataset": {"version": 2}}, Numbers(24), "is edited")],
)
def test_a_resume_refuses_another_length_or_version(changed, source, words):
    with pytest.raises(StateError, match=words):
        read(config(**changed), state=state_after(1, config(), **own(Numbers(24))), **own(source))


@pytest.mark.parametrize(
    ("labels", "lengths", "words"),
    [("ab", (30, 24), "a: its data has grown by 6 rows"), ("ac", (24, 30), "b: the dataset is gone")],
)
def test_a_label_tells_which_dataset_is_which_whatever_their_lengths(labels, lengths, words):
    def blend(labels):
        return config(dataset=[{"label": label} for label in labels])

    state = state_after(1, blend("ab"), **own([Numbers(24), Numbers(30)]))
    with pytest.raises(StateError, match=words):
        read(blend(labels), state=state, **own(list(map(Numbers, lengths))))


def test_skipping_excluding_evaluating_and_the_horizon():
    whole = ids(read(config(), **own(Numbers(20))))
    with MimoLoader(config(exclude_samples=whole[7:8]), ONE, **own(Numbers(20))) as loader:
        loader.skip(1)
        assert numbers(take(loader, 1)) == [whole[6], *whole[8:12]] and loader.describe(3).row == 3
    last = [read(config(), layout(), rank, evaluation=True, **own(Numbers(21)))[-1] for rank in (2, 3, 4)]
    assert [numbers([batch]) for batch in last] == [[18, 19], [20], []] and last[2] == {}
    assert probe_horizon(config(balance=True), 3, source={"images": Numbers(20), "language": None}) == (60, 10)


def failing(error):
    def make(number):
        if number == 4:
            raise error
        return {"number": number}

    return Numbers(12, make=make)


@pytest.mark.parametrize("workers", WORKERS[:2], ids=str)
def test_only_a_data_error_is_skipped_and_any_other_names_its_row(workers):
    skipping = config(on_bad_sample="skip", workers=workers)
    with MimoLoader(skipping, ONE, **own(failing(DataError("no caption")))) as loader:
        assert sorted(numbers(loader)) == [n for n in range(12) if n != 4]
        assert loader.stats()["skips"] == {"bad sample": 1}
    with pytest.raises(DataError, match=r"row 4 \(rank 0\): the source raised OSError\('disk'\)"):
        read(skipping, **own(failing(OSError("disk"))))


@pytest.mark.parametrize(
    ("other", "words"),
    [({}, None), ({"source": Numbers(24, 1)}, "contents"), ({"source": Numbers(25)}, "dataset")],
)
def test_the_guard_finds_a_rank_whose_dataset_differs(other, words):
    claims = {}
    for rank in range(5):
        with MimoLoader(config(), layout(), rank, **own(Numbers(24)) | (other if rank == 3 else {})) as loader:
            take(loader, 2)
            claims[rank] = claims_of(loader)
    error = misalignment(claims)
    assert words in str(error) if words else error is None


Pair = collections.namedtuple("Pair", ["left", "right"])


def test_whatever_collate_fn_returns_crosses_from_a_process_unchanged():
    def odd(samples):
        grid = torch.arange(60.0).view(6, 10) + samples[0][0]
        tensors = [grid.T, grid[0, ::2][:1], grid.bfloat16(), grid > 9, grid[:0], grid.sum(), (grid * 1j).conj()]
        return Pair(tensors, {"text": "a", "sparse": grid.to_sparse()})

    options = {"source": TensorDataset(torch.arange(6)), "collate_fn": odd}
    (sent,), (inline,) = read(config(workers={}), **options), read(config(), **options)
    assert_same(sent.left, inline.left)
    assert sent.right["text"] == "a" and torch.equal(sent.right["sparse"].to_dense(), inline.left[0].T)


def test_workers_do_not_share_the_offset_of_a_file_that_the_dataset_holds_open(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(240)))
    with open(tmp_path / "data", "rb", buffering=0) as file:

        def make(number):
            file.seek(number)
            os.sched_yield()
            return {"number": file.read(1)[0]}

        batches = read(config(workers={"num_workers": 3}), **own(Numbers(240, make=make)))
        assert numbers(batches) == ids(batches) and file.tell() == 0


def test_a_connection_of_the_trainers_fails_in_a_worker_and_is_not_shared():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.send(b"?" * 12)
        for use in (lambda number: os.write(ours.fileno(), b"?"), lambda number: os.read(ours.fileno(), 1)):
            with pytest.raises(DataError, match="the source raised OSError"):
                read(config(workers={}), **own(Numbers(6, make=use)))


class Plain(SampleSource):
    def load(self, draw, modules, context):
        return draw.sample_id

    def collate(self, shares, context):
        return shares


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"dataset": {"holdout": 0.5}}, "dataset.holdout cannot"), ({"balance": True}, "give Plain a `measure`")],
)
def test_a_subclass_of_the_source_refuses_what_it_would_ignore(settings, words):
    with pytest.raises(ConfigError, match=words):
        MimoLoader(config(**settings), ONE, source=Plain(config(**settings), [12]))


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()

    def __len__(self):
        return 12


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({"packing": "in_batch", "seq_length": 9}, {}, "seq_length, packing cannot be used with samples of your own"),
        ({"processor": "x", "dataset": {"holdout": 0.1}}, {}, "processor, dataset.holdout cannot"),
        ({}, {"collate_fn": None}, "No processor is named.*pass collate_fn"),
        ({}, {"source": None}, "pass a map-style dataset as source"),
        ({}, {"source": Endless()}, "source is a Endless.*map-style"),
        ({}, {"source": {"image": Numbers(12)}}, "'image', which is no module.*'images'"),
        ({}, {"source": {"language": Numbers(12)}}, "no entry for the module 'images'"),
        ({}, {"source": {"images": Numbers(12), "language": Numbers(13)}}, r"lengths \[\(12,\), \(13,\)\]"),
        ({}, {"source": [TensorDataset(torch.ones(9))] * 2}, "config has 1 datasets, and source has 2"),
        ({"on_bad_sample": "skip"}, {"source": {"images": Numbers(12)}}, "needs one source for all modules"),
        ({"order": {"shuffle": "block"}}, {}, "block_size"),
        ({"balance": True}, {}, "balance=True and costs go together"),
        ({}, {"costs": range(12)}, "balance=True and costs go together"),
        ({"balance": True}, {"costs": {"images": range(11)}}, r"shapes \[\(11,\)\]"),
        ({"balance": True}, {"costs": len}, "give a list or an array"),
        ({}, {"source": Numbers}, "source is a type"),
        ({"balance": True}, {"costs": [0.5] * 12}, "whole numbers from 0"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, options, words):
    with pytest.raises(ConfigError, match=words):
        MimoLoader(config(**settings), layout(), 0, **own(Numbers(12)) | options)
