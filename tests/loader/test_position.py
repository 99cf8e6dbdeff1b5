"""The position moves exactly when the trainer has a batch, and a resume goes on from it."""

import copy
import dataclasses
import itertools
import sys
import threading
import time

import pytest

from mimo_loader import (
    CanonicalGroupBatchSampler,
    ConfigError,
    DatasetConfig,
    MimoLoader,
    StateError,
    WorkerConfig,
)
from mimo_loader.common.hashing import digest
from mimo_loader.loader.internals import claims_of
from mimo_loader.models import processor as processors
from mimo_loader.plan import packs
from support import loading
from support.formats import write_parquet, write_tar
from support.loading import ONE, config, ids, read, rows, take, write_jsonl


def state_after(count, settings, **options):
    with MimoLoader(settings, ONE, **options) as loader:
        take(loader, count)
        return loader.state_dict()


@pytest.mark.parametrize(("count", "steps", "new_size"), [(22, 5, 4), (22, 4, 8), (24, 6, 4), (24, 5, 8)])
def test_setting_the_saved_epoch_after_a_restore_never_rewinds(count, steps, new_size):
    source, settings = rows(count, [0]), config(micro_batch_size=4)
    with MimoLoader(settings, ONE, source=source) as loader:
        take(loader, steps)
        state, epochs = loader.state_dict(), {0, loader.epoch}
    expected = ids(read(settings, count=steps + 2, source=source))[4 * steps :][:new_size]
    sampler = CanonicalGroupBatchSampler(count, 4, [1], 1, 0, consumed_samples=4 * steps)
    for epoch in {state["epoch"], *epochs}:
        with MimoLoader(config(micro_batch_size=new_size), ONE, source=source) as loader:
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            assert ids(take(loader, 1)) == expected
        resumed = CanonicalGroupBatchSampler(count, new_size, [1], 1, 0)
        resumed.load_state_dict(sampler.state_dict())
        resumed.set_epoch(epoch)
        assert next(iter(resumed)) == expected


def test_a_loop_over_epochs_that_is_one_behind_after_a_restore_repeats_nothing():
    source, settings, served = rows(22, [0]), config(micro_batch_size=4), []
    with MimoLoader(settings, ONE, source=source) as loader:
        loader.load_state_dict(state := state_after(5, settings, source=source))
        for epoch in range(state["epoch"], 3):
            loader.set_epoch(epoch)
            served += ids(loader)
    assert len(served) > 60 and served == ids(read(settings, count=30, source=source))[20:][: len(served)]


def test_a_seek_to_an_earlier_epoch_still_works_and_after_a_restore_it_warns():
    with MimoLoader(config(), ONE, source=rows(12, [0])) as loader:
        first = ids(take(loader, 5)[:1])
        loader.load_state_dict(loader.state_dict())
        with pytest.warns(UserWarning, match="samples repeat"):
            loader.set_epoch(0)
        assert ids(take(loader, 1)) == first


def test_two_entries_with_the_same_file_each_go_on_from_their_own_place(tmp_path):
    path = write_jsonl(tmp_path, [{"question": "Q", "one": f"a{n}", "two": f"b{n}"} for n in range(60)])
    entries = [DatasetConfig(path=path, columns={"answer": name}, weight=w) for name, w in (("one", 3), ("two", 1))]
    before, after = config(dataset=entries), config(dataset=entries[::-1])
    resumed, expected = read(after, count=4, state=state_after(5, before)), read(before, count=9)[5:]
    assert [loading.text(batch) for batch in resumed] == [loading.text(batch) for batch in expected]


@pytest.mark.parametrize("column", ["images", "scans", "tar"])
def test_a_schema_function_may_come_and_go_at_a_resume(tmp_path, column):
    import pyarrow.parquet as pq

    path = (
        write_tar(tmp_path / "a.tar", rows(24)) if column == "tar" else write_parquet(tmp_path / "a.parquet", rows(24))
    )
    if column == "scans":
        pq.write_table(pq.read_table(path).rename_columns([column, "question", "answer"]), path)
    plain = config(dataset=DatasetConfig(path=path, columns={"image": column} if column == "scans" else None))
    with_function = config(dataset=dataclasses.replace(plain.dataset, schema=lambda row: row))
    for before, after in ((plain, with_function), (with_function, plain)):
        loading.assert_same(read(after, count=2, state=state_after(1, before)), read(before, count=3)[1:])


def test_a_template_that_asks_for_the_date_gets_one_for_the_whole_run(monkeypatch):
    import transformers.utils.chat_template_utils as templates

    template = "{{ strftime_now('%B %d') }}" + processors.load_processor(config()).builder.template.source
    settings = config(processor_kwargs={"chat_template": template}, balance=True, template_date="2027-05-09")
    state, expected = state_after(1, settings, source=rows(24)), read(settings, source=rows(24))[1:]
    assert loading.text(expected[0]).startswith("May 09")
    processors._loaded.clear()
    monkeypatch.setattr(templates, "datetime", None)  # a new day: the clock is not even asked
    loading.assert_same(read(settings, state=state, source=rows(24)), expected)
    with pytest.raises(ConfigError, match="is no date"):
        config(template_date="May")


def places_in(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places_in(value[key], (*path, key))


@pytest.mark.parametrize(
    "wrong", ["7", 1.5, -1, [[]], {1: 2, "a": 3}, object()], ids=lambda value: type(value).__name__
)
def test_a_value_of_the_wrong_type_is_a_state_error_even_with_a_fitting_checksum(wrong):
    settings = config(balance=True, global_batch_size=12, order={"shuffle": "block", "block_size": 2})
    with MimoLoader(settings, ONE, source=rows(24, [0])) as loader:
        take(loader, 1)
        good = loader.state_dict()
        for *path, key in filter(None, places_in(good)):
            state = inner = copy.deepcopy(good)
            for step in path:
                inner = inner[step]
            was, inner[key] = inner[key], wrong
            other_type = type(was) is not type(wrong) and was is not None and key != "checksum"
            if other_type and not isinstance(wrong, dict):
                state["checksum"] = digest({name: value for name, value in state.items() if name != "checksum"})
            with pytest.raises(StateError, match=r"damaged or was edited|The state has version|another stream"):
                loader.load_state_dict(state)
            assert loader.state_dict() == good


@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_at_any_line_leaves_the_batch_to_come_again(workers):
    settings, source = config(micro_batch_size=1, workers=WorkerConfig(num_workers=workers)), rows(900, [0])

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            if not any(f"mimo_loader/{part}/" in frame.f_code.co_filename for part in ("loader", "workers", "common")):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        return trace

    with MimoLoader(settings, ONE, source=source) as loader, MimoLoader(settings, ONE, source=source) as calm:
        batches, served = iter(loader), []
        for line in itertools.count():
            served.append(next(batches))
            sys.settrace(interrupt_at(line))
            try:
                served.append(next(batches))
                break
            except KeyboardInterrupt:
                continue
            finally:
                sys.settrace(None)
        assert line > 40 and ids(served) == ids(take(calm, len(served)))
        assert claims_of(loader) == claims_of(calm) and loader.stats()["tokens"] == calm.stats()["tokens"]


def test_with_workers_the_trainers_thread_plans_no_packs(monkeypatch):
    threads, fill = [], packs.fill_packs
    settings = config(packing="full", seq_length=128, pack_window=16, workers=WorkerConfig())
    with MimoLoader(settings, ONE, source=rows(400, [0])) as loader:
        monkeypatch.setattr(
            packs, "fill_packs", lambda *given: threads.append(threading.current_thread()) or fill(*given)
        )
        for _ in itertools.islice(loader, 12):
            time.sleep(0.05)
    assert len(threads) > 8 and threads.count(threading.main_thread()) <= 1
