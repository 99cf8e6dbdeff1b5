"""COCO's caption files hold one object with two lists. They are rewritten once, with a row for each caption."""

import json
from typing import BinaryIO

from ..errors import DataError
from .cache import Cache
from .files import File
from .shard import RangeShard


def as_caption_rows(shard: RangeShard, cache: Cache) -> File | None:
    """The JSON Lines form of a shard whose only row is a COCO file, or None if it is something else."""
    ((start, stop),) = shard.table.ranges(0, 1)
    if not any(b'"annotations"' in chunk for chunk in shard.file.chunks(start)):
        return None

    def write(out: BinaryIO) -> None:
        content = shard.parse(shard.file.read(start, stop))
        lists = [content.get(key) for key in ("images", "annotations")] if isinstance(content, dict) else [None]
        if not all(items and isinstance(items, list) and isinstance(items[0], dict) for items in lists):
            return
        try:
            names = {entry["id"]: entry["file_name"] for entry in content["images"]}
            for entry in content["annotations"]:
                row = {"file_name": names[entry["image_id"]], "caption": entry["caption"]}
                out.write(json.dumps(row).encode() + b"\n")
        except (KeyError, TypeError) as error:
            raise DataError(
                f"{shard.name} looks like a COCO file, but lacks the key or id {error}. Only captions are read: each "
                "annotation needs a caption, and an image_id that an entry with a file_name has."
            ) from None

    rows = File(str(cache.derived(shard.file, "coco", write)), shard.file.storage, shown_as=shard.file)
    return rows if rows.size else None
