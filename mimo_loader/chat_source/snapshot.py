"""What the trainer has opened, so that a worker in another process opens just that, and compares."""

import dataclasses
import os
from typing import Any, NamedTuple, Self

from ..batch.sample import SampleReader
from ..common.hashing import digest
from ..config import LoaderConfig, WorkerConfig
from ..config.derived import datasets_of, users_functions
from ..config.secrets import reveal
from ..errors import WorkerError
from ..sources.dataset import Resolution, ShardVersion


class Snapshot(NamedTuple):
    config: LoaderConfig  # its processor and cache do not depend on the working directory
    rows: Any  # in memory
    digest: str | None  # of those, where a worker may find others: they may be a view of files
    resolution: Resolution
    processor: str  # the digest of its settings
    functions: list[str]  # a digest for each dataset

    @classmethod
    def of(cls, reader: SampleReader, rows: Any, *, for_other_hosts: bool = False) -> Self:
        config, catalog, processor = reader.config, reader.catalog, reader.config.processor
        if isinstance(processor, str):
            folder = os.path.join(catalog.resolution.here, os.path.expanduser(processor))
            processor = folder if os.path.isdir(folder) else processor
        cache_dir = config.cache_dir and str(catalog.cache.folder)
        first = catalog.datasets[0]
        may_differ = rows is not None and (for_other_hosts or first.stored.shards[0].version)
        return cls(
            config=dataclasses.replace(config, processor=processor, cache_dir=cache_dir),
            rows=rows,
            digest=first.parts[0].digest if may_differ else None,
            resolution=catalog.resolution,
            processor=reader.processor.settings,
            functions=[dataset.functions for dataset in catalog.datasets],
        )

    def check(self, reader: SampleReader) -> bool:
        """Refuse a worker's reader if it could give other batches than the trainer's.

        Tells whether its files only look like the trainer's. A shared file whose media were since rewritten does that.
        """
        is_copy = False
        for number, dataset in enumerate(reader.catalog.datasets):
            for found, wanted in zip(dataset.resolved.versions, self.resolution.datasets[number].versions, strict=True):
                if found != wanted:
                    if _shown(found) != _shown(wanted):
                        raise _differs(f"data in {found.name}", _shown(found), _shown(wanted))
                    is_copy = True
            if dataset.functions != self.functions[number]:
                raise _differs(f"function for {dataset.name}", dataset.functions, self.functions[number])
        if self.digest and (first := reader.catalog.datasets[0]).parts[0].digest != self.digest:
            raise _differs(f"digest of {first.name}", first.parts[0].digest, self.digest)
        if reader.processor.settings != self.processor:
            raise _differs("processor", reader.processor.settings, self.processor)
        return is_copy

    def key(self, reader: SampleReader) -> str | None:
        """Of all that shapes a batch, so that a restarted job finds its warm workers. None if it holds objects."""
        config = self.config
        if (
            not isinstance(config.processor, str)
            or any(map(callable, users_functions(config)))
            or self.rows is not None
        ):
            return None
        shaping = dataclasses.replace(config, workers=WorkerConfig(), device="cpu")
        # Jobs with other credentials must not share what a worker has opened.
        secrets = reveal([[own.path, own.image_root, own.storage_options] for own in datasets_of(config)])
        identities = [dataset.stored_identity() for dataset in reader.catalog.datasets]
        return digest(
            repr(shaping), secrets, repr(self.resolution.datasets), self.processor, self.functions, identities
        )


def _differs(name: str, found: object, expected: object) -> WorkerError:
    return WorkerError(
        f"A worker's {name} is {found}, and the trainer's is {expected}, so their batches could differ. Data, "
        "functions and processor must stay fixed during a run, and a service's nodes need the same packages and files."
    )


def _shown(version: ShardVersion) -> str:
    return f"{version.rows} rows ({version.stamp.size:,} bytes, digest {version.digest})"
