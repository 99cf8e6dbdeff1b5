"""Finds the bytes behind whatever a row gives as one of its media."""

import base64
import binascii
import dataclasses
import functools
import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..config import DatasetConfig
from ..config.secrets import hide
from ..errors import EveryRankFault, malformed
from ..storage.files import File, FilePart, MissingFile, Storage, is_remote
from ..storage.limits import check_bytes
from ..storage.zips import Zips
from .frame_folders import frames_in, is_folder
from .spelling import Spelling, default_kind, kind_by_name, kind_in_base64

_IN_ZIP = re.compile(r"zip://(.+?)::(.+)")  # as `datasets` writes it
_SUBFOLDER = "images"  # where relative paths are tried next


class MediaItem(NamedTuple):
    """One image or clip, as the row gives it: a path, bytes or an object in memory."""

    modality: str
    source: Any


@dataclasses.dataclass(frozen=True)
class Clip:
    source: Any  # an item as rows give them, or a list of frames
    start: float | None = None  # in seconds from the file's own start
    end: float | None = None
    rate: float | None = None  # of frames in a list or a folder, per second
    rate_key: str | None = None  # set where a part gives the rate, which beside a file would ask for other frames

    @property
    def is_frames(self) -> bool:
        return isinstance(self.source, list | tuple) or getattr(self.source, "ndim", 0) == 4


class MissingMedia(MissingFile):
    """A file that a row names, and not one that holds rows."""

    cause = "missing file"  # as a `SampleFault` has one
    places: Sequence[str] = ()  # where it was looked for


class EncodedMedia:
    """An item in a file or in bytes, or else one that the row holds in memory (`decoded`)."""

    def __init__(self, name: str, content: File | FilePart | bytes = b"", decoded: Any = None) -> None:
        self.name, self.content, self.decoded = name, content, decoded
        self.size = len(content) if isinstance(content, bytes) else content.size
        self.version = (content.url, content.stamp) if isinstance(content, File) else None
        self.clip = Clip(None)  # its times and rate; where it is a list of frames, those are its `decoded`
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
    def __init__(self, config: DatasetConfig, storage: Storage, kinds: Sequence[Spelling], here: str) -> None:
        """`here` is the trainer's working directory."""
        self._root, self._allow_remote, self._storage = config.image_root, config.allow_remote_images, storage
        self._all_kinds, self._kinds = kinds, {kind.name: kind for kind in kinds}
        self._here, self._zips = here, Zips()
        self._roots = functools.cache(self._find_roots)
        self._archives_in = functools.cache(self._list_archives)

    def identity(self, folder: str | None) -> list[Any]:
        return [[hide(root) for root in self._roots(folder)], self._allow_remote]

    def find(self, item: MediaItem, folder: str | None) -> EncodedMedia:
        """`folder` holds the row's data file, if it has one."""
        kind, source, name = self._kinds[item.modality], item.source, "in the row"
        if isinstance(source, Clip):
            found = self._find_clip(source, kind, folder)
            found.clip = dataclasses.replace(source, source=None)
            return found
        if isinstance(source, Mapping) and not kind.is_decoded(source):
            name = str(source.get("path") or name)
            source = source.get("bytes") or source.get("path") or source.get("url")
        if isinstance(source, FilePart):
            return EncodedMedia(name, source)
        if isinstance(source, bytes | bytearray | memoryview):
            return EncodedMedia(name, bytes(source))
        if isinstance(source, str | os.PathLike):
            return self._find_named(os.fspath(source).strip(), kind, folder)
        if kind.is_decoded(source) or hasattr(source, "__array__"):
            return EncodedMedia(name, decoded=source)
        raise malformed(
            f"one of the row's {kind.name} is {str(source)[:60]!r}; it must be a path, a URL, bytes or "
            "an object in memory"
        )

    def _find_clip(self, clip: Clip, kind: Spelling, folder: str | None) -> EncodedMedia:
        if not (kind.has_frames and clip.is_frames):
            found = self.find(MediaItem(kind.name, clip.source), folder)
            if clip.rate_key and not isinstance(found.decoded, list):
                raise EveryRankFault(
                    "unread field",
                    f"{clip.rate_key!r} asks for other frames of {found.name} than the processor takes; set a rate "
                    f"for all rows in processor_kwargs, or add {clip.rate_key!r} to the dataset's ignore",
                )
            return found
        still = default_kind(self._kinds.values()).name
        return EncodedMedia("of frames", decoded=[self.find(MediaItem(still, f), folder) for f in clip.source])

    def _find_named(self, name: str, kind: Spelling, folder: str | None) -> EncodedMedia:
        if name.startswith("data:"):
            return _from_base64(name.partition(",")[2], kind)
        if kind_in_base64(name, [kind]):
            return _from_base64(name, kind)
        if not name.isprintable() or not 0 < len(name) < 4096:
            raise malformed(f"the {kind.noun} path {name[:60]!r} is empty, too long or has control characters")
        other = kind_by_name(name.lower(), self._all_kinds) or kind
        if other is not kind and kind.is_default:
            raise malformed(f"{hide(name)} is listed as {kind.noun} but is named as {other.noun}; move it there")

        in_zip = _IN_ZIP.fullmatch(name)
        places = self._places(in_zip[2] if in_zip else name, kind, folder)
        for place in places:
            try:
                file = File(place, self._storage_for(place, folder))
            except MissingFile:
                continue
            if not in_zip:
                return self._from_folder(file, kind) if is_folder(file) else EncodedMedia(file.name, file)
            if found := self._from_archive(file, [in_zip[1]]):
                return found
        if not in_zip and (found := self._find_in_archives(name.replace("\\", "/"), folder)):
            return found
        missing = MissingMedia(
            f"the {kind.noun} {hide(name)} is at none of {', '.join(map(hide, places))}; restore it, or set the "
            "dataset's image_root to the folder that its paths start from"
        )
        missing.places = [] if in_zip else [place for place in places if not is_remote(place)]
        raise missing

    def _from_folder(self, folder: File, kind: Spelling) -> EncodedMedia:
        if not kind.has_frames:
            raise malformed(f"the {kind.noun} {folder.name} is a folder; name a file")
        frames = frames_in(folder, default_kind(self._all_kinds))
        return EncodedMedia(folder.name, decoded=[EncodedMedia(frame.name, frame) for frame in frames])

    def _places(self, name: str, kind: Spelling, folder: str | None) -> list[str]:
        if not is_remote(name):
            name = name.removeprefix("file://").replace("\\", "/")
            return [name] if name.startswith("/") else [f"{root}/{name}" for root in self._roots(folder)]
        if not self._allow_remote:
            raise EveryRankFault(
                f"remote {kind.noun}",
                f"the {kind.noun} {hide(name)} is a URL, and rows may not make this machine fetch things; "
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


def _from_base64(text: str, kind: Spelling) -> EncodedMedia:
    try:
        return EncodedMedia("in a data URL", base64.b64decode(text))
    except (binascii.Error, ValueError) as error:
        raise EveryRankFault(f"unreadable {kind.noun}", f"a data URL is not base64 ({error}); mend it") from None
