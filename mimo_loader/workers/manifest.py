"""The trainer resolves its data once. Every worker outside its process opens that, and checks that it has.

Threads share the trainer's own pipeline, whose files check their versions on every read.
"""

import dataclasses
import os
import socket
from typing import Any, NamedTuple

from ..batch.pipeline import Pipeline
from ..config import LoaderConfig
from ..errors import WorkerError
from ..sources.catalog import Resolution
from ..sources.dataset import ShardVersion


class Manifest(NamedTuple):
    config: LoaderConfig  # its processor and cache do not depend on the working directory
    source: Any
    resolution: Resolution
    processor: str  # the digest of its settings
    functions: list[str]  # a digest for each dataset
    host: str
    fingerprints: list[str] | None  # for workers on other hosts, whose copies of the files have other times


def manifest_of(pipeline: Pipeline, *, for_other_hosts: bool = False) -> Manifest:
    config, catalog, processor = pipeline.config, pipeline.catalog, pipeline.config.processor
    if isinstance(processor, str):
        folder = os.path.join(catalog.resolution.here, os.path.expanduser(processor))
        processor = folder if os.path.isdir(folder) else processor
    config = dataclasses.replace(config, processor=processor, cache_dir=config.cache_dir and str(catalog.cache.folder))
    fingerprints = [dataset.fingerprint for dataset in catalog.datasets] if for_other_hosts else None
    settings, functions = pipeline.processor.settings, [dataset.functions for dataset in catalog.datasets]
    return Manifest(
        config, pipeline.source, catalog.resolution, settings, functions, socket.gethostname(), fingerprints
    )


def open_manifest(manifest: Manifest) -> Pipeline:
    """The worker's own pipeline, or an error if it could give other batches than the trainer's."""
    pipeline = Pipeline(manifest.config, manifest.source, manifest.resolution)
    fingerprints = manifest.fingerprints if manifest.host != socket.gethostname() else None
    for number, dataset in enumerate(pipeline.catalog.datasets):
        for found, expected in zip(
            dataset.resolved.versions, manifest.resolution.datasets[number].versions, strict=True
        ):
            may_be_a_copy = fingerprints and found._replace(mark="") == expected._replace(mark="")
            if found != expected and not may_be_a_copy:
                raise differs(f"data in {found.name}", _shown(found), _shown(expected))
        if dataset.functions != manifest.functions[number]:
            raise differs(f"function for {dataset.name}", dataset.functions, manifest.functions[number])
        if fingerprints and dataset.fingerprint != fingerprints[number]:
            raise differs(f"data in {dataset.name}", dataset.fingerprint, fingerprints[number])
    if pipeline.processor.settings != manifest.processor:
        raise differs("processor", pipeline.processor.settings, manifest.processor)
    return pipeline


def holds_copies(pipeline: Pipeline, manifest: Manifest) -> bool:
    """Whether its files only look like the trainer's. A shared file that has since been rewritten may do that too."""
    pairs = zip(pipeline.catalog.resolution.datasets, manifest.resolution.datasets, strict=True)
    return any(own.versions != theirs.versions for own, theirs in pairs)


def differs(name: str, found: object, expected: object) -> WorkerError:
    return WorkerError(
        f"A worker's {name} is {found}, and the trainer's is {expected}, so their batches could differ. Data, "
        "functions and processor must stay fixed during a run, and a service's nodes need the same packages and files."
    )


def _shown(version: ShardVersion) -> str:
    return f"{version.rows} rows ({version.size:,} bytes, version {version.mark})"
