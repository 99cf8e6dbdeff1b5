"""A `File` as a Python file object, for libraries that want one."""

import io
from typing import Any

from .files import File, FilePart

_LEAST_AHEAD, _MOST_AHEAD = 128 << 10, 8 << 20


class _RawStream(io.RawIOBase):
    def __init__(self, file: File | FilePart) -> None:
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


def open_stream(file: File | FilePart, buffer_size: int = 0) -> Any:
    raw = _RawStream(file)
    return io.BufferedReader(raw, buffer_size) if buffer_size else raw
