"""The stream's sample ids alone, cut for one rank, for any torch `DataLoader`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .config import LoaderConfig, OrderConfig
from .errors import ConfigError
from .layout import check_micro_batch, share
from .plan import resume
from .plan.entries import BlendEntry, DatasetIdentity, Identity, even_blocks
from .plan.history import Stream
from .plan.schedule import Place, Schedule
from .plan.slots import Cursor
from .plan.state import upgrade

_CHUNK = 8192  # ids for each call of the order: enough to hide its overhead, and still in cache
_IDENTITY = Identity([DatasetIdentity()])  # it knows only the count of samples


class CanonicalGroupBatchSampler:
    """Yields this rank's sample ids for each micro-batch; pass it as `batch_sampler=`.

        sampler = CanonicalGroupBatchSampler(len(data), 12, module_dp_sizes=(2, 3), dp_size=3, dp_rank=0)
        loader = torch.utils.data.DataLoader(data, batch_sampler=sampler)

    It counts a batch when it yields it, so under a prefetching `DataLoader` it runs ahead of the
    trainer. `MimoLoader(config, layout, source=data, collate_fn=...)` counts only what the trainer has received.
    """

    def __init__(
        self,
        num_samples: int,
        micro_batch_size: int,
        module_dp_sizes: Sequence[int],
        dp_size: int,
        dp_rank: int,
        order: OrderConfig | None = None,
        consumed_samples: int = 0,
    ) -> None:
        config = LoaderConfig(micro_batch_size=micro_batch_size, order=order or OrderConfig())
        _check_ranks(module_dp_sizes, dp_size, dp_rank)
        check_micro_batch(micro_batch_size, module_dp_sizes)
        if not isinstance(num_samples, int | np.integer) or num_samples < micro_batch_size:
            raise ConfigError(
                f"num_samples={num_samples!r} must be a whole number, and at least one micro-batch of "
                f"{micro_batch_size}; add data or lower micro_batch_size."
            )
        entry = BlendEntry(
            int(num_samples), label="the samples", block_starts=even_blocks(config.order, int(num_samples))
        )
        self._stream = Stream.of(config, [entry], module_dp_sizes)
        self._schedule = resume.start(self._stream, consumed_samples, warn=dp_rank == 0)
        self._arguments = (num_samples, micro_batch_size, module_dp_sizes, dp_size, dp_rank, order)
        self._size = config.micro_batch_size
        self._slots = np.array(share(self._size, dp_size, dp_rank))
        self._position = consumed_samples  # a bare int, since it moves with every batch

    def __len__(self) -> int:
        """The micro-batches that a new iteration would yield."""
        return len(self._synced())

    def __iter__(self) -> Iterator[list[int]]:
        """The rest of the current epoch."""
        self._synced().check_not_spent()
        return _Epoch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        """Never needed: does nothing for the current epoch, and seeks to any other."""
        self._synced().set_epoch(epoch)
        self._position = self._schedule.consumed

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches yielded so far, as plain JSON that is valid under any other DP sizes."""
        return resume.save(self._synced(), _IDENTITY).to_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], *, accept_changes: bool = False, restart_if_changed: bool = False
    ) -> None:
        """Continue a state's stream. Another stream's state is refused, unless an option says what to do."""
        request = resume.Request(accept_changes, restart_if_changed)
        self._schedule = resume.restore(self._stream, upgrade(state), _IDENTITY, request)
        self._position = self._schedule.consumed

    def _synced(self) -> Schedule:
        self._schedule.place = Place(Cursor(self._position, self._position), totals=((self._position,), (0,)))
        return self._schedule

    def _rest_of_epoch(self, epoch: int) -> Iterator[list[int]]:
        while self._synced().epoch == epoch and (left := len(self._schedule)):
            position, blend = self._position, self._schedule.slots.blend
            count = min(left, max(1, _CHUNK // len(self._slots)))
            starts = position + self._size * np.arange(count)
            for batch in blend.ids((starts[:, None] + self._slots).ravel()).reshape(count, -1).tolist():
                self._position = position = position + self._size
                yield batch
                if self._position != position or self._schedule.slots.blend is not blend:
                    break  # moved by a seek, a restore or another iterator


class _Epoch:
    """One iteration. It has a state of its own, or `StatefulDataLoader` would prefetch from the next epoch
    while it restores a finished one, and then throw those batches away."""

    def __init__(self, sampler: CanonicalGroupBatchSampler) -> None:
        self._sampler = sampler
        self.load_state_dict({"epoch": sampler._synced().epoch})

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> list[int]:
        return next(self._batches)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._epoch, self._batches = state["epoch"], self._sampler._rest_of_epoch(state["epoch"])


def _check_ranks(module_dp_sizes: Sequence[int], dp_size: int, dp_rank: int) -> None:
    if not len(module_dp_sizes) or not all(isinstance(dp, int | np.integer) and dp > 0 for dp in module_dp_sizes):
        raise ConfigError(f"module_dp_sizes={module_dp_sizes!r} must be positive whole numbers, as in (2, 3).")
    if dp_size not in module_dp_sizes:
        raise ConfigError(
            f"dp_size={dp_size!r} is not among module_dp_sizes={module_dp_sizes!r}; list every module's size."
        )
    if dp_rank not in range(dp_size):
        raise ConfigError(
            f"dp_rank={dp_rank!r} must be from 0 to {dp_size - 1}; pass the rank within the module's DP group."
        )
