"""Finds the bytes behind whatever a row gives as one of its media."""

import base64
import binascii
import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..config import DatasetConfig
from ..config.secrets import hide
from ..errors import EveryRankFault, malformed
from ..storage.files import File, FileRange, MissingFile, Storage, is_remote
from ..storage.limits import check_bytes
from ..storage.unpack import Zips
from . import Modality, default_modality, modalities, modality_by_name, modality_in_base64
from .budget import NO_LIMITS, Limits

_IN_ZIP = re.compile(r"zip://(.+?)::(.+)")  # as `datasets` writes it
_NUMBERED = re.compile(r"(.*?)(\d+(?:\.\d+)?)(\D*)")  # a frame in a folder
_SUBFOLDER = "images"  # where relative paths are tried next


class MediaItem(NamedTuple):
    """One image or clip, as the row gives it: a path, bytes or an object in memory."""

    modality: str
    source: Any
    limits: Limits = NO_LIMITS  # those of its part and its row


@dataclasses.dataclass(frozen=True)
class Clip:
    source: Any  # an item as rows give them, or a list of frames
    start: float | None = None  # in seconds from the file's own start
    end: float | None = None
    rate: float | None = None  # of frames in a list or a folder, per second
    rate_key: str | None = None  # set where a part gives the rate by a name that beside a file could mean two things
    has_no_rate: bool = False  # of its own, so that `rate` is the dataset's `fps`

    @property
    def is_frames(self) -> bool:
        return isinstance(self.source, list | tuple) or getattr(self.source, "ndim", 0) == 4


class MissingMedia(MissingFile):
    """A file that a row names, and not one that holds rows."""

    cause = "missing file"  # as a `SampleFault` has one
    places: Sequence[str] = ()  # where it was looked for


class EncodedMedia:
    """An item in a file or in bytes, or else one that the row holds in memory (`decoded`)."""

    clip = Clip(None)  # its times and rate; where it is a list of frames, those are its `decoded`

    def __init__(self, name: str, content: File | FileRange | bytes = b"", decoded: Any = None) -> None:
        self.name, self.content, self.decoded = name, content, decoded
        self.size = len(content) if isinstance(content, bytes) else content.size
        self.version = (content.url, content.stamp) if isinstance(content, File) else None
        self.is_carried = False  # whether it is wanted as a part of another item, as a video's sound is

    def read(self, limit: int | None = None) -> bytes:
        """At least the first `limit` bytes, or all of them."""
        check_bytes(self.size, f"the file {self.name}")
        if isinstance(self.content, bytes):
            return self.content
        if limit is not None and limit < self.size:
            return self.content.read(0, limit)
        self.content = self.content.read(0, self.size)
        return self.content


class MediaFinder:
    def __init__(self, config: DatasetConfig, storage: Storage, here: str) -> None:
        """`here` is the trainer's working directory."""
        self._root, self._allow_remote, self._storage = config.image_root, config.allow_remote_images, storage
        self._here, self._zips, self._fps = here, Zips(), config.fps
        self._roots = functools.cache(self._find_roots)
        self._archives_in = functools.cache(self._list_archives)

    def identity(self, folder: str | None) -> list[Any]:
        return [[hide(root) for root in self._roots(folder)], self._allow_remote]

    def find(self, item: MediaItem, folder: str | None) -> EncodedMedia:
        """`folder` holds the row's data file, if it has one."""
        modality, source, name = modalities()[item.modality], item.source, "in the row"
        if isinstance(source, Clip):
            found = self._find_clip(source, modality, folder)
            found.clip = dataclasses.replace(source, source=None)
            if source.rate is None and isinstance(found.decoded, list):
                own = item.limits.fps
                found.clip = dataclasses.replace(found.clip, rate=own or self._fps, has_no_rate=not own)
            return found
        if isinstance(source, Mapping) and not modality.is_decoded(source):
            name = str(source.get("path") or name)
            source = source.get("bytes") or source.get("path") or source.get("url")
        if isinstance(source, FileRange):
            return EncodedMedia(name, source)
        if isinstance(source, bytes | bytearray | memoryview):
            return EncodedMedia(name, bytes(source))
        if isinstance(source, str | os.PathLike):
            return self._find_named(os.fspath(source).strip(), modality, folder)
        if modality.is_decoded(source) or hasattr(source, "__array__"):
            return EncodedMedia(name, decoded=source)
        raise malformed(
            f"one of the row's {modality.name} is {str(source)[:60]!r}; it must be a path, a URL, bytes or "
            "an object in memory"
        )

    def _find_clip(self, clip: Clip, modality: Modality, folder: str | None) -> EncodedMedia:
        if not (modality.has_frames and clip.is_frames):
            found = self.find(MediaItem(modality.name, clip.source), folder)
            if clip.rate_key and not isinstance(found.decoded, list):
                raise EveryRankFault(
                    "unread field",
                    f"{clip.rate_key!r} may describe {found.name} or ask for some of its frames; to ask, name it "
                    f"`fps`, or else add {clip.rate_key!r} to the dataset's ignore",
                )
            return found
        still = default_modality().name
        return EncodedMedia("of frames", decoded=[self.find(MediaItem(still, f), folder) for f in clip.source])

    def _find_named(self, name: str, modality: Modality, folder: str | None) -> EncodedMedia:
        if name.startswith("data:"):
            return _from_base64(name.partition(",")[2], modality)
        if modality_in_base64(name) is modality:
            return _from_base64(name, modality)
        if not name.isprintable() or not 0 < len(name) < 4096:
            raise malformed(f"the {modality.noun} path {name[:60]!r} is empty, too long or has control characters")
        other = modality_by_name(name.lower()) or modality
        if other is not modality and modality.is_default:
            raise malformed(f"{hide(name)} is listed as {modality.noun} but is named as {other.noun}; move it there")

        in_zip = _IN_ZIP.fullmatch(name)
        places = self._places(in_zip[2] if in_zip else name, modality, folder)
        for place in places:
            try:
                file = File(place, self._storage_for(place, folder))
            except MissingFile:
                continue
            if not in_zip:
                return self._from_folder(file, modality) if _is_folder(file) else EncodedMedia(file.name, file)
            if found := self._from_archive(file, [in_zip[1]]):
                return found
        if not in_zip and (found := self._find_in_archives(name.replace("\\", "/"), folder)):
            return found
        missing = MissingMedia(
            f"the {modality.noun} {hide(name)} is at none of {', '.join(map(hide, places))}; restore it, or set the "
            "dataset's image_root to the folder that its paths start from"
        )
        missing.places = [] if in_zip else [place for place in places if not is_remote(place)]
        raise missing

    def _from_folder(self, folder: File, modality: Modality) -> EncodedMedia:
        if not modality.has_frames:
            raise malformed(f"the {modality.noun} {folder.name} is a folder; name a file")
        return EncodedMedia(folder.name, decoded=[EncodedMedia(frame.name, frame) for frame in _frames_in(folder)])

    def _places(self, name: str, modality: Modality, folder: str | None) -> list[str]:
        if not is_remote(name):
            name = name.removeprefix("file://").replace("\\", "/")
            return [name] if name.startswith("/") else [f"{root}/{name}" for root in self._roots(folder)]
        if not self._allow_remote:
            raise EveryRankFault(
                f"remote {modality.noun}",
                f"the {modality.noun} {hide(name)} is a URL, and rows may not make this machine fetch things; "
                "set the dataset's allow_remote_images=True if you trust them",
            )
        return [name]

    def _find_in_archives(self, name: str, folder: str | None) -> EncodedMedia | None:
        """In the zip files beside the data, with or without a top folder of the archive's name."""
        if name.startswith("/") or is_remote(name):
            return None
        name = name.removeprefix("./")
        for archive in self._archives_in(self._roots(folder)[0]):
            stem = archive.name.rpartition("/")[2].removesuffix(".zip")
            if found := self._from_archive(archive, [name, f"{stem}/{name}", name.removeprefix(f"{stem}/")]):
                return found
        return None

    def _from_archive(self, archive: File, names: list[str]) -> EncodedMedia | None:
        for name in names:
            if (data := self._zips.read(archive, name)) is not None:
                return EncodedMedia(f"{name} in {archive.name}", data)
        return None

    def _list_archives(self, root: str) -> list[File]:
        if root.endswith(".zip"):
            paths = [root]
        elif is_remote(root):  # not every server lists its files
            paths = [f"{root}/{_SUBFOLDER}.zip"]
        else:
            paths = sorted(glob.glob(f"{glob.escape(root)}/*.zip"))
        archives = []
        for path in paths:
            try:
                archives.append(File(path, self._storage))
            except MissingFile:
                continue
        return archives

    def _storage_for(self, place: str, folder: str | None) -> Storage:
        """The dataset's credentials go only to its own host or bucket, never to one that a row names."""
        own = not is_remote(place) or place.split("/")[:3] in [r.split("/")[:3] for r in self._roots(folder)]
        return self._storage if own else Storage(None, self._storage.on_read, self._storage.timeout)

    def _find_roots(self, folder: str | None) -> list[str]:
        root = self._root
        if root is None:
            return [folder, f"{folder}/{_SUBFOLDER}"] if folder else [self._here]
        if is_remote(root):
            return [root.rstrip("/")]
        root = os.path.expanduser(root.removeprefix("file://"))
        beside = [f"{folder}/{root}"] if folder and not os.path.isabs(root) else []
        return list(dict.fromkeys([os.path.normpath(os.path.join(self._here, root)), *beside]))


def _from_base64(text: str, modality: Modality) -> EncodedMedia:
    try:
        return EncodedMedia("in a data URL", base64.b64decode(text))
    except (binascii.Error, ValueError) as error:
        raise EveryRankFault(f"unreadable {modality.noun}", f"a data URL is not base64 ({error}); mend it") from None


def _is_folder(file: File) -> bool:
    return not file.size and file.storage.call(file.url, "isdir") if file.remote else os.path.isdir(file.url)


def _frames_in(folder: File) -> list[File]:
    """In the order of their numbers, which must be evenly spaced, since one rate gives all their times."""
    still = default_modality()
    listed = (path.rpartition("/")[2] for path in folder.storage.call(folder.url, "ls", detail=False))
    names = sorted(name for name in listed if name.lower().endswith(still.suffixes) and not name.startswith("."))
    if not names:
        raise malformed(f"the folder {folder.name} has no {still.name}; name a file, or a folder of frames")
    matches = [_NUMBERED.fullmatch(os.path.splitext(name)[0]) for name in names]
    frames = []
    for name, match in zip(names, matches, strict=True):
        if match is None or matches[0] is None or match.group(1, 3) != matches[0].group(1, 3):
            raise _unclear(folder, f"{name} is not numbered like the others" if len(names) > 1 else "it has no number")
        frames.append((float(match[2]), name))
    frames.sort()
    steps = [(after[0] - before[0], before[1], after[1]) for before, after in itertools.pairwise(frames)]
    if steps and max(steps)[0] >= 1.9 * min(steps)[0]:
        _, before, after = max(steps) if min(steps)[0] else min(steps)
        raise _unclear(folder, f"the step from {before} to {after} is unlike the others")
    return [File(f"{folder.url.rstrip('/')}/{name}", folder.storage) for _, name in frames]


def _unclear(folder: File, reason: str) -> Exception:
    return malformed(f"the frames in {folder.name} are no even series: {reason}; mend it, or list them in the row")
