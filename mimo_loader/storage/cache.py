"""What is derived from a data file once and then kept on disk: row tables and unpacked copies."""

import itertools
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from ..common.atomic import atomic_write
from ..common.hashing import digest
from ..errors import ConfigError
from .files import File

_VERSION = 1


class Cache:
    def __init__(self, folder: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mimo-loader"
        self.folder = Path(folder or os.environ.get("MIMO_LOADER_CACHE") or home).expanduser().absolute()

    def derived(self, file: File, kind: str, write: Callable[[BinaryIO], object]) -> Path:
        """The file that `write` makes from `file`. However many ranks ask at once, one writes it."""
        path = self.folder / kind / digest(_VERSION, file.name, file.stamp)
        if not path.exists():
            with self.lock(path):
                if not path.exists():
                    with atomic_write(path) as out:
                        write(out)
        return path

    @contextmanager
    def lock(self, path: Path) -> Iterator[None]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                yield
        except OSError as error:
            raise ConfigError(
                f"Cannot write to the cache {self.folder}: {error}. Set cache_dir, or the variable "
                "MIMO_LOADER_CACHE, to a folder that is writable and has room."
            ) from error


class RowTable:
    """Each row's byte range in a data file. It stays on disk, and holds no descriptor."""

    _ENTRY = struct.Struct("<QQ")

    def __init__(self, cache: Cache, file: File, kind: str, scan: Callable[[], Iterable[tuple[int, int]]]) -> None:
        def write(out: BinaryIO) -> None:
            out.writelines(itertools.starmap(self._ENTRY.pack, scan()))

        self._path = str(cache.derived(file, kind, write))
        self._retry = file.storage.retry
        self.rows = os.stat(self._path).st_size // self._ENTRY.size

    def ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        def read() -> bytes:
            with open(self._path, "rb", buffering=0) as table:
                return os.pread(table.fileno(), (stop - start) * self._ENTRY.size, start * self._ENTRY.size)

        return list(self._ENTRY.iter_unpack(self._retry(self._path, read)))
