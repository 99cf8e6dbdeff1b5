"""An index on disk: a folder of NumPy arrays, whole once its `index.json` exists."""

import json
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..maker import Indexed

VERSION = 1
SUMMARY = "index.json"


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            summary = json.loads((folder / SUMMARY).read_bytes())
            if summary["version"] != VERSION:
                raise ValueError(f"it has version {summary['version']}, and this release reads {VERSION}")
            self.records, self._sizes, self.usable = (
                np.load(folder / f"{name}.npy", mmap_mode="r").view(np.ndarray)
                for name in ("records", "sizes", "usable")
            )
            self.faults: dict[str, int] = summary["faults"]  # rows by cause
            self.examples: dict[str, str] = summary["examples"]  # the first message of each cause
            self.missing: list[str] = summary["missing"]  # the first paths at which no image was found
            self.tokens_digest: str = summary["tokens_digest"]
            self.usable_digest: str = summary["usable_digest"]
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise DataError(
                f"The index in {folder} cannot be read: {error}. Run `mimo-loader index --rebuild`."
            ) from error

    def lookup(self, row: int) -> Indexed:
        tokens, _, _, images, first, _ = self.records[row].item()
        return Indexed([(height, width) for height, width in self._sizes[first : first + images].tolist()], tokens)
