"""What all ranks of a job must have alike, beside their samples."""

from collections.abc import Mapping
from typing import Any

from ..batch.pipeline import Pipeline
from ..layout import Layout
from ..plan.state_format import DatasetRecord

_SETTINGS = ("micro_batch_size", "seq_length", "packing", "balance", "reduced_jpeg")


def shared_claims(pipeline: Pipeline, layout: Layout, position: int, state: Mapping[str, Any] | None) -> dict[str, Any]:
    """By name. An evaluation loader has no `state`."""
    claims = {
        "position": position,
        "dataset": [dataset.fingerprint for dataset in pipeline.catalog.datasets],
        "processor": pipeline.processor.settings,
        "layout": layout,
        **{name: getattr(pipeline.config, name) for name in _SETTINGS},
        "keep_lanes": pipeline.config.order.keep_lanes,
    }
    if state is None:
        return claims
    # Nodes may have their media under other paths, which are part of a reading.
    datasets = [DatasetRecord(*record)._replace(reading=None) for record in state["datasets"]]
    shared = {name: state[name] for name in ("origin", "blend", "unfinished")}
    return state["stream"] | claims | shared | {"datasets": list(map(list, datasets))}
