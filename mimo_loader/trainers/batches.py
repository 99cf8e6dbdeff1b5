"""The loader as the frameworks want it: epochs of one fixed length, and a loss that they need only average."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from ..config import LoaderConfig
from ..config.derived import global_batch_size, micro_batches
from ..errors import ConfigError, StateError
from ..layout import unsplit_layout
from ..loader import Batch, MimoLoader
from ..loader.guard import sum_over_ranks
from ..loader.internals import Request, restore, source_of

CHECKPOINT_KEY = "mimo_loader"
_VERSION = 1


class WeightedBatch(Batch):
    """A batch that keeps its attributes when a framework rebuilds it as `type(batch)(items)`.

    Frameworks do that to cast its floats, which leaves `input_ids` as it is, so that tensor carries the attributes.
    """

    loss_weight: torch.Tensor  # torch.compile would specialise on a float's value
    num_pairs: int  # 0 for other data, and for a rank that has only a pair without loss

    def __init__(self, items: Any = (), /, **attributes: Any) -> None:
        super().__init__(items)
        input_ids = self.get("input_ids")
        vars(self).update(attributes or getattr(input_ids, "batch_attributes", {}))
        if input_ids is not None:
            input_ids.batch_attributes = vars(self)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return type(self)(super().to(device, non_blocking), **vars(self))


def weighted_loss(loss: torch.Tensor, batch: Any) -> torch.Tensor:
    """The mean loss of one rank's batch, weighted by its supervised tokens, or by its pairs if it has pairs.

    Averaged over ranks and accumulation steps, the results are the mean over all of those in the global batch.
    In evaluation a loss keeps its value. That of a batch without supervised tokens becomes 0, and not NaN.
    """
    if not hasattr(batch, "loss_weight"):
        raise ConfigError(
            f"weighted_loss got a {type(batch).__name__} without a loss_weight. Pass the batch as MimoTrainer or "
            "MimoDataModule served it; dict(batch) and {**batch} lose its counts, and batch.copy() keeps them."
        )
    return torch.where(batch.loss_weight > 0, loss, loss.nan_to_num()) * batch.loss_weight


def loss_terms(batch: Batch) -> int:
    """How many things its loss is a mean over."""
    return _pairs_in(batch) or batch.num_supervised_tokens


class TrainingBatches:
    """An iteration is one of the framework's epochs: as many global batches as the stream's first epoch has.

    It takes them from wherever the stream is, so the samples left over from one epoch open the next.
    """

    def __init__(self, config: LoaderConfig, ranks: int, rank: int, is_sharded: bool = False, tp: int = 1) -> None:
        self.loader = _open(config, ranks, rank, is_sharded, tp, evaluation=False)
        self.accumulation = accumulation_of(config)
        self._length = len(self.loader)
        self._waiting: deque[Batch] = deque()
        self.drawn = 0  # global batches, since the launch
        self._state_before: dict[str, Any] = {}

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self._length):
            if not self._waiting:
                self._draw()
            yield self._waiting.popleft()

    def saved(self, *, before_last: bool = False) -> dict[str, Any]:
        """For a checkpoint: the place after the last global batch that was drawn, or before it."""
        config, state = self.loader.config, self._state_before if before_last else self.loader.state_dict()
        sizes = {"micro_batch_size": config.micro_batch_size, "global_batch_size": global_batch_size(config)}
        return {"version": _VERSION, **sizes, "epoch_steps": self._length // self.accumulation, "state": state}

    def restore(self, saved: Mapping[str, Any] | None, accept_changes: bool = False) -> None:
        if saved is None:
            raise StateError(
                "The checkpoint has no loader state, so going on from it would repeat samples. Resume from one that "
                "was saved with this loader, or load only its weights and start a new run."
            )
        _check_version(saved)
        if (size := saved["global_batch_size"]) != global_batch_size(self.loader.config):
            raise StateError(
                f"The run's global batch size is {size}, and the config's {global_batch_size(self.loader.config)}, so "
                f"its epochs and its schedule would be miscounted. Set global_batch_size={size}; micro_batch_size may "
                "be any divisor that the ranks can share."
            )
        request = Request(
            accept_changes,
            how_to_accept="give MimoTrainer or MimoDataModule accept_changes=True",
            how_to_restart="load only the checkpoint's weights and start a new run",
        )
        restore(self.loader, saved["state"], request)
        self.keep_epoch_length(saved)

    def keep_epoch_length(self, saved: Mapping[str, Any]) -> None:
        """A run's end and its schedule are counted in epochs, so these stay as they were when it began."""
        _check_version(saved)
        self._length = saved["epoch_steps"] * self.accumulation

    def _draw(self) -> None:
        """A whole global batch, since its first loss needs the tokens of all. Every rank is here at the same step."""
        self._state_before, self.drawn = self.loader.state_dict(), self.drawn + 1
        batches, ranks = list(itertools.islice(self.loader.stream(), self.accumulation)), self.loader.layout.world_size
        self.loader.check_alignment()
        own = sum(map(loss_terms, batches))
        # TP peers count alike in the sum and in the number of ranks.
        mean = (sum_over_ranks(own) if ranks > 1 else own) / (ranks * self.accumulation)
        self._waiting.extend(_weighted(batch, loss_terms(batch) / (mean or 1)) for batch in batches)


class EvaluationBatches:
    """Every row once. Filler completes the last micro-batch, and has no supervised token."""

    def __init__(self, config: LoaderConfig, ranks: int, rank: int, is_sharded: bool = False, tp: int = 1) -> None:
        self.loader = _open(config, ranks, rank, is_sharded, tp, evaluation=True)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            self.loader.check_alignment()
            yield _weighted(batch, float(batch.num_supervised_tokens > 0))


def accumulation_of(config: LoaderConfig, given: int = 1, name: str = "") -> int:
    """The config decides. `given` is the framework's own setting, where 1 is its default."""
    check_config(config)
    steps = micro_batches(config)
    if given not in (1, steps):
        raise ConfigError(
            f"{name}={given}, but the loader's global batch is {steps} micro-batches. Leave it out, and set "
            f"global_batch_size={given * config.micro_batch_size} in the LoaderConfig."
        )
    return steps


def with_sharded_default(config: LoaderConfig, ranks_meet: bool) -> LoaderConfig:
    """Tells the balancer whether the framework's ranks meet at every micro-batch, unless the config says so."""
    return dataclasses.replace(config, sharded=ranks_meet) if config.sharded is None else config


def check_config(config: object) -> None:
    if not isinstance(config, LoaderConfig):
        raise ConfigError(
            f"The data is given as a {type(config).__name__}; pass a LoaderConfig that names its files. A "
            "datasets.Dataset in memory needs save_to_disk(folder) first, and that folder as the dataset's path."
        )


def _open(config: LoaderConfig, ranks: int, rank: int, is_sharded: bool, tp: int, evaluation: bool) -> MimoLoader:
    """Each `tp` neighbours among the ranks get the same batch."""
    check_config(config)
    unsplit = dataclasses.replace(config, batch_format="transformers")
    loader = MimoLoader(unsplit, unsplit_layout({"dp": ranks // tp, "tp": tp}, is_sharded), rank, evaluation=evaluation)
    source = source_of(loader)
    source.inputs = dataclasses.replace(source.inputs, drops_idle_pairs=True)
    return loader


def _weighted(batch: Batch, weight: float) -> WeightedBatch:
    loss_weight = torch.tensor(weight, dtype=torch.float32)
    return WeightedBatch(batch, **vars(batch), loss_weight=loss_weight, num_pairs=_pairs_in(batch))


def _pairs_in(batch: Batch) -> int:
    """With `drops_idle_pairs`, either all of its rows have a loss or none has."""
    return len(batch["input_ids"]) // 2 if "completion_mask" in batch and batch.num_supervised_tokens else 0


def _check_version(saved: Mapping[str, Any]) -> None:
    if saved.get("version") != _VERSION:
        raise StateError(
            f"The checkpoint's loader state has version {saved.get('version')!r}, and this release reads "
            f"{_VERSION}; upgrade mimo-loader to the release that wrote it."
        )
