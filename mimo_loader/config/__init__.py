"""Settings: frozen, checked when made, and read from or written to YAML."""

from .options import DatasetConfig, LoaderConfig, OrderConfig, WorkerConfig

__all__ = ["DatasetConfig", "LoaderConfig", "OrderConfig", "WorkerConfig"]
