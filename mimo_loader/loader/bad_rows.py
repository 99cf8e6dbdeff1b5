"""What becomes of the rows that an index has found bad: they stop the run, or are left out of its stream."""

import logging

from ..config import LoaderConfig
from ..errors import DataError
from ..index.store import Index
from ..sources.dataset import Dataset

logger = logging.getLogger("mimo_loader")


def judge_bad_rows(config: LoaderConfig, dataset: Dataset, index: Index, rank: int) -> None:
    bad = sum(index.faults.values())
    if not bad:
        return
    found = f"{bad} of the {bad + len(index.usable)} rows of {dataset.name} are bad {index.faults}"
    example = f"The first (rank {rank}): {next(iter(index.examples.values()))}"
    mend = "Mend them and run `mimo-loader index --rebuild`"
    if not len(index.usable):
        raise DataError(f"{found}. {example} {mend}.")
    if config.on_bad_sample == "error":
        raise DataError(f"{found}. {example} {mend}, or set on_bad_sample='skip'.")
    if bad > config.max_skips:
        raise DataError(f"{found}, over max_skips={config.max_skips}. {example} {mend}, or raise max_skips.")
    if rank == 0:
        logger.warning("%s, and are left out of the stream. %s", found, example)
