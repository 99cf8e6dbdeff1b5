"""Measures rows on workers, for the index and for `mimo-loader check`."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import DataError, SampleFault
from ..maker import Maker, Progress, Timer
from ..prepare.images import decode
from ..sources.files import MissingFile
from ..workers.pool import Pool

RECORD = np.dtype(
    [
        ("tokens", "<u4"),  # 0 for a row that is not usable
        ("supervised", "<u4"),
        ("media_tokens", "<u4"),
        ("images", "<u4"),
        ("first_image", "<u8"),  # in the array of image sizes
        ("truncated", "u1"),
    ]
)
_CHUNK_ROWS = 256


class Measured(NamedTuple):
    records: np.ndarray
    sizes: np.ndarray  # height and width of every image
    faults: list[tuple[int, str, str]]  # sample id, cause and message
    missing: list[str]  # paths at which an image was looked for in vain


@dataclass(frozen=True)
class ScanTask:
    sample_ids: range
    verify: bool

    def only(self, sample_id: int) -> "ScanTask":
        return dataclasses.replace(self, sample_ids=range(sample_id, sample_id + 1))

    def with_rows(self, maker: Maker, progress: Progress) -> "ScanTask":
        return self  # consecutive rows: each worker reads its own blocks

    def run(self, maker: Maker, progress: Progress) -> Measured:
        records, timer = np.zeros(len(self.sample_ids), RECORD), Timer()
        sizes: list[tuple[int, int]] = []
        faults, readers = [], {dataset: dataset.reader() for dataset in maker.datasets}
        missing: list[str] = []
        for number, sample_id in enumerate(self.sample_ids):
            progress(sample_id)
            dataset, row = maker.locate(sample_id)
            try:
                sample, found = maker.sample(sample_id, readers[dataset](row), timer)
                for image, header in found if self.verify else []:
                    decode(image, header, maker.config.image_background)
            except (SampleFault, MissingFile) as fault:
                cause = getattr(fault, "cause", "missing file")
                faults.append((sample_id, cause, f"{dataset.describe(row)}: {fault}."))
                missing += getattr(fault, "places", ())
                continue
            except DataError as error:
                raise DataError(f"{dataset.describe(row)}: {error}") from error.__cause__
            counts = (len(sample.ids), np.count_nonzero(sample.supervised), sample.placeholders, len(found))
            records[number] = (*counts, len(sizes), sample.truncated)
            sizes += [header[:2] for _, header in found]
        return Measured(records, np.array(sizes, "<u4").reshape(-1, 2), faults, missing)


def chunks(first_id: int, rows: int) -> list[range]:
    """Small enough to spread over workers and to beat the timeout; few enough to keep as files."""
    size = max(_CHUNK_ROWS, min(16 * _CHUNK_ROWS, rows // 4096))
    return [range(first_id + start, first_id + min(start + size, rows)) for start in range(0, rows, size)]


def scan(maker: Maker, ranges: Iterable[range], verify: bool, rank: int = 0) -> Iterator[Measured]:
    """The measurements of each range, in order."""
    _ = maker.processor  # a wrong one is the config's fault, and is reported once
    pool = Pool(maker, rank)
    try:
        jobs = (pool.submit(ScanTask(ids, verify)) for ids in ranges)
        running = deque(itertools.islice(jobs, 2 * maker.config.workers.num_workers + 1))
        while running:
            yield pool.result(running.popleft())
            running.extend(itertools.islice(jobs, 1))
    finally:
        pool.close()
