"""How long a run over the data is, without running it."""

import dataclasses
from typing import Any, NamedTuple

from .config import LoaderConfig, WorkerConfig
from .dataset_plan import DatasetPlan
from .errors import ConfigError
from .maker import Maker


class Horizon(NamedTuple):
    samples: int
    iterations: int


def probe_horizon(config: LoaderConfig, epochs: int = 1, *, source: Any = None) -> Horizon:
    """The samples in the first `epochs` epochs, and the global batches that end within them.

    It takes no layout and no state, since neither changes the answer, and it starts no workers.
    """
    single = config.order._kind == "single"
    if not isinstance(epochs, int) or epochs < 1 or (single and epochs > 1):
        rule = "'single' order has one epoch; use 'cyclic'" if single else "use a whole number from 1"
        raise ConfigError(f"epochs={epochs!r} is not valid: {rule}.")
    inline = dataclasses.replace(config, workers=WorkerConfig(num_workers=0))
    schedule = DatasetPlan(Maker(inline, source)).schedule((1, 1))
    return Horizon(schedule.slots.blend.epoch_start(epochs), schedule.global_batches_until(epochs))
