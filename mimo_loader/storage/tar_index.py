"""A tar whose rows are found by the `.idx` file that `energon prepare` leaves beside it, and not by a scan.

That file holds each row's offset and then the end's, as uint64. It may be stale, so a few rows are checked at the
start, and each row when it is read.
"""

import functools
import itertools
import logging
import tarfile
from collections.abc import Collection

import numpy as np
import xxhash

from ..common import spread
from ..errors import DataError, EveryRankFault
from .cache import Cache, KeepRanges
from .digests import MEDIA_SUFFIXES
from .files import File, MissingFile
from .formats.webdataset import DamagedTar, TarShard
from .shard import Block, Members

logger = logging.getLogger("mimo_loader")
_SAMPLED_ROWS = 8
_LONGEST_END = 1 << 20  # of zeros behind the last row


class IndexedTarShard(TarShard):
    def __init__(self, file: File, cache: Cache, prepared: str) -> None:
        """`prepared` changes when the folder is prepared again."""
        super().__init__(file, cache, kind=f"rows-idx-{prepared}")

    def find_rows(self, keep: KeepRanges) -> str:
        try:
            offsets = self._offsets()
            ranges = list(itertools.pairwise(offsets.tolist()))
            digest = self._digest(offsets, [self.row_at(*ranges[n]) for n in spread(len(ranges), _SAMPLED_ROWS)])
        except (MissingFile, EveryRankFault) as error:  # such as a link, which Energon passes over
            logger.info("%s is scanned, since its .idx file cannot be used: %s", self.name, error)
        except DamagedTar as error:
            logger.warning("%s.idx does not fit its tar, which is scanned instead (%s).", self.name, error.reason)
        else:
            keep(ranges)
            return digest
        return super().find_rows(keep)

    def _offsets(self) -> np.ndarray:
        index = File(f"{self.name}.idx", self.file.storage)
        fits = index.size % 8 == 0 and 16 <= index.size <= self.size // 32
        offsets = np.frombuffer(index.read(0, index.size) if fits else b"", "<u8")
        if not fits or (offsets[1:] <= offsets[:-1]).any() or (offsets % tarfile.BLOCKSIZE).any():
            raise DamagedTar(self.name, "it holds no rising offsets of headers")
        first, end = int(offsets[0]), int(offsets[-1])
        if not 0 < self.size - end <= _LONGEST_END or self.file.read(end, self.size).strip(b"\0"):
            raise DamagedTar(self.name, "the tar does not end with its last row")
        if first and self.row_at(0, first):
            raise DamagedTar(self.name, "the tar has files before its first row")
        return offsets

    def _digest(self, offsets: np.ndarray, rows: list[Members]) -> str:
        """Frozen, as all in `digests`. The store's version stands for the rows that are not read.

        A local one is the time in whole seconds, which is all that some file systems keep of a copy's.
        """
        version = self.file.stamp.version if self.file.remote else self.file.stamp.version[:-9]
        hashed = xxhash.xxh3_64(f"{version}\0".encode() + offsets.tobytes())
        for row in rows:
            texts = [member for member in row if not member.name.lower().endswith(MEDIA_SUFFIXES)]
            if len(_keys(row)) != 1 or not texts:  # as where a row's files are not next to each other
                raise DamagedTar(self.name, f"{[member.name for member in row[:4]]} are not one whole row")
            hashed.update(ascii([(member.name, member.size) for member in row]).encode())
            hashed.update(b"".join(member.read(1 << 16) for member in texts))
        return hashed.hexdigest()

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        block = super().read(start, stop, omit)

        def members(number: int) -> Members:
            if start <= number < stop:
                return block.row(number - start)
            return self.row_at(*self.table.ranges(number, number + 1)[0])

        def checked(local: int) -> Members:
            number = start + local
            try:
                row = members(number)
                # One with other files than the first row may be a piece of a row, whose rest a neighbour has.
                is_usual = len(row) > 1 and [member.suffix for member in row] == self._usual_suffixes
                others = [] if is_usual else [n for n in (number - 1, number + 1) if 0 <= n < self.rows]
                if len(_keys(row)) != 1 or any(_keys(row) & _keys(members(other)) for other in others):
                    raise DamagedTar(self.name, f"{[member.name for member in row[:4]]} are not one whole row")
            except DamagedTar as error:
                raise DataError(
                    f"Row {number} of {self.name} is not where its .idx file says, or the tar is damaged "
                    f"({error.reason}). Run `energon prepare` again, or set the dataset's use_tar_idx=False."
                ) from None
            return row

        return Block(block.size, checked)

    @functools.cached_property
    def _usual_suffixes(self) -> list[str]:
        return [member.suffix for member in self.row_at(*self.table.ranges(0, 1)[0])]


def _keys(row: Members) -> set[tuple[str, str]]:
    return {(folder, name.partition(".")[0]) for folder, _, name in (member.name.rpartition("/") for member in row)}
