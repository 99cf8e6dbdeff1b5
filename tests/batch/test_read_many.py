import math

import pytest

from mimo_loader import DataError
from mimo_loader.batch import sample as sample_module
from mimo_loader.batch.sample import SampleReader
from support.loading import config, damaged, rows


def described(outcome):
    if isinstance(outcome, DataError):
        return type(outcome), str(outcome)
    (sequence,) = outcome.sequences
    return sequence.ids.tolist(), sequence.weights.tolist(), outcome.as_indexed(), outcome.overlong


def read_alone(reader, number, row):
    try:
        return reader.read(number, row, truncate=True)
    except DataError as error:
        return error


@pytest.mark.parametrize("seconds", [-1, math.inf], ids=["each alone", "all together"])
def test_rows_that_are_read_together_give_what_each_gives_alone(monkeypatch, seconds):
    monkeypatch.setattr(sample_module, "_OPENING_SECONDS", seconds)
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    source = [{"messages": turns}, {"messages": [{"role": "user", "content": "Q " * 900}, turns[1]]}, *damaged()]
    reader = SampleReader(config(seq_length=512), source)
    found = [(number, described(own)) for number, own in reader.read_many(range(len(source)), lambda _: None)]
    assert found == [(number, described(read_alone(reader, number, row))) for number, row in enumerate(source)]
    assert "remove every answer token" in found[1][1][1]  # a fault of the last step, before those of the first


def test_progress_names_the_row_that_is_at_work(monkeypatch):
    monkeypatch.setattr(sample_module, "_OPENING_SECONDS", math.inf)
    reader, told, tokenized = SampleReader(config(), rows(3)), [], []
    tokenize = reader.processor.builder.tokenize
    monkeypatch.setattr(
        reader.processor.builder, "tokenize", lambda *given: tokenized.append(told[-1]) or tokenize(*given)
    )
    assert [told[-1] for _ in reader.read_many(range(3), told.append)] == tokenized == [0, 1, 2]


def test_a_row_that_opens_slowly_is_handed_over_before_the_next_is_opened(monkeypatch):
    monkeypatch.setattr(sample_module, "_OPENING_SECONDS", -1)
    told = []
    next(SampleReader(config(), rows(3)).read_many(range(3), told.append))
    assert set(told) == {0}
