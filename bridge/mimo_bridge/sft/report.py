"""What a run shows: who reads what, each iteration's loss, and what the loading cost. Only rank 0 speaks."""

import functools
import json
import operator
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mimo_loader import Batch, ConfigError, MimoLoader
from mimo_loader.cli.console import printable
from mimo_loader.cli.plan import picture
from mimo_loader.layout import LANGUAGE, encoders


class Report:
    """Every rank must make the same calls, because some of them gather."""

    def __init__(self, loader: MimoLoader, log_file: str | None, first: int, last: int) -> None:
        self._loader, self._log_file, self._last = loader, log_file, last
        self._ids: list[list[int]] = []
        role, layout = loader.role, loader.layout
        self._leads = role.module == LANGUAGE and role.tp_rank == role.cp_rank == role.pp_rank == 0
        if layout.grid_size <= 24:
            size = loader.config.micro_batch_size
            self._say(f"\nWho reads what of each micro-batch of {size}:\n{picture(layout)}\n")
        if first:
            self._say(f"Resumed after iteration {first}, at position {loader.consumed_samples}.")

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._ids.append(batch.sample_ids)
            yield batch

    def iteration(self, number: int, loss: float) -> None:
        own, self._ids = self._ids, []
        if self._log_file:
            by_rank = filter(None, self._gather(own if self._leads else None))
            ids = [i for micro_batch in zip(*by_rank, strict=True) for share in micro_batch for i in share]
            self._log({"iteration": number, "loss": loss, "sample_ids": ids})
        self._say(f"iteration {number:>{len(str(self._last))}}/{self._last}  loss {loss:.6f}")

    def skipped(self, number: int) -> None:
        self._log({"iteration": number, "skipped": True})
        self._say(f"iteration {number:>{len(str(self._last))}}/{self._last}  skipped")

    def validation(self, number: int, loss: float, by_dataset: dict[str, float]) -> None:
        parts = {"validation_loss_by_dataset": by_dataset} if len(by_dataset) > 1 else {}
        self._log({"iteration": number, "validation_loss": loss, **parts})
        self._say(f"held-out loss after iteration {number}: {loss:.6f}")
        for label, own in by_dataset.items() if parts else ():
            self._say(f"  {printable(label)}: {own:.6f}")

    def summary(self) -> None:
        layout, role = self._loader.layout, self._loader.role
        everyone = self._gather((role.module, role.tp_rank == 0, self._loader.stats()))
        first = encoders(layout)[0]
        counted = [stats for module, leads, stats in everyone if leads and module == first]
        self._say("")
        for name in (key.removesuffix("_decoded") for key in counted[0] if key.endswith("_decoded")):
            if items := sum(stats[name] for stats in counted):
                decoded = sum(stats[f"{name}_decoded"] for *_, stats in everyone)
                self._say(
                    f"{name.capitalize()} decoded: {decoded:,}. Full reads on all {layout.world_size} ranks would "
                    f"decode {items * layout.world_size:,}."
                )
        # A module alone knows of what it could not decode, and all know of the rest.
        by_module = [
            [stats["skips"] for module, leads, stats in everyone if leads and module == own] for own in encoders(layout)
        ]
        skipped = functools.reduce(operator.or_, (sum(map(Counter, own), Counter()) for own in by_module)).total()
        cut = sum(stats["truncated"] for stats in counted)
        if skipped or cut:
            self._say(f"Samples skipped: {skipped:,}. Samples truncated: {cut:,}.")

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self._loader.layout.world_size
        dist.all_gather_object(values, value)
        return values

    def _log(self, record: dict[str, Any]) -> None:
        if self._log_file and self._loader.role.rank == 0:
            try:
                with Path(self._log_file).open("a") as out:
                    out.write(json.dumps(record) + "\n")
            except OSError as error:
                raise ConfigError(f"Cannot write {self._log_file}: {error.strerror}; choose another.") from error

    def _say(self, text: str) -> None:
        if self._loader.role.rank == 0:
            print(text, flush=True)
