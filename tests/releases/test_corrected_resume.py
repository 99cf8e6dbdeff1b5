"""A run that release 0.1.0 began goes on, although today some of its rows are longer, refused or newly usable.

That release wrote the states and the index in fixtures/release_0_1/corrected. Rows 3 and 20 were bad then and load
today, row 8 is preference data, and every fifth row has a `context`.
"""

import json
import shutil

import pytest

from mimo_loader import MimoLoader, StateError
from support import loading, records
from support.loading import ONE, ids, take

FOLDER = records.FOLDER / "corrected"
SAVED = json.loads((FOLDER / "states.json").read_text())


@pytest.fixture
def open_loader(tmp_path):
    shutil.copytree(FOLDER / "index", tmp_path / "index" / "of the old release")
    return lambda case: MimoLoader(
        loading.config(FOLDER / "rows.jsonl", cache_dir=tmp_path, **SAVED[case]["config"]), ONE
    )


def test_the_old_index_goes_on_deciding_which_rows_are_usable_through_later_resumes(open_loader):
    with open_loader("indexed") as loader:
        loader.load_state_dict(SAVED["indexed"]["state"])
        served, state = ids(take(loader, 5)), loader.state_dict()
    with open_loader("indexed") as loader:
        loader.load_state_dict(json.loads(json.dumps(state)))
        served += ids(take(loader, 15))
        assert loader.stats()["skips"].keys() == {"no longer usable"}
    assert served == [sample_id for sample_id in SAVED["indexed"]["next_ids"] if sample_id != 8]


def test_other_lengths_under_packing_serve_each_row_of_the_pass_once(open_loader):
    saved = SAVED["packed"]
    assert saved["state"]["pack_offset"]
    with open_loader("packed") as loader:
        loader.load_state_dict(saved["state"])
        served = ids(take(loader, 30))
    left = saved["next_ids"].index(38) + 1  # of the pass, which ends with that row
    assert sorted(served[:left]) == sorted(saved["next_ids"][:left])


def test_without_the_old_index_the_error_says_what_is_needed(open_loader, tmp_path):
    shutil.rmtree(tmp_path / "index")
    with pytest.raises(StateError, match=r"began with an index that has 58 usable rows.*Copy it there"):
        open_loader("indexed").load_state_dict(SAVED["indexed"]["state"])
