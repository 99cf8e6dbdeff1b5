"""Keeps a forked worker from sharing the trainer's open files, pipes and sockets.

Two processes that read through one descriptor move each other's offset, or get each other's replies.
"""

import contextlib
import os
import stat
import sys
from typing import NamedTuple


class Descriptor(NamedTuple):
    number: int
    status: os.stat_result
    offset: int


def open_descriptors() -> list[Descriptor]:
    """Called before the fork, since the trainer may move an offset right after it."""
    found = []
    for number in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError):  # it is closed by now, as the listing's own is
            status = os.fstat(number)
            offset = os.lseek(number, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
            found.append(Descriptor(number, status, offset))
    return [descriptor for descriptor in found if descriptor.number > 2]


def detach(descriptors: list[Descriptor], cut_connections: bool) -> None:
    """In the worker, each readable file gets an offset of its own, and pipes and sockets may be cut off.

    A program that the trainer writes to sees the end of its input only once no process holds that pipe.
    """
    for number, status, offset in descriptors:
        if not _is_still(number, status):
            continue
        if stat.S_ISREG(status.st_mode):
            _reopen(number, offset)
        elif cut_connections and (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
            _replace(number, _unusable())


def _is_still(number: int, status: os.stat_result) -> bool:
    """Another thread may have closed it before the fork."""
    try:
        return os.path.samestat(os.fstat(number), status)
    except OSError:
        return False


def _reopen(number: int, offset: int) -> None:
    import fcntl

    flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    if flags & os.O_ACCMODE == os.O_WRONLY:  # a log, whose writers must share the offset
        return
    try:
        own = os.open(f"/proc/self/fd/{number}", flags)
        os.lseek(own, offset, os.SEEK_SET)
    except OSError:  # then reading it fails, which is better than reading from the wrong place
        own = _unusable()
    _replace(number, own)


def _unusable() -> int:
    """Every read and write fails on it. A closed number would be given to the next file that is opened."""
    return os.open(os.devnull, os.O_PATH)


def _replace(number: int, other: int) -> None:
    os.dup2(other, number, inheritable=False)
    os.close(other)
