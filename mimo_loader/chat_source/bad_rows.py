"""What becomes of the rows that an index has found bad: they stop the run, or are left out of its stream."""

import logging
from collections import Counter
from typing import NamedTuple

from ..config import LoaderConfig
from ..errors import TOO_LONG, DataError
from ..index.store import Index
from ..sources.dataset import Dataset

logger = logging.getLogger("mimo_loader")


class Verdict(NamedTuple):
    refusal: str = ""
    warning: str = ""

    def apply(self, rank: int) -> None:
        if self.refusal:
            raise DataError(f"{self.refusal} (Found by rank {rank}.)")
        if self.warning and rank == 0:
            logger.warning("%s", self.warning)


def judge_bad_rows(config: LoaderConfig, dataset: Dataset, index: Index, overlong: str) -> Verdict:
    """`overlong` is the choice that is in effect."""
    faults, examples = Counter(index.summary.faults), dict(index.summary.examples)
    rows, usable = faults.total() + len(index.usable), len(index.usable)
    if overlong != "truncate" and len(index.overlong):
        faults[TOO_LONG] += len(index.overlong)
        examples[TOO_LONG] = index.summary.first_overlong
        usable -= len(index.overlong)
    dropped = faults.pop(TOO_LONG, 0) if overlong == "drop" and usable else 0
    if not faults:
        return Verdict(
            warning=f"{dropped} of the {rows} rows of {dataset.name} are too long, and dropped." * bool(dropped)
        )
    found = f"{faults.total()} of the {rows} rows of {dataset.name} are bad {dict(faults)}"
    found += f", beside {dropped} that are too long" if dropped else ""
    example = f"The first: {examples[next(iter(faults))]}"
    mend = "`mimo-loader check` names them. Mend them and run `mimo-loader index --rebuild`"
    if not usable:
        return Verdict(f"{found}. {example} {mend}.")
    if config.on_bad_sample == "error":
        return Verdict(f"{found}. {example} {mend}, or set on_bad_sample='skip'.")
    if faults.total() > config.max_skips:
        return Verdict(f"{found}, over max_skips={config.max_skips}. {example} {mend}, or raise max_skips.")
    return Verdict(warning=f"{found}, and are left out of the stream. {example}")
