"""A resume names every change of the data, and goes on with it only when it is told to."""

import json
import shutil

import pytest

from mimo_loader import CanonicalGroupBatchSampler, MimoLoader, StateError
from mimo_loader.loader.internals import claims_of
from mimo_loader.plan import resume
from support import loading
from support.changing import Files, name_of, names_in
from support.loading import ONE, config, ids, read, take

SINGLE = {"order": {"dataloader_type": "single"}}
PLANS = [{}, SINGLE, {"order": {"shuffle": "block", "block_size": 4}}, {"balance": True}, {"packing": "full"}]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path, a=[12, 12, 12])


def swap(rows, first, second):
    rows[first], rows[second] = rows[second], rows[first]


CHANGES = {
    "20.jsonl has grown by 5 rows at its end": lambda files, own: own["20.jsonl"].extend(files.new(5)),
    "15.jsonl is new, with 7 rows": lambda files, own: own.update({"15.jsonl": files.new(7)}),
    "10.jsonl is gone, with its 12 rows": lambda files, own: own.pop("10.jsonl"),
    "20.jsonl is edited, and has as many rows": lambda files, own: own["20.jsonl"][5].update(question="Mended?"),
    "30.jsonl is rewritten, from 12 rows to 9": lambda files, own: own.update({"30.jsonl": files.new(9)}),
    "its files are in another order": lambda files, own: own.update({"40.jsonl": own.pop("10.jsonl")}),
}


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("words", CHANGES)
def test_a_change_is_named_and_once_accepted_the_pass_serves_each_row_once(files, words, plan):
    plan = {**plan, "micro_batch_size": 1, "seq_length": 120}
    before, state = files.launch(7, **plan)
    CHANGES[words](files, files.rows["a"])
    with pytest.raises(StateError, match=rf"a: {words}(.|\n)*accept_changes=True"):
        files.launch(1, state, **plan)
    first, state = files.launch(2, state, accept_changes=True, **plan)
    rest, _ = files.launch(None, state, **plan)
    assert sorted(first + rest) == sorted({name_of(row) for _, row in files.by_id()} - {*before})


def test_two_rows_that_change_places_are_noticed_and_a_move_is_not(files, tmp_path):
    (_, state), (whole, _) = files.launch(2), files.launch(6)
    files.folder = shutil.copytree(tmp_path / "a", tmp_path / "moved" / "a").parent
    files.rows["a"]["11.jsonl"] = files.rows["a"].pop("10.jsonl")
    assert files.launch(4, state)[0] == whole[12:]
    swap(files.rows["a"]["20.jsonl"], 4, 5)
    with pytest.raises(StateError, match="is edited"):
        files.launch(1, state)


def test_an_edit_leaves_the_order_as_it_was_and_new_rows_are_shuffled_in(tmp_path):
    files = Files(tmp_path, a=[300])
    (_, state), (whole, _) = files.launch(10), files.launch(None)
    files.rows["a"]["10.jsonl"][7]["question"] = "Mended?"
    assert files.launch(None, state, accept_changes=True)[0] == whole[60:]
    _, state = files.launch(0, state, accept_changes=True)
    files.rows["a"]["10.jsonl"] += files.new(60)
    rest, _ = files.launch(None, state, accept_changes=True)
    assert all(8 < sum(name >= 300 for name in rest[start : start + 100]) < 32 for start in (0, 100, 200))


def test_the_other_datasets_go_on_from_their_own_places(tmp_path):
    files, even = Files(tmp_path, a=[30, 10], b=[40], c=[20]), {"dataset": {"weight": 1}}
    (_, state), (whole, _) = files.launch(3, **even), files.launch(30, **even)
    del files.rows["c"], files.rows["a"]["10.jsonl"]
    with pytest.raises(StateError, match=r"a: 10.jsonl is gone.*\n  c: the dataset is gone, with its 20 rows"):
        files.launch(1, state, **even)
    rest, _ = files.launch(10, state, accept_changes=True, **even)
    assert [name for name in rest if name >= 40] == [name for name in whole[18:] if 40 <= name < 80][:30]


def test_a_file_that_comes_back_in_the_same_pass_repeats_no_row(files):
    first, state = files.launch(2)
    lost = files.rows["a"].pop("20.jsonl")
    second, state = files.launch(1, state, accept_changes=True)
    files.rows["a"]["20.jsonl"] = lost
    with pytest.raises(StateError, match="is back"):
        files.launch(1, state)
    assert sorted(first + second + files.launch(None, state, accept_changes=True)[0]) == list(range(36))


def test_a_spent_single_order_goes_on_with_new_rows_and_a_seek_back_serves_todays(files):
    _, state = files.launch(None, **SINGLE)
    files.rows["a"]["10.jsonl"] += files.new(12)
    assert files.launch(None, state, accept_changes=True, **SINGLE)[0] == list(range(36, 48))
    with MimoLoader(files.config(**SINGLE), ONE) as loader:
        loader.load_state_dict(state, accept_changes=True)
        list(loader)
        loader.set_epoch(0)
        assert sorted(ids(loader)) == list(range(48)) and loader.iterations_of(12) == [7, 15]


def test_megatrons_order_and_another_seed_cannot_be_accepted(files):
    megatron = {"order": {"shuffle": "megatron"}}
    (_, state), (_, plain) = files.launch(1, **megatron), files.launch(1)
    files.rows["a"]["10.jsonl"] += files.new(6)
    with pytest.raises(StateError, match="Megatron's order is defined only for fixed data"):
        files.launch(1, state, accept_changes=True, **megatron)
    with pytest.raises(StateError, match="seed: saved 1234, now 1") as refusal:
        files.launch(1, plain, accept_changes=True, order={"seed": 1})
    assert "accept_changes" not in str(refusal.value)


def test_another_prompt_inside_a_balanced_global_batch_repeats_and_loses_nothing(tmp_path):
    rows = [{"images": own["images"], "caption": own["answer"]} for own in loading.rows(48, [1])]
    path, plan = loading.write_jsonl(tmp_path, rows), {"balance": True, "global_batch_size": 48}
    job, before = loading.layout(), config(path, **plan)
    state, first = loading.state_after(4, before, job), loading.joined(before, job, 4)
    after = config(dataset={"path": path, "prompt": "Say it. " * 40}, processor_kwargs={"max_pixels": 5000}, **plan)
    with MimoLoader(after, job, 0) as loader:
        loader.load_state_dict(state, accept_changes=True)
    rest = loading.joined(after, job, 4, state=loader.state_dict())
    assert sorted(loading.flat(first + rest)) == list(range(48))


def test_excluded_ids_go_on_meaning_the_same_rows_or_are_refused(files):
    before, state = files.launch(1, exclude_samples=[3, 30])
    files.rows["a"]["30.jsonl"] += files.new(6)
    _, state = files.launch(0, state, accept_changes=True, exclude_samples=[3, 30])
    del files.rows["a"]["10.jsonl"]
    for stale in ([3, 29], [3, 18], [18, 20]):
        with pytest.raises(StateError, match=r"same rows as before, set it to \[18\]"):
            files.launch(1, state, accept_changes=True, exclude_samples=stale)
    assert 30 not in before + files.launch(12, state, accept_changes=True, exclude_samples=[18])[0]


def held_out(files, **options):
    files.write()
    return {name for batch in read(files.config(**options), evaluation=True) for name in names_in(batch)}


def test_no_edit_moves_a_row_across_the_holdout(tmp_path):
    files, own = Files(tmp_path, a=[60]), {"dataset": {"holdout": 0.3}}
    (trained, state), before = files.launch(10, **own), held_out(files, **own)
    for row in files.rows["a"]["10.jsonl"][:20]:
        row["question"] += "?"
    crossing = sorted(before ^ held_out(files, **own))
    with pytest.raises(StateError, match=rf"across the holdout.*exclude_samples.*\{crossing}"):
        files.launch(1, state, accept_changes=True, **own)
    later, state = files.launch(20, state, accept_changes=True, exclude_samples=crossing, **own)
    assert not {*trained, *later} & (before | held_out(files, exclude_samples=crossing, **own))
    with pytest.raises(StateError, match="across the holdout"):
        files.launch(1, state, **own)


@pytest.mark.parametrize("change", [list.__add__, lambda rows, new: rows[1:], lambda rows, new: rows[::-1]])
def test_a_holdout_by_row_number_cannot_follow_other_rows(tmp_path, change):
    files, own = Files(tmp_path, a=[64]), {"dataset": {"holdout": 0.2, "holdout_by": "row_number"}}
    _, state = files.launch(1, **own)
    files.rows["a"]["10.jsonl"] = change(files.rows["a"]["10.jsonl"], files.new(1))
    with pytest.raises(StateError, match="goes by their places"):
        files.launch(1, state, accept_changes=True, **own)


def test_the_refusal_says_when_it_cannot_tell_whether_rows_stay_on_their_side(tmp_path):
    files, own = Files(tmp_path, a=[60]), {"dataset": {"holdout": 0.3}}
    (trained, state), before = files.launch(4, **own), held_out(files, **own)
    del files.rows["a"]["10.jsonl"][5]
    with pytest.raises(StateError, match="may change sides"):
        files.launch(1, state, **own)
    later, _ = files.launch(20, state, accept_changes=True, **own)
    assert not {*trained, *later} & (before | held_out(files, **own))


def test_a_file_cannot_move_to_a_dataset_with_another_holdout(tmp_path):
    files = Files(tmp_path, a=[40, 40], b=[20])
    blend = [{"path": f"{tmp_path}/a/*", "holdout": 0.3}, {"path": f"{tmp_path}/b/*"}]
    state = loading.state_after(1, config(dataset=blend))
    files.rows["b"]["20.jsonl"] = files.rows["a"].pop("20.jsonl")
    files.write()
    with pytest.raises(StateError, match=r"had the holdout 0\.3 .* would change sides"):
        MimoLoader(config(dataset=blend), ONE).load_state_dict(state, accept_changes=True)


@pytest.mark.parametrize(("change", "now"), [(list.reverse, 10), (lambda rows: rows.pop(0), 0)])
def test_an_excluded_row_is_known_by_its_content_in_a_file_that_has_changed(files, change, now):
    _, state = files.launch(1, exclude_samples=[1])
    change(files.rows["a"]["10.jsonl"])
    with pytest.raises(StateError, match=r"rows that were \[1\] are gone or changed"):
        files.launch(1, state, accept_changes=True, exclude_samples=[1])
    assert 1 not in files.launch(12, state, accept_changes=True, exclude_samples=[now])[0]


def test_datasets_are_told_apart_when_they_move_and_grow_at_once(tmp_path):
    files = Files(tmp_path, a=[42], b=[30], c=[30])
    halves = [{"path": f"{tmp_path}/a/*", "filter": {"keep": keep}} for keep in (True, False)]
    blend = [*halves, *({"path": f"{tmp_path}/{name}/*"} for name in "bc")]
    with MimoLoader(config(dataset=blend), ONE) as loader:
        served, state = [name for batch in take(loader, 8) for name in names_in(batch)], loader.state_dict()
    files.rows = {"a": files.rows["a"], "d": files.rows["b"], "e": files.rows["c"]}
    for own in files.rows.values():
        own["10.jsonl"] += files.new(2)
    files.write()
    blend = [*({"path": f"{tmp_path}/{name}/*"} for name in "ed"), *halves[::-1]]
    with MimoLoader(config(dataset=blend), ONE) as loader:
        loader.load_state_dict(state, accept_changes=True)
        served += [name for batch in take(loader, 7) for name in names_in(batch)]
    assert len(set(served)) == 90


def test_a_renamed_file_may_grow_and_an_unrelated_dataset_is_a_new_one(tmp_path):
    files = Files(tmp_path, a=[12, 12], b=[12])
    _, state = files.launch(2)
    files.rows["a"]["21.jsonl"] = files.rows["a"].pop("20.jsonl") + files.new(1)
    files.rows = {"a": files.rows["a"], "c": {"other.jsonl": files.new(12)}}
    with pytest.raises(StateError, match=r"21\.jsonl has grown by 1 row .*\n  b: the dataset is gone"):
        files.launch(1, state)


def test_the_trainers_count_of_epochs_moves_nothing_when_a_change_has_moved_an_epochs_end(tmp_path):
    files = Files(tmp_path, a=[26])
    served, state = files.launch(None)
    files.rows["a"]["10.jsonl"] += files.new(10)
    files.write()
    with MimoLoader(files.config(), ONE) as loader:
        loader.load_state_dict(state, accept_changes=True)
        for epoch in (1, 2):
            loader.set_epoch(epoch)
            served += ids(loader)
    assert sorted(served) == sorted([*range(36)] * 2)


@pytest.mark.slow
def test_one_pass_takes_hundreds_of_changes():
    served, state = [], None
    for rows in range(400, 580):
        sampler = CanonicalGroupBatchSampler(rows, 1, [1], 1, 0)
        if state:
            sampler.load_state_dict(state, accept_changes=True)
        served, state = served + next(iter(sampler)), sampler.state_dict()
    assert sorted(served + loading.flat(sampler)) == list(range(579))


def test_samples_of_ones_own_may_grow():
    first = CanonicalGroupBatchSampler(24, 6, [1], 1, 0)
    served, grown = next(iter(first)), CanonicalGroupBatchSampler(30, 6, [1], 1, 0)
    grown.load_state_dict(first.state_dict(), accept_changes=True)
    assert sorted(served + loading.flat(grown)) == list(range(30))


def test_the_guard_compares_the_history_and_builds_no_state_for_a_step(files, monkeypatch):
    _, state = files.launch(1)
    with MimoLoader(files.config(), ONE) as one, MimoLoader(files.config(), ONE) as other:
        one.load_state_dict(state)
        other.skip(1)
        assert [own.name for own, each in zip(claims_of(one), claims_of(other), strict=True) if own != each] == [
            "blend"
        ]
        monkeypatch.setattr(resume, "save", None)
        take(one, 2)
        assert len(json.dumps(claims_of(one))) < 2000
