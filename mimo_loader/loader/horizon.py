"""How long a run over the data is, without running it."""

import dataclasses
from typing import Any, NamedTuple

from ..config import LoaderConfig, WorkerConfig, order_kind
from ..errors import ConfigError
from ..layout import Layout
from ..plan import resume
from ..plan.schedule import Stream
from .opening import open_for_planning


class Horizon(NamedTuple):
    samples: int
    iterations: int


def probe_horizon(config: LoaderConfig, epochs: int = 1, *, source: Any = None) -> Horizon:
    """The samples in the first `epochs` epochs, and the global batches that end within them.

        train_iters = probe_horizon(config, epochs=3).iterations

    It takes no layout and no state, since neither changes the answer, and it starts no workers.
    """
    single = order_kind(config.order) == "single"
    if not isinstance(epochs, int) or epochs < 1 or (single and epochs > 1):
        rule = "'single' order has one epoch; use 'cyclic'" if single else "use a whole number from 1"
        raise ConfigError(f"epochs={epochs!r} is not valid: {rule}.")
    inline = dataclasses.replace(config, workers=WorkerConfig(num_workers=0))
    opened = open_for_planning(inline, source)
    costs = opened.measure(Layout.data_parallel(1)) if config.packing == "full" else None
    schedule = resume.start(Stream.of(inline, opened.entries(evaluation=False), [1], costs))
    return Horizon(schedule.slots.blend.epoch_start(epochs), schedule.global_batches_until(epochs))
