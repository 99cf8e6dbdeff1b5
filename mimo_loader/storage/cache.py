"""What is derived from a data file once and then kept on disk: row tables, unpacked copies and lists of rows.

Each has a seal beside it, with its size, time and checksum. One whose seal is absent or does not fit is made again.
"""

import contextlib
import itertools
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from ..common.atomic import atomic_write
from ..common.hashing import digest, digest_bytes, digest_file
from ..errors import ConfigError, DataError
from .files import File

_VERSION = 3  # raise it if a derived file would change. Other versions' files stay, since a job may be reading them
KeepRanges = Callable[[Iterable[tuple[int, int]]], None]


class Cache:
    def __init__(self, folder: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mimo-loader"
        self.folder = Path(folder or os.environ.get("MIMO_LOADER_CACHE") or home).expanduser().absolute()

    def derived(self, file: File, kind: str, write: Callable[[BinaryIO], object], *, bulky: bool = False) -> Path:
        """The file that `write` makes from `file`."""
        return self.kept(kind, digest(_VERSION, file.key, file.stamp), write, bulky=bulky)

    def rewritten(self, file: File, kind: str, write: Callable[[BinaryIO], object]) -> File:
        """A copy in another encoding, which is read in the file's place and under its name."""
        return File(str(self.derived(file, kind, write, bulky=True)), file.storage, shown_as=file)

    def remembered(self, kind: str, key: object, find: Callable[[], Any]) -> Any:
        """What `find` gives, as JSON."""
        path = self.kept(kind, digest(_VERSION, key), lambda out: out.write(json.dumps(find()).encode()))
        return json.loads(path.read_bytes())

    def table(
        self, kind: str, key: str, lacking: Callable[[dict[str, Any]], Any], make: Callable[[Any], dict[str, Any]]
    ) -> dict[str, Any]:
        """Entries that gather over many starts. One rank adds those that `make` gives for what is `lacking`."""
        path = self.folder / kind / digest(_VERSION, key)
        if not lacking(table := _read_table(path)):
            return table
        with self.lock(path):
            if wanted := lacking(table := _read_table(path)):
                table |= make(wanted)
                with atomic_write(path) as out:
                    data = json.dumps(table).encode()
                    out.write(digest_bytes(data).encode() + b" " + data)
        return table

    def kept(
        self, kind: str, key: str, write: Callable[[BinaryIO], object], *, bulky: bool = False, anew: bool = False
    ) -> Path:
        """The file that `write` makes. However many ranks ask at once, one writes it.

        A `bulky` one is as large as the data, so it is read through only if its size or time has changed.
        """
        path = self.folder / kind / key
        seal = path.with_suffix(".seal")
        if anew:
            seal.unlink(missing_ok=True)
        if _is_sealed(path, seal, _size_and_time if bulky else digest_file):
            return path
        with self.lock(path):
            if _is_sealed(path, seal, _size_and_time if bulky else digest_file):
                return path
            if not _is_sealed(path, seal, digest_file):
                with atomic_write(path) as out:
                    write(out)
            with atomic_write(seal) as out:
                out.write(f"{_size_and_time(path)} {digest_file(path)}".encode())
        return path

    @contextlib.contextmanager
    def lock(self, path: Path) -> Iterator[None]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                yield
        except OSError as error:
            if error.errno is None:  # a library's word for damaged data
                raise
            raise ConfigError(
                f"Cannot write to the cache {self.folder}: {error}. Set cache_dir, or the variable "
                "MIMO_LOADER_CACHE, to a folder that is writable and has room."
            ) from error


def _is_sealed(path: Path, seal: Path, mark: Callable[[Path], str]) -> bool:
    try:
        marks = seal.read_bytes().split()
        return mark(path).encode() in marks
    except OSError:  # making it again either mends that, or says what is wrong with the cache
        return False


def _read_table(path: Path) -> dict[str, Any]:
    """It is replaced while others read it, so its seal is inside it."""
    try:
        seal, _, data = path.read_bytes().partition(b" ")
    except OSError:  # as in `_is_sealed`
        return {}
    return json.loads(data) if digest_bytes(data).encode() == seal else {}


def _size_and_time(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}@{status.st_mtime_ns}"


class RowTable:
    """Each row's byte range in a data file, and then the rows' digest. It stays on disk, and holds no descriptor."""

    _ENTRY = struct.Struct("<QQ")  # as long as the digest

    def __init__(self, cache: Cache, file: File, kind: str, find_rows: Callable[[KeepRanges], str]) -> None:
        def write(out: BinaryIO) -> None:
            out.write(find_rows(lambda ranges: out.writelines(itertools.starmap(self._ENTRY.pack, ranges))).encode())

        self._path, self._retry = str(cache.derived(file, kind, write)), file.storage.retry
        with open(self._path, "rb") as table:
            self.rows = table.seek(-self._ENTRY.size, os.SEEK_END) // self._ENTRY.size
            self.digest = table.read().decode()

    def ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        size = (stop - start) * self._ENTRY.size

        def read() -> bytes:
            try:
                descriptor = os.open(self._path, os.O_RDONLY)
            except FileNotFoundError:
                raise self._damaged() from None
            try:
                return os.pread(descriptor, size, start * self._ENTRY.size)
            finally:
                os.close(descriptor)

        data = self._retry(self._path, read)
        ranges = list(self._ENTRY.iter_unpack(data)) if len(data) == size else []
        if not ranges or (0, 0) in ranges:  # no row is empty
            raise self._damaged()
        return ranges

    def _damaged(self) -> DataError:
        return DataError(f"The cache file {self._path} was removed or damaged during the run; resume, which mends it.")
