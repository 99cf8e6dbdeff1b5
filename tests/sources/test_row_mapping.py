"""Names settle which column is what once for each set of columns, and values only what names leave open."""

import dataclasses

import pytest

from mimo_loader import DatasetConfig
from mimo_loader.sources.columns import RowMapper

QA = {"question": "Q", "answer": "A"}


def opened(*rows, **columns):
    mapper = RowMapper(DatasetConfig(), columns)
    found = list(map(mapper.open, rows))
    for row in found:
        mapper.find_media(row)
    return found


def test_rows_with_the_same_columns_share_one_frozen_mapping():
    first, other, second = opened({**QA, "image": "a.png"}, {**QA, "photo": "a.png"}, {**QA, "image": None})
    assert first.mapping is second.mapping is not other.mapping
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.mapping.unknown = ()


def test_the_config_and_the_names_sort_the_columns():
    columns = ["Query", "answer", "scan", "Audio", "movie_path", "id", "extra"]
    mapping = opened(dict.fromkeys(columns), question="Query", image="scan")[0].mapping
    assert mapping.names["question"] == "Query" and mapping.named == {"images": ("scan",)}
    assert (list(mapping.usual), list(mapping.suggestive), mapping.unknown) == (["Audio"], ["movie_path"], ("extra",))


@pytest.mark.parametrize("column", ["movie", "extra"])
def test_a_column_that_its_name_leaves_open_is_judged_in_each_row(column):
    rows = opened(*({**QA, column: value} for value in ("Casablanca", "a.mp4", "Vertigo")))
    assert [row.media for row in rows] == [{}, {"video": ["a.mp4"]}, {}]
