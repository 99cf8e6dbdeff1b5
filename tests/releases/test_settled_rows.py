"""A run of release 0.2.0 whose rows are refused today goes on, once it has the setting that the refusal names.

That release wrote fixtures/states_v2_settled.json, from these rows and the first settings of each case.
"""

import json
from pathlib import Path

import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig
from support import loading

FIXTURE = Path(__file__).parents[1] / "fixtures" / "states_v2_settled.json"
STREAMS = {"plain": {}, "packed": {"packing": "full", "seq_length": 160}}
OLD, SETTLED = {"prompt": "Be brief."}, {"ignore": ["turn.mood", "a0", "a1"]}


def config(folder, stream, dataset):
    turns = [[{"role": "user", "content": "Q" * n, "mood": "calm"}, {"role": "gpt", "content": "0"}] for n in range(40)]
    path = loading.write_jsonl(folder, [{"messages": own, "a0": "red", "a1": "blue"} for own in turns])
    return loading.config(dataset=DatasetConfig(path=path, **dataset), micro_batch_size=2, **STREAMS[stream])


@pytest.mark.parametrize("stream", STREAMS)
def test_the_setting_that_a_refusal_names_continues_the_stream(tmp_path, stream):
    saved = json.loads(FIXTURE.read_text())[stream]

    def resumed(dataset):
        return loading.ids(loading.read(config(tmp_path, stream, dataset), count=5, state=saved["state"]))

    with pytest.raises(ConfigError, match="Remove `prompt`"):
        resumed(OLD)
    with pytest.raises(DataError, match=r"ignore=\['turn\.mood', 'a0', 'a1'\]"):
        resumed({})
    assert resumed(SETTLED) == saved["next_ids"]
