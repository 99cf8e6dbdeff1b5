"""Ranged reads of local files and fsspec URLs, with retries."""

import contextlib
import errno
import functools
import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from ..common.hashing import digest
from ..config.secrets import Secret, bare, hide, login_of, reveal, scrub
from ..errors import ConfigError, DataError, MimoLoaderError
from .shared_listing import shared_answers
from .stores import at_newest_commit, read_hub_range, read_s3_range, repository_of

T = TypeVar("T")
_WAITS = (0.1, 0.4, 1.5, 3, 5, 5, 5, 10, 10, 10, 10)  # between tries; a minute in all, for a server to restart
_REQUEST_TIMEOUT = 120
_HOST = re.compile(r"\w+://[^/]*")
_NOT_THERE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_LISTED_VERSIONS = ("ETag", "generation", "blob_id")  # which S3, GCS and the hub list as they give them for one file
_LEAST_AHEAD, _MOST_AHEAD = 128 << 10, 8 << 20


class MissingFile(DataError):
    """A file that is not there, which may be so on this machine only."""


def _missing(url: str) -> MissingFile:
    return MissingFile(f"There is no file {url}; check the path.")


class Stamp(NamedTuple):
    """By which a file is known to be the same without reading it."""

    size: int
    version: str  # a time or an ETag; empty if a server tells neither
    changed: str = ""  # the ctime, which unlike the mtime cannot be set back
    inode: int = 0  # tells apart the targets of a link

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, str(status.st_mtime_ns), str(status.st_ctime_ns), status.st_ino)


def for_each(action: Callable[[Any], T], items: Sequence[Any], remote: bool) -> list[T]:
    """Remote ones are waited for together, in batches so that an error ends it soon."""
    if not remote:
        return list(map(action, items))
    with ThreadPoolExecutor(16) as pool:
        batches = (items[at : at + 1024] for at in range(0, len(items), 1024))
        return [result for batch in batches for result in pool.map(action, batch)]


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def host_of(url: str) -> str:
    """With its scheme, or empty for a local path."""
    found = _HOST.match(url)
    return found[0] if found else ""


def _root_of(url: str) -> str:
    return repository_of(url) or host_of(url)


def _version_in(info: Mapping[str, Any]) -> str:
    marks = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "LastModified", "mtime", "created")
    return next((str(info[mark]) for mark in marks if info.get(mark)), "")


class Storage:
    """How one dataset's files are reached. Holds no descriptor, so any number of files may be in use.

    URLs are passed around bare. `roots` has what the start of one stands for in a request: a host with its login, or a
    hub repository at a commit.
    """

    def __init__(self, options: Mapping[str, Any] | None, on_read: Callable[[int], None], timeout: float) -> None:
        """`timeout` bounds each operation, with all its tries."""
        self.options, self.on_read, self.timeout = dict(options or {}), on_read, timeout
        self.roots: dict[str, str] = {}
        self._answers: dict[str, Any] | None = None

    @contextlib.contextmanager
    def shared_by_ranks(self, subject: object) -> Iterator[None]:
        """Meanwhile, listings, stamps and commits are asked for once among all ranks with the same `subject`."""
        with shared_answers([subject, reveal(self.options, "storage_options")], self.timeout) as self._answers:
            yield
        self._answers = None

    def once(self, question: str, url: str, ask: Callable[[], Any]) -> Any:
        """What `ask` gives, or gave within `shared_by_ranks`."""
        if self._answers is None:
            return ask()
        key = f"{question} {digest(reveal(url)) if isinstance(url, Secret) else url}"
        if key not in self._answers:
            try:
                self._answers[key] = ask()
            except MissingFile:
                self._answers[key] = None
        if self._answers[key] is None:
            raise _missing(url)
        return self._answers[key]

    def add_root(self, url: str) -> None:
        """From now on, URLs that start as this one does get its login, and the commit that its branch is at now."""
        if (repository := repository_of(url)) and repository not in self.roots:
            filesystem = self._open(repository)[0]
            newest = functools.partial(self.retry, url, lambda: at_newest_commit(filesystem, repository))
            self.roots[repository] = self.once("commit", url, newest)
        elif (login := login_of(reveal(url))) and (host := host_of(bare(url))):
            self.roots[host] = hide(host.replace("://", f"://{login}"))

    def call(self, url: str, method: str, **arguments: Any) -> Any:
        """Call a method of the URL's fsspec file system, with a timeout and retries."""
        filesystem, path = self._open(url)
        if filesystem.async_impl:
            arguments["timeout"] = min(_REQUEST_TIMEOUT, self.timeout)
        if method == "info" and url.startswith("hf://buckets/"):  # which have no commits, and whose listing is cached
            arguments["refresh"] = True
        return self.retry(url, lambda: getattr(filesystem, method)(path, **arguments))

    def stamp(self, url: str) -> Stamp:
        return Stamp(*self.once("stamp", url, lambda: self._stamp(url)))

    def _stamp(self, url: str) -> Stamp:
        if not is_remote(url):
            return Stamp.of(self.retry(url, lambda: os.stat(url)))
        info = self.call(url, "info")
        if info.get("size") is None:
            raise DataError(f"The server of {bare(url)} does not tell its size; copy the file to a disk.")
        return Stamp(info["size"], _version_in(info))

    def list_files(self, url: str, method: str, is_wanted: Callable[[str], object] = bool) -> list[str]:
        """What `find` or `glob` gives, sorted."""
        names = self.once(method, url, lambda: self._list_files(url, method, is_wanted))
        return list(map(hide, names)) if is_remote(url) else names

    def _list_files(self, url: str, method: str, is_wanted: Callable[[str], object]) -> list[str]:
        if not is_remote(url):
            return sorted(filter(is_wanted, self.call(url, method)))
        root, whole, names = _root_of(url), self._open(url)[0].unstrip_protocol, []
        for path, info in self.call(url, method, detail=True).items():
            name = whole(path).replace(reveal(self.roots.get(root, root)), root, 1)
            if not is_wanted(hide(name)):
                continue
            names.append(name)
            if info.get("size") is not None and any(map(info.get, _LISTED_VERSIONS)):
                self.once("stamp", hide(name), functools.partial(Stamp, info["size"], _version_in(info)))
        return sorted(names)

    def read_range(self, url: str, start: int, stop: int) -> tuple[bytes, dict[str, Any]]:
        """Also what the response tells of the whole file, as `info` would. HTTP and S3 tell its size and version."""
        from fsspec.asyn import sync

        from .http import RangedHttp

        filesystem, path = self._open(url)
        if isinstance(filesystem, RangedHttp):
            read = filesystem.read_range
        elif "s3a" in filesystem.protocol:
            read = functools.partial(read_s3_range, filesystem)
        elif url.startswith("hf://"):
            return self.retry(url, lambda: read_hub_range(filesystem, path, start, stop)), {}
        else:
            return self.call(url, "cat_file", start=start, end=stop), {}
        timeout = min(_REQUEST_TIMEOUT, self.timeout)
        return self.retry(url, lambda: sync(filesystem.loop, read, path, start, stop, timeout=timeout))

    def _open(self, url: str) -> tuple[Any, str]:
        """The file system, and the path that it is asked for."""
        import fsspec

        options = {"use_listings_cache": False, **reveal(self.options, "storage_options")} if is_remote(url) else {}
        root = _root_of(url)
        address = reveal(url).replace(root, reveal(self.roots.get(root, root)), 1)
        login = login_of(address)  # in which these marks would end the host
        address = address.replace(login, re.sub(r"[/?#\[\]]", lambda mark: quote(mark[0], ""), login), 1)
        try:
            if url.startswith(("http://", "https://")):
                from .http import RangedHttp

                return RangedHttp(**options), address
            return fsspec.core.url_to_fs(address, **options)
        except (ImportError, ValueError, TypeError) as error:
            raise ConfigError(
                f"Cannot open {url}: {self._scrub(error, url)}. Check the URL and storage_options; "
                "s3:// needs the package s3fs, and gs:// needs gcsfs."
            ) from None

    def _scrub(self, error: Exception, url: str) -> str:
        return scrub(error, url, self.options, self.roots)

    def retry(self, url: str, action: Callable[[], T]) -> T:
        waits, deadline = iter(_WAITS), time.monotonic() + self.timeout
        while True:
            try:
                return action()
            except MimoLoaderError:
                raise
            except Exception as error:  # network libraries raise many kinds that are no OSError
                if isinstance(error, _NOT_THERE) or getattr(error, "errno", None) == errno.ENAMETOOLONG:
                    raise _missing(url) from None
                if not isinstance(error, OSError) and not is_remote(url):  # such as from a signal's handler
                    raise
                wait = None if isinstance(error, PermissionError) else next(waits, None)
                if wait is None or time.monotonic() + wait > deadline:
                    reason = (
                        self._scrub(error, url) or f"no answer in time (WorkerConfig's timeout is {self.timeout:g} s)"
                    )
                    raise DataError(
                        f"Cannot read {url}: {type(error).__name__}: {reason}. "
                        "Check the storage and the access to it, then resume."
                    ) from None
            time.sleep(wait)


class File:
    """One file as it was when opened. Reading it after a change is an error."""

    # Asked with the file as it is now, if just its ctime or inode is another: as after chmod, or a disguised rewrite.
    has_same_rows: "Callable[[File], bool] | None" = None

    def __init__(self, url: str, storage: Storage, stamp: Stamp | None = None, shown_as: "File | None" = None) -> None:
        self.url, self.storage, self.remote = hide(url), storage, is_remote(url)
        self.name: str = shown_as.name if shown_as else bare(self.url)
        self.folder: str = shown_as.folder if shown_as else self.name.rpartition("/")[0]
        self.stamp = self._accepted = stamp or storage.stamp(self.url)
        self.size = self.stamp.size
        # Two URLs may differ in their queries alone. Those with an ETag need none, so a new signature changes nothing.
        has_etag = not self.remote or self.stamp.version.endswith('"')
        query = reveal(self.url).partition("?")[2] if isinstance(self.url, Secret) and not has_etag else ""
        self.key: str = shown_as.key if shown_as else self.name + (query and digest(query))

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if self.remote:
            data = self._read_remote(start, stop)
        else:
            data = self.storage.retry(self.url, lambda: self._read_local(start, stop))
        if len(data) != stop - start:
            raise DataError(
                f"{self.name} gave {len(data):,} bytes for a range of {stop - start:,}; its server must "
                "support ranged reads. Copy the file to a disk or an object store."
            )
        self.storage.on_read(len(data))
        return data

    def check_unchanged(self) -> None:
        self._check_unchanged(self.storage.stamp(self.url))

    def chunks(self, start: int = 0, size: int = 8 << 20) -> Iterator[bytes]:
        return (self.read(offset, offset + size) for offset in range(start, self.size, size))

    def _read_remote(self, start: int, stop: int) -> bytes:
        stamp = None
        try:
            data, info = self.storage.read_range(self.url, start, stop)
            if info.get("size") is not None and _version_in(info):
                stamp = Stamp(info["size"], _version_in(info))
            elif repository_of(self.url) in self.storage.roots:  # a commit cannot change
                stamp = self.stamp
        finally:  # from the response, or else asked for after it, so that no byte of a newer file gets through
            self._check_unchanged(stamp or self.storage.stamp(self.url))
        return data

    def _read_local(self, start: int, stop: int) -> bytes:
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, stop - start, start)
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        self._check_unchanged(Stamp.of(status))
        return data

    def _check_unchanged(self, stamp: Stamp) -> None:
        if stamp == self._accepted:
            return
        if stamp[:2] != self.stamp[:2]:
            change = f"size and version {self.stamp[:2]}, now {stamp[:2]}"
        elif self.remote or not self.has_same_rows or self.has_same_rows(File(self.url, self.storage, stamp)):
            self._accepted = stamp
            return
        else:
            change = "it has other rows, with the same size and time"
        raise DataError(
            f"{self.name} changed during the run ({change}). Data must stay fixed while it is read; restore the file, "
            "or start the job again, with accept_changes if it resumes."
        )


class FileRange:
    """A stretch of a file, such as a member of an archive, that is read only when it is asked for."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self.start, self.size, self.remote = file, start, size, file.remote

    def read(self, start: int, stop: int) -> bytes:
        return self.file.read(self.start + start, self.start + min(stop, self.size))


class _RawStream(io.RawIOBase):
    def __init__(self, file: File | FileRange) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._position, self._file.size if size < 0 else self._position + size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class ReadAhead(_RawStream):
    """For a remote file that is read with jumps: requests are small after each, and grow while reading goes on."""

    _start, _held = 0, b""

    def read(self, size: int = -1) -> bytes:
        offset = self._position - self._start
        if not 0 <= offset < len(self._held):
            length = min(2 * offset, _MOST_AHEAD) if offset == len(self._held) else 0
            self._held = self._file.read(self._position, self._position + max(length, _LEAST_AHEAD))
            self._start, offset = self._position, 0
        data = self._held[offset : None if size < 0 else offset + size]
        self._position += len(data)
        return data


def open_stream(file: File | FileRange, buffer_size: int = 0) -> Any:
    """As a Python file object, for libraries that want one."""
    raw = _RawStream(file)
    return io.BufferedReader(raw, buffer_size) if buffer_size else raw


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
