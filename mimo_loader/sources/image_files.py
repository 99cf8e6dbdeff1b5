"""Finds the bytes behind whatever a row gives as an image."""

import base64
import binascii
import os
from collections.abc import Mapping
from typing import Any

from ..config import DatasetConfig
from ..errors import BadSample
from .conversation import OTHER_MEDIA_SUFFIXES, malformed, unsupported
from .files import File, MissingFile, Storage, is_remote, redact
from .limits import check_bytes


class EncodedImage:
    """An image in a file or in bytes, or else one that the row holds in memory (`decoded`)."""

    def __init__(self, name: str, content: File | bytes = b"", decoded: Any = None) -> None:
        self.name, self._content, self.decoded = name, content, decoded
        self.size = len(content) if isinstance(content, bytes) else content.size
        self.version = (content.url, content.stamp) if isinstance(content, File) else None
        check_bytes(self.size, f"the image {name}")

    def read(self, limit: int | None = None) -> bytes:
        """At least the first `limit` bytes, or all of them."""
        if isinstance(self._content, File) and limit is not None and limit < self.size:
            return self._content.read(0, limit)
        if isinstance(self._content, File):
            self._content = self._content.read(0, self.size)
        return self._content


class ImageFinder:
    def __init__(self, config: DatasetConfig, storage: Storage) -> None:
        self._root, self._allow_remote, self._storage = config.image_root, config.allow_remote_images, storage
        self._here = os.getcwd()

    def identity(self, folder: str | None) -> list[Any]:
        return [[redact(root) for root in self._roots(folder)], self._allow_remote]

    def find(self, image: Any, folder: str | None) -> EncodedImage:
        """`folder` holds the row's data file, if it has one."""
        name = "in the row"
        if isinstance(image, Mapping):
            name = str(image.get("path") or name)
            image = image.get("bytes") or image.get("path") or image.get("url")
        if isinstance(image, bytes | bytearray | memoryview):
            return EncodedImage(name, bytes(image))
        if isinstance(image, str | os.PathLike):
            return self._find_named(os.fspath(image).strip(), folder)
        if hasattr(image, "getpixel") or hasattr(image, "__array__"):
            return EncodedImage(name, decoded=image)
        raise malformed(f"an image is {str(image)[:60]!r}; it must be a path, a URL, bytes or a PIL image")

    def _find_named(self, name: str, folder: str | None) -> EncodedImage:
        if name.startswith("data:"):
            try:
                return EncodedImage("in a data URL", base64.b64decode(name.partition(",")[2]))
            except (binascii.Error, ValueError) as error:
                raise BadSample("unreadable image", f"a data URL is not base64 ({error}); mend it") from None
        if not name.isprintable() or not 0 < len(name) < 4096:
            raise malformed(f"the image path {name[:60]!r} is empty, too long or has control characters")
        if name.lower().endswith(tuple(OTHER_MEDIA_SUFFIXES)):
            raise unsupported(f"the file {redact(name)}")
        if is_remote(name):
            if not self._allow_remote:
                raise BadSample(
                    "remote image",
                    f"the image {redact(name)} is a URL, and rows may not make this machine fetch things; "
                    "set the dataset's allow_remote_images=True if you trust them",
                )
            places = [name]
        else:
            name = name.removeprefix("file://").replace("\\", "/")
            places = [name] if name.startswith("/") else [f"{root}/{name}" for root in self._roots(folder)]
        for place in places:
            try:
                file = File(place, self._storage_for(place, folder))
            except MissingFile:
                continue
            return EncodedImage(file.name, file)
        missing = MissingFile(
            f"the image {redact(name)} is at none of {', '.join(map(redact, places))}; restore it, or set the "
            "dataset's image_root to the folder that image paths start from"
        )
        missing.places = [place for place in places if not is_remote(place)]
        raise missing

    def _storage_for(self, place: str, folder: str | None) -> Storage:
        """The dataset's credentials go only to its own host or bucket, never to one that a row names."""
        own = not is_remote(place) or place.split("/")[:3] in [r.split("/")[:3] for r in self._roots(folder)]
        return self._storage if own else Storage(None, self._storage.on_read)

    def _roots(self, folder: str | None) -> list[str]:
        root = self._root
        if root is None:
            return [folder, f"{folder}/images"] if folder else [self._here]
        if is_remote(root):
            return [root.rstrip("/")]
        root = os.path.expanduser(root.removeprefix("file://"))
        beside = [f"{folder}/{root}"] if folder and not os.path.isabs(root) else []
        return list(dict.fromkeys([os.path.normpath(os.path.join(self._here, root)), *beside]))
