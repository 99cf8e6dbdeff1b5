"""Settings: frozen, checked when made, and read from or written to YAML."""

from .options import (  # noqa: F401
    DatasetConfig,
    LoaderConfig,
    OrderConfig,
    WorkerConfig,
    datasets_of,
    family_settings,
    global_batch_size,
    has_holdout,
    keeps_lanes,
    micro_batches,
    order_kind,
    packs_in_lanes,
    users_functions,
    uses_index,
    weight_at,
)
