"""Positions along time, rows and columns, for models that give each image one grid of placeholders."""

import functools
from typing import Any

import numpy as np

from ..text.sequence import GridPositions
from .traced_images import TracedImages


def grid_positions(times: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Of a grid of placeholders at each of the times."""
    places = np.empty((3, len(times), rows, columns), times.dtype)
    places[0], places[1], places[2] = times[:, None, None], np.arange(rows)[:, None], np.arange(columns)
    return places.reshape(3, -1)


@functools.lru_cache(1024)
def still_block(rows: int, columns: int) -> GridPositions:
    """An image takes up the positions of its longer side."""
    return GridPositions(0, grid_positions(np.zeros(1, np.int64), rows, columns), max(rows, columns))


class GridImages(TracedImages):
    def blocks(self, output: Any) -> list[tuple[GridPositions, ...]]:
        merge = self.processor.image_processor.merge_size
        return [
            (still_block(height // merge, width // merge),) for _, height, width in output["image_grid_thw"].tolist()
        ]
