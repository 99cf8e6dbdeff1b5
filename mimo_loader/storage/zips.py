"""Files inside zip archives, read in place."""

import threading
import zipfile

import cachetools

from ..errors import DataError, MimoLoaderError
from .files import File
from .limits import check_bytes
from .stream import open_stream

_OPEN_ARCHIVES = 64  # whose directories stay in memory; none holds a descriptor


class Zips:
    """The archives of one dataset. Threads may share it."""

    def __init__(self) -> None:
        opened: cachetools.LRUCache[object, zipfile.ZipFile] = cachetools.LRUCache(_OPEN_ARCHIVES)
        self._open = cachetools.cached(opened, lambda f: (f.url, f.stamp), condition=threading.Condition())(_open)

    def read(self, file: File, name: str) -> bytes | None:
        """A member's content, or None if the archive has none of that name."""
        try:
            archive = self._open(file)
            try:
                member = archive.getinfo(name)
            except KeyError:
                return None
            check_bytes(member.file_size, f"{name} in {file.name}")
            return archive.read(member)
        except (MimoLoaderError, MemoryError):
            raise
        except Exception as error:  # each codec has its own kinds
            raise DataError(f"Cannot read {name} from {file.name}: {error}. Replace the archive.") from error


def _open(file: File) -> zipfile.ZipFile:
    return zipfile.ZipFile(open_stream(file))
