"""Ranged reads of local files and fsspec URLs, with retries, and without credentials in any message."""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import ConfigError, DataError, MimoLoaderError

T = TypeVar("T")
_WAITS = (0.1, 0.4, 1.5, 3, 5, 5, 5, 10, 10, 10, 10)  # between tries; a minute in all, for a server to restart
_REQUEST_TIMEOUT = 120
_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=[^\s?])\?[\w.%-]+=[^\s'\"]*")
_SECRET_NAME = re.compile("key|secret|token|password|credential|authorization", re.IGNORECASE)


class MissingFile(DataError):
    """A file that is not there, which may be so on this machine only."""

    places: Sequence[str] = ()  # where it was looked for


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def redact(text: str) -> str:
    """Without the user, password and query of any URL."""
    return _SECRET_IN_URL.sub("", text)


class Storage:
    """How one dataset's files are reached. Holds no descriptor, so any number of files may be in use."""

    def __init__(self, options: Mapping[str, Any] | None, on_read: Callable[[int], None]) -> None:
        self.options, self.on_read = dict(options or {}), on_read

    def filesystem(self, url: str) -> tuple[Any, str]:
        import fsspec

        options = {"use_listings_cache": False, **self.options} if is_remote(url) else {}
        try:
            return fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError, TypeError) as error:
            raise ConfigError(
                f"Cannot open {redact(url)}: {self._scrub(error)}. Check the URL and storage_options; "
                "s3:// needs the package s3fs, and gs:// needs gcsfs."
            ) from None

    def call(self, url: str, method: str, **arguments: Any) -> Any:
        """Call a method of the URL's fsspec file system, with a timeout and retries."""
        filesystem, path = self.filesystem(url)
        if filesystem.async_impl:
            arguments["timeout"] = _REQUEST_TIMEOUT
        return self.retry(url, lambda: getattr(filesystem, method)(path, **arguments))

    def retry(self, url: str, action: Callable[[], T]) -> T:
        waits = iter(_WAITS)
        while True:
            try:
                return action()
            except MimoLoaderError:
                raise
            except Exception as error:  # network libraries raise many kinds that are no OSError
                code = getattr(error, "errno", None)
                # fsspec's HTTP reports a refused connection as a missing file that has a cause.
                cause = error.__cause__ if url.startswith("http") else None
                unreachable = cause is not None and getattr(cause, "status", 500) >= 429
                lasting = not unreachable and (isinstance(error, _LASTING) or code == errno.ENAMETOOLONG)
                if lasting and not isinstance(error, PermissionError):
                    raise MissingFile(f"There is no file {redact(url)}; check the path.") from None
                wait = None if lasting or getattr(error, "status", 0) in (401, 403) else next(waits, None)
                if wait is None:
                    raise DataError(
                        f"Cannot read {redact(url)}: {type(error).__name__}: {self._scrub(cause or error)}. "
                        "Check the storage and the access to it, then resume."
                    ) from None
            time.sleep(wait)

    def _scrub(self, error: BaseException) -> str:
        text = redact(str(error))
        for secret in (*_secrets(self.options), *_secrets(os.environ)):
            text = text.replace(secret, "...")
        return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            yield value


class File:
    """One file as it was when opened. Reading it after a change is an error."""

    def __init__(self, url: str, storage: Storage, shown_as: "File | None" = None) -> None:
        self.url, self.storage, self.remote = url, storage, is_remote(url)
        self.name: str = shown_as.name if shown_as else redact(url) if self.remote else url
        self.folder: str = shown_as.folder if shown_as else self._bare_url().rpartition("/")[0]
        self.stamp = self._stamp()
        self.size: int = self.stamp[0]

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if self.remote:
            try:
                data = self.storage.call(self.url, "cat_file", start=start, end=stop)
            finally:  # after the read, so that no byte of a newer file gets through
                self._check_unchanged(self._stamp())
        else:
            data = self.storage.retry(self.url, lambda: self._read_local(start, stop))
        if len(data) != stop - start:
            raise DataError(
                f"{self.name} gave {len(data):,} bytes for a range of {stop - start:,}; its server must "
                "support ranged reads. Copy the file to a disk or an object store."
            )
        self.storage.on_read(len(data))
        return data

    def chunks(self, start: int = 0, size: int = 8 << 20) -> Iterator[bytes]:
        return (self.read(offset, offset + size) for offset in range(start, self.size, size))

    def _bare_url(self) -> str:
        return self.url.partition("?")[0] if self.remote else self.url

    def _read_local(self, start: int, stop: int) -> bytes:
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, stop - start, start)
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        self._check_unchanged((status.st_size, str(status.st_mtime_ns)))
        return data

    def _stamp(self) -> tuple[int, str]:
        if not self.remote:
            status = self.storage.retry(self.url, lambda: os.stat(self.url))
            return status.st_size, str(status.st_mtime_ns)
        info = self.storage.call(self.url, "info")
        if info.get("size") is None:
            raise DataError(f"The server of {self.name} does not tell its size; copy the file to a disk.")
        marks = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "LastModified", "mtime", "created")
        return info["size"], next((str(info[mark]) for mark in marks if info.get(mark)), "")

    def _check_unchanged(self, stamp: tuple[int, str]) -> None:
        if stamp != self.stamp:
            raise DataError(
                f"{self.name} changed during the run (size and version {self.stamp}, now {stamp}). Data must "
                "stay fixed while it is read; restore the file, or start again."
            )


class FilePart:
    """A stretch of a file, such as a member of an archive, that is read only when it is asked for."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size

    def read(self, start: int, stop: int) -> bytes:
        return self.file.read(self.start + start, self.start + min(stop, self.size))


class ByteCount:
    """The bytes that have been read since they were last asked for."""

    def __init__(self) -> None:
        self._count, self._lock = 0, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._count += count

    def take(self) -> int:
        with self._lock:
            count, self._count = self._count, 0
        return count
