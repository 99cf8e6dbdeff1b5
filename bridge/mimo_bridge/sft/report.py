"""What a run shows: who reads what, each iteration's loss, and what the loading cost. Only rank 0 speaks."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mimo_loader import Batch, ConfigError, MimoLoader
from mimo_loader.cli.console import printable
from mimo_loader.cli.plan import picture
from mimo_loader.layout import LANGUAGE, leads

from ..encoders import encoder_inputs
from .options import TrainOptions
from .trainer import Loss, Update

_RECENT = 10  # iterations that the summary's rewards are taken over


class Report:
    """Every rank must make the same calls, because some of them gather."""

    def __init__(self, loader: MimoLoader, options: TrainOptions, first: int, last: int) -> None:
        self._loader, self._options, self._last = loader, options, last
        self._ids: list[list[int]] = []
        self._recent: deque[Loss] = deque(maxlen=_RECENT)
        self._board = _open_board(options.tensorboard_dir, first) if loader.role.rank == 0 else None
        if loader.layout.grid_size <= 24:
            size = loader.config.micro_batch_size
            self._say(f"\nWho reads what of each micro-batch of {size}:\n{picture(loader.layout)}\n")
        if first:
            self._say(f"Resumed after iteration {first}, at position {loader.consumed_samples}.")

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._ids.append(batch.sample_ids)
            yield batch

    def iteration(self, number: int, loss: Loss, update: Update) -> None:
        self._recent.append(loss)
        own, self._ids, role = self._ids, [], self._loader.role
        if self._options.log_file:
            by_rank = filter(None, self._gather(own if role.module == LANGUAGE and leads(role) else None))
            ids = [i for micro_batch in zip(*by_rank, strict=True) for share in micro_batch for i in share]
            self._log({"iteration": number, **loss.means, **update._asdict(), "sample_ids": ids})
        if self._options.tensorboard_dir:
            stats = {f"loader/{name}": value for name, value in self._stats().items()}
            self._plot(number, _curves(loss) | {"learning-rate": update.lr, "grad-norm": update.grad_norm, **stats})
        self._say(f"iteration {number:>{len(str(self._last))}}/{self._last}  loss {_in_words(loss)}")

    def skipped(self, number: int) -> None:
        self._log({"iteration": number, "skipped": True})
        self._say(f"iteration {number:>{len(str(self._last))}}/{self._last}  skipped")

    def validation(self, number: int, by_dataset: dict[str, Loss]) -> None:
        loss, blend = Loss.joined(list(by_dataset.values())), by_dataset if len(by_dataset) > 1 else {}
        record: dict[str, Any] = {f"validation_{name}": value for name, value in loss.means.items()}
        for name in loss.means if blend else ():
            record[f"validation_{name}_by_dataset"] = {label: own.means[name] for label, own in blend.items()}
        self._log({"iteration": number, **record})
        self._plot(number, {f"{name} validation": value for name, value in _curves(loss).items()})
        self._plot(number, {f"validation/{label}": own.mean for label, own in blend.items()})
        self._say(f"held-out loss after iteration {number}: {_in_words(loss)}")
        for label, own in blend.items():
            self._say(f"  {printable(label)}: {_in_words(own)}")

    def summary(self) -> None:
        stats, ranks = self._stats(), self._loader.layout.world_size
        self._say("")
        if self._recent and (recent := Loss.joined(self._recent)).others:
            self._say(f"Over the last {recent.weight:,.0f} pairs: loss {_in_words(recent)}")
        for name in (key.removesuffix("_decoded") for key in stats if key.endswith("_decoded")):
            if stats.get(name):
                self._say(
                    f"{name.capitalize()} decoded: {stats[f'{name}_decoded']:,}. Full reads on all {ranks} ranks would "
                    f"decode {stats[name] * ranks:,}."
                )
        if stats["skips"] or stats["truncated"] or stats["dropped"]:
            self._say("Samples skipped: {skips:,}. Truncated: {truncated:,}. Dropped: {dropped:,}.".format_map(stats))

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _stats(self) -> dict[str, Any]:
        return job_stats(self._loader, self._gather(self._loader.stats()))

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self._loader.layout.world_size
        dist.all_gather_object(values, value)
        return values

    def _plot(self, number: int, values: dict[str, float]) -> None:
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, number)

    def _log(self, record: dict[str, Any]) -> None:
        if (path := self._options.log_file) and self._loader.role.rank == 0:
            try:
                with Path(path).open("a") as out:
                    out.write(json.dumps(record) + "\n")
            except OSError as error:
                raise ConfigError(f"Cannot write {path}: {error.strerror}; choose another.") from error

    def _say(self, text: str) -> None:
        if self._loader.role.rank == 0:
            print(text, flush=True)


def _in_words(loss: Loss) -> str:
    return f"{loss.mean:.6f}" + "".join(f"  {name.replace('_', ' ')} {loss.means[name]:.3f}" for name in loss.others)


def _curves(loss: Loss) -> dict[str, float]:
    """Under TensorBoard's names, of which the loss has Megatron's."""
    return {"lm loss": loss.mean} | {name.replace("_", "-"): loss.means[name] for name in loss.others}


def job_stats(loader: MimoLoader, by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """All ranks' stats since the launch as one flat dict, in which each sample counts once."""
    layout, inputs = loader.layout, encoder_inputs(loader.config, loader.layout)
    modules = {modality: module for module, own in inputs.items() for modality in own.modalities}
    leaders: dict[str, list[dict[str, Any]]] = {name: [] for name in layout.modules}
    for rank, stats in enumerate(by_rank):
        for role in filter(leads, layout.roles(rank)):
            leaders[role.module].append(stats)

    def total(name: str, ranks: Sequence[dict[str, Any]]) -> Any:
        return sum(stats[name] for stats in ranks)

    text = leaders[LANGUAGE]
    counts = ("samples", "tokens", "supervised_tokens", "truncated", "dropped", *modules)
    job = {name: total(name, text) for name in counts}
    job |= {
        name: total(name, by_rank) for name in ("bytes_read", "worker_restarts", *(f"{m}_decoded" for m in modules))
    }
    # Every module sees a sample that is skipped, and only its own encoder sees media that cannot be decoded.
    job["skips"] = sum(sum(stats["skips"].values()) for stats in text)
    for name, module in modules.items():
        job["skips"] += total(f"{name}_blank", leaders[module]) - total(f"{name}_blank", text)
    job["token_fill"] = total("token_fill", text) / len(text)
    for name, ranks in leaders.items():
        job[f"waiting_seconds/{name}"] = max(stats["waiting_seconds"] for stats in ranks)
    if len(text[0]["datasets"]) > 1:
        for label in text[0]["datasets"]:
            job[f"samples/{label}"] = sum(stats["datasets"][label]["samples"] for stats in text)
    return job


def _open_board(folder: str | None, first: int) -> Any:
    if folder is None:
        return None
    from torch.utils.tensorboard import SummaryWriter

    try:  # what a killed run logged after its checkpoint is hidden
        return SummaryWriter(folder, purge_step=first + 1 if first else None)
    except OSError as error:
        raise ConfigError(f"Cannot write in {folder}: {error.strerror}; choose another --tensorboard-dir.") from error
