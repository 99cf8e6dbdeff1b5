"""Imported by the fork server, so that the ranks share one quiet copy of the heavy libraries."""

import importlib

from mimo_loader.cli.console import quieten

quieten()
for name in (f"{__package__}.train", "transformers.models.auto.processing_auto", "transformers.processing_utils"):
    importlib.import_module(name)
