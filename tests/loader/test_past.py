"""What a run can tell of its past: the iterations of a row, the samples of an iteration, and its totals."""

import json
import re
import shutil
from pathlib import Path

import pytest

from mimo_loader import ConfigError, MimoLoader, StateError
from mimo_loader.cli.main import make_parser
from mimo_loader.loader.internals import Request, restore
from mimo_loader.loader.saved_states import write_state
from support.changing import Files, names_in
from support.loading import ONE, config, ids, read, take

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLANS = [{}, {"packing": "full", "seq_length": 120, "pack_window": 10}, {"balance": True}]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path, a=[18, 18])


@pytest.fixture
def command(tmp_path, capsys):
    def run(settings, words):
        settings.to_yaml(tmp_path / "run.yaml")
        flags = f"--config {tmp_path}/run.yaml --checkpoint-dir {tmp_path}/run"
        args = make_parser().parse_args(f"{words} {flags}".split())
        args.run(args)
        return capsys.readouterr().out

    return run


@pytest.fixture
def preview(command, tmp_path):
    def shown(settings, step):
        command(settings, f"preview --step {step} --output {tmp_path}/page.html")
        return re.sub("<[^>]*>", "", (tmp_path / "page.html").read_text())

    return shown


def names(page):
    return sorted(map(int, re.findall(r"#(\d+)#", page)))


def train(files, count, state=None, **options):
    """Each iteration's names, and the state after them."""
    steps = []
    for _ in range(count):
        served, state = files.launch(options["global_batch_size"] // 2, state, True, micro_batch_size=2, **options)
        steps.append(sorted(served))
    return steps, state


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_any_past_step_is_shown_from_the_last_state_with_todays_config(files, tmp_path, preview, command, plan):
    first, state = train(files, 3, global_batch_size=2, **plan)
    files.rows = {"b": {"1.jsonl": files.new(20)}, "a": {"05.jsonl": files.new(9), **files.rows["a"]}}
    second, state = train(files, 9, state, global_batch_size=6, **plan)
    write_state(tmp_path / "run", 12, state)
    today, steps = files.config(micro_batch_size=2, global_batch_size=6, exclude_samples=[40], **plan), first + second
    assert [names(preview(today, step)) for step in (2, 3, 4, 12)] == [steps[1], steps[2], steps[3], steps[11]]
    name = steps[1][0]
    iterations = " ".join(str(number) for number, own in enumerate(steps, 1) if name in own)
    assert command(today, f"describe --sample-ids {name + 29}").rstrip().endswith(f"  {iterations}")


def test_the_rows_of_a_step_are_listed_whatever_has_become_of_their_files(files, tmp_path, command):
    _, state = train(files, 1, global_batch_size=6)
    files.rows["a"]["10.jsonl"] += files.new(18)
    then = {name: list(own) for name, own in files.rows["a"].items()}
    (step,), state = train(files, 1, state, global_batch_size=30)
    write_state(tmp_path / "run", 2, state)
    kept = min(then.keys() - {"10.jsonl"})
    files.rows["a"] = {"0.jsonl": files.new(5), kept: then[kept][::-1]}
    files.write()
    listed = re.findall(r"(\w+\.jsonl) +(\d+) +(\w+)", command(files.config(), "describe --step 2"))
    assert names(str([then[file][int(row)] for file, row, _ in listed])) == step
    assert {(file, fate) for file, _, fate in listed} == {("10.jsonl", "gone"), (kept, "edited")}
    assert max(int(row) for _, row, _ in listed) >= 18  # of those that were appended


def test_a_step_is_not_passed_off_as_trained_or_known_where_it_is_not(files, tmp_path, command):
    with MimoLoader(files.config(micro_batch_size=2, global_batch_size=6), ONE) as loader:
        take(loader, 3)
        loader.skip(1)
        loader.save_state(tmp_path / "run", 2)
    today = files.config(micro_batch_size=2)
    assert ["was skipped" in command(today, f"describe --step {step}") for step in (1, 2)] == [False, True]
    with pytest.raises(ConfigError, match="pass --global-batch-size 6"):
        command(today, "describe --step 3")
    assert command(today, "describe --step 3 --global-batch-size 6").count("unknown") == 6


@pytest.mark.parametrize("words", ["describe --sample-ids 1", "preview --step 1 --output /dev/null"])
def test_a_look_back_does_not_announce_a_layout_that_the_run_never_had(files, tmp_path, command, caplog, words):
    write_state(tmp_path / "run", 1, train(files, 1, global_batch_size=2)[1])
    caplog.clear()
    with caplog.at_level("INFO", "mimo_loader"):
        command(files.config(micro_batch_size=2), words)
        assert "Effective batch" not in caplog.text
        train(files, 1, global_batch_size=2)
        assert "Effective batch" in caplog.text


@pytest.mark.parametrize(
    ("fate", "change"), [("gone or rewritten", dict.pop), ("edited", lambda own, name: own[name].reverse())]
)
def test_a_step_whose_rows_have_changed_since_is_refused(files, tmp_path, preview, fate, change):
    _, state = train(files, 2, global_batch_size=6)
    change(files.rows["a"], "10.jsonl")
    (later,), state = train(files, 1, state, global_batch_size=6)
    write_state(tmp_path / "run", 3, state)
    with pytest.raises(StateError, match=f"Iteration 2 had rows of 10.jsonl in a, which is {fate} since"):
        preview(files.config(), 2)
    assert names(preview(files.config(), 3)) == later


def test_earlier_packs_are_refused_without_their_index(files, tmp_path):
    plan = {**PLANS[1], "cache_dir": tmp_path / "cache"}
    _, state = files.launch(1, **plan)
    del files.rows["a"]["10.jsonl"]
    shutil.rmtree(tmp_path / "cache")
    _, state = files.launch(1, state, True, **plan)
    with MimoLoader(files.config(**plan), ONE) as loader, pytest.raises(StateError, match="cannot be replayed"):
        loader.load_state_dict(state)
        loader.iterations_of(0)


def test_skipped_and_excluded_samples_were_not_trained_on(files):
    order = ids(read(files.config()))
    with MimoLoader(files.config(exclude_samples=order[:1]), ONE) as loader:
        take(loader, 1)
        loader.skip(2)
        take(loader, 1)
        assert [loader.iterations_of(order[place]) for place in (0, 1, 6, 17, 18, 24)] == [[], [1], [], [], [4], []]
        assert loader.stats()["run"] == {"a": {"samples": 11, "passes": pytest.approx(24 / 36)}}


def test_totals_count_from_the_runs_start_through_changes(tmp_path):
    files, tokens = Files(tmp_path, a=[12, 12], b=[24]), {"a": 0, "b": 0}
    state, plan = None, {"dataset": {"weight": 1}, "use_index": True, "micro_batch_size": 1}
    for count in (60, 9):
        files.write()
        with MimoLoader(files.config(**plan), ONE) as loader:
            if state:
                loader.load_state_dict(state, accept_changes=True)
            for batch in take(loader, count):
                tokens[batch.datasets[0]] += batch.num_tokens
            state = loader.state_dict()
        files.rows.pop("b", None)
    totals = loader.stats()["run"]
    assert totals["a"] == {"samples": 39, "passes": 39 / 24, "tokens": tokens["a"]}
    assert (totals["b (gone)"]["samples"], totals["b (gone)"]["tokens"]) == (30, tokens["b"])


@pytest.mark.parametrize("plan", PLANS[:2], ids=str)
def test_a_checkpoint_past_its_state_is_reached_on_the_data_of_then(files, plan):
    plan = {**plan, "micro_batch_size": 1}
    (_, state), (served, _) = files.launch(2, **plan), files.launch(9, **plan)
    files.rows["a"]["05.jsonl"] = files.new(6)
    del files.rows["a"]["10.jsonl"]
    files.write()
    with MimoLoader(files.config(**plan), ONE) as loader:
        restore(loader, state, Request(accept_changes=True, consumed=9))
        assert loader.stats()["run"]["a"]["samples"] == len(served)
        assert sorted(name for batch in loader for name in names_in(batch)) == sorted({*range(18, 42)} - {*served})


def test_an_earlier_releases_run_has_its_totals_and_says_what_it_cannot_tell(tmp_path, preview):
    case = json.loads((FIXTURES / "states_v2.json").read_text())["full"]
    shutil.copy(FIXTURES / "picture.jpg", tmp_path)
    settings = config(shutil.copy(FIXTURES / "b.jsonl", tmp_path))
    write_state(tmp_path / "run", 3, case["state"])
    assert list(map(int, re.findall(r"Sample (\d+)", preview(settings, 2)))) == read(settings, count=2)[1].sample_ids
    with pytest.raises(ConfigError, match="iterations 1 to 3 took 18 samples"):
        preview(config(tmp_path / "b.jsonl", global_batch_size=12), 2)
    with MimoLoader(settings, ONE) as loader:
        loader.restore_state(tmp_path / "run", 3)
        sample_id, state = take(loader, 1)[0].sample_ids[0], loader.state_dict()
        with pytest.warns(UserWarning, match="Iterations 1 to 3 are left out"):
            assert loader.iterations_of(sample_id) == [4]
        assert [own["samples"] for own in loader.stats()["run"].values()] == [24]

    with (tmp_path / "b.jsonl").open("a") as out:
        out.write('{"question": "Q", "answer": "A"}\n' * 4)
    with MimoLoader(settings, ONE) as loader:
        with pytest.raises(StateError, match="one resume and save on the unchanged data"):
            loader.load_state_dict(case["state"], accept_changes=True)
        loader.load_state_dict(state, accept_changes=True)
        assert sorted(ids(loader)) == sorted([*case["next_ids"][3:5], 13, 14, 15, 16])
