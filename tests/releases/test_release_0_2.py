"""Runs that release 0.2.0 began. That release wrote the states and indexes in fixtures/release_0_2.

It truncated the rows of long.jsonl, and dropped the tool arguments in calls.jsonl, whose samples are longer now.
It gave the videos of support/films.py other tokens.
"""

import json
import shutil
from pathlib import Path

import pytest

from mimo_loader import DataError, Layout, MimoLoader, StateError
from mimo_loader.loader.internals import truncate_like
from support import films, loading
from support.loading import ids, take

FOLDER = Path(__file__).parents[1] / "fixtures" / "release_0_2"
SAME, CHANGED = json.loads((FOLDER / "states.json").read_text()).values()
FILMS = json.loads((FOLDER / "film_states.json").read_text())
REASONED = json.loads((FOLDER / "reasoned_states.json").read_text())
pytestmark = pytest.mark.filterwarnings("error:An earlier release saved")


@pytest.fixture
def open_loader(tmp_path):
    shutil.copytree(FOLDER / "index", tmp_path / "index")

    def opened(case, rank=0, state=None, dataset=(), **options):
        datasets = [{**own, **dict(dataset), "path": FOLDER / own["path"]} for own in case["config"]["dataset"]]
        template = {"chat_template": (FOLDER / "template.jinja").read_text()}
        settings = {**case["config"], "dataset": datasets, "processor_kwargs": template, "cache_dir": tmp_path}
        loader = MimoLoader(loading.config(**settings), Layout.data_parallel(2), rank, **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    return opened


def resumed_often(open_loader, case, rank, count):
    """The batches of a run that is saved and resumed after the first few of them."""
    batches, state = [], case["state"]
    for steps in (0, 1, 1, count - 2):
        with open_loader(case, rank, state) as loader:
            batches += take(loader, steps)
            state = loader.state_dict()
    return batches


@pytest.mark.filterwarnings("ignore:An earlier release saved")
@pytest.mark.parametrize("name", SAME)
def test_a_run_goes_on_truncating_with_the_same_stream_through_later_resumes(open_loader, name):
    for rank, expected in enumerate(SAME[name]["next"]):
        batches = resumed_often(open_loader, SAME[name], rank, len(expected))
        assert [[batch.sample_ids, batch.num_tokens] for batch in batches] == expected


def test_its_evaluation_truncates_too_but_a_new_run_does_not(open_loader):
    case = SAME["indexed"]
    with open_loader(case) as new, open_loader(case, evaluation=True) as evaluation:
        for loader in (new, evaluation):
            truncate_like(new, evaluation)
            with pytest.raises(DataError, match="too long"):
                list(loader)
        truncate_like(open_loader(case, state=case["state"]), evaluation)
        assert len(ids(evaluation)) == 24 and evaluation.stats()["truncated"]


@pytest.mark.parametrize("name", CHANGED)
def test_where_lengths_have_changed_the_pass_serves_each_row_once(open_loader, name):
    case, served = CHANGED[name], list(CHANGED[name]["served"])
    by_rank = [resumed_often(open_loader, case, rank, 20) for rank in (0, 1)]
    with open_loader(case, 0, case["state"]) as loader:
        loading.assert_same(take(loader, 20), by_rank[0])
    rows = [row for row in range(72) if name != "filtered" or row % 4 != 3]
    for step in zip(*by_rank, strict=True):
        served += ids(step)
        assert all(batch.num_tokens <= 2 * 128 for batch in step)
    # Balancing may deal the next pass's first packs out before this one's last.
    mixed = 30 if name == "packed and balanced" else 0
    assert len({*served[: len(rows) - mixed]}) == len(rows) - mixed
    assert sorted({*served[: len(rows) + mixed]}) == rows


@pytest.mark.parametrize("name", ["packed", "balanced"])
def test_without_its_index_the_state_opens_and_says_what_repeats(open_loader, tmp_path, name):
    shutil.rmtree(tmp_path / "index")
    with pytest.warns(UserWarning, match="index that it planned from is not in the cache.*build that index"):
        loader = open_loader(CHANGED[name], state=CHANGED[name]["state"])
    assert loader.consumed_samples == CHANGED[name]["state"]["consumed_samples"]


def test_another_pack_margin_is_still_refused(open_loader):
    with pytest.raises(StateError, match=r"index: saved \w+, now \w+ with pack_margin 3"):
        open_loader(
            CHANGED["packed"], 0, CHANGED["packed"]["state"], {"pack_margin": 3, "transform": lambda row, _: row}
        )


@pytest.mark.parametrize("name", ["packed", "balanced"])
def test_the_version_3_state_of_such_a_run_goes_on_without_the_old_index(open_loader, tmp_path, name):
    with open_loader(CHANGED[name], state=CHANGED[name]["state"]) as loader:
        state, expected = loader.state_dict(), ids(take(loader, 8))
    shutil.rmtree(tmp_path / "index")
    with open_loader(CHANGED[name], state=state) as loader:
        assert ids(take(loader, 8)) == expected


@pytest.mark.parametrize("name", FILMS)
def test_a_run_on_video_goes_on_with_the_corrected_tokens(tmp_path, name):
    shutil.copytree(FOLDER / "film_index", tmp_path / "index")
    case = FILMS[name]
    with films.open_run(name, tmp_path, case["state"]) as loader:
        following = ids(take(loader, 8))
    if "packed" in name:
        assert sorted([*case["served"], *following][: films.ROWS]) == list(range(films.ROWS))
    else:
        assert following == case["next"]


@pytest.mark.parametrize("name", REASONED)
def test_a_run_on_reasoning_goes_on_with_the_same_samples_although_they_are_split_now(name, tmp_path):
    shutil.copytree(FOLDER / "reasoned_index", tmp_path / "index")
    case, template = REASONED[name], {"chat_template": (FOLDER / "thinking.jinja").read_text()}
    own = loading.config(FOLDER / "reasoned.jsonl", processor_kwargs=template, cache_dir=tmp_path, **case["config"])
    batches = loading.read(own, count=11, state=case["state"])
    assert any(len(batch.sequence_samples) > len(batch.sample_ids) for batch in batches)
    left = 24 - len(case["served"])
    assert sorted(ids(batches)[:left]) == sorted(case["next_ids"][:left])
    # Packs are filled anew, and a global batch is balanced anew.
    same = {"padded": 22, "balanced": 6, "packed": 0}[name]
    assert ids(batches)[:same] == case["next_ids"][:same]


def test_a_run_goes_on_with_the_same_samples_although_they_get_the_prompts_empty_thought_now(tmp_path):
    case = json.loads((FOLDER / "empty_thought_state.json").read_text())
    template = {"chat_template": (FOLDER / "empty_thought.jinja").read_text()}
    own = loading.config(FOLDER / "long.jsonl", processor_kwargs=template, cache_dir=tmp_path, **case["config"])
    batches = loading.read(own, count=5, state=case["state"])
    assert ids(batches) == case["next_ids"]
    assert sum(batch.num_tokens for batch in batches) == case["tokens"] + 10 * len("<think></think>")
