"""Adds files to the package for the length of a test, as a contributor would for good."""

import contextlib
import importlib
import sys
from pathlib import Path

import pytest

from mimo_loader.common import discover
from mimo_loader.media import modalities
from mimo_loader.storage.locate import formats


@contextlib.contextmanager
def plugged_in(sources, folder):
    """Each source starts with a comment that gives its path."""
    added = []
    with pytest.MonkeyPatch.context() as patch:
        for source in sources:
            path = Path(source.splitlines()[0].removeprefix("# "))
            package = importlib.import_module(".".join(path.parent.parts))
            (folder / path.parent).mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(source)
            patch.setattr(package, "__path__", [*package.__path__, str(folder / path.parent)])
            added.append(f"{package.__name__}.{path.stem}")
        _forget()
        try:
            yield
        finally:
            _forget()
            for name in added:
                sys.modules.pop(name, None)


def _forget():
    discover.cache_clear()
    formats.cache_clear()
    modalities.cache_clear()
