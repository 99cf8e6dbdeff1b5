"""InternVL's meta file: for each name, an annotation file and the folder of its media."""

import logging
import os
from typing import Any

from ..config import DatasetConfig
from ..config.secrets import bare
from ..errors import ConfigError
from ..storage.files import is_remote
from ..storage.locate import format_of
from .reading import Entry, Reader

logger = logging.getLogger("mimo_loader")
_FIELDS = {"root", "annotation", "repeat_time", "max_dynamic_patch", "length", "data_augment"}
_TILE_TOKENS = 256


def read(reader: Reader) -> list[DatasetConfig] | None:
    listed = reader.json_object('"annotation"')
    if not any(map(_is_entry, listed.values())):
        return None
    entries, root = reader.chosen(listed), reader.outer.image_root
    if root and len({str(entry.left["root"]) for entry in entries.values() if entry.left.get("root")}) > 1:
        raise ConfigError(
            f"image_root={root!r} cannot stand for the several roots in {bare(reader.path)}. Remove it, or choose "
            "datasets of one root with subset."
        )
    return [_member(reader, name, entry) for name, entry in entries.items()]


def _is_entry(value: Any) -> bool:
    """Rows that are keyed by id may have an annotation too."""
    if not isinstance(value, dict) or "annotation" not in value:
        return False
    return "repeat_time" in value or (value.keys() <= _FIELDS and bool(format_of(str(value["annotation"]))))


def _member(reader: Reader, name: str, entry: Entry) -> DatasetConfig:
    outer, annotation = reader.outer, entry.take("annotation", str)
    folder, root = _start_of_paths(reader, annotation), entry.take("root", str, "")
    tiles, length = entry.take("max_dynamic_patch", int, None), entry.take("length", int, None)
    if tiles == 0:
        raise ConfigError(f"{entry.where} has max_dynamic_patch: 0; it must be at least 1.")
    member = reader.member(
        name,
        reader.join(folder, annotation),
        image_root=outer.image_root or reader.join(folder, root),
        repeats=entry.take("repeat_time", float, None),
        max_image_tokens=outer.max_image_tokens or (tiles and _TILE_TOKENS * (tiles + (tiles > 1))),  # and a thumbnail
    )
    if not entry.left.get("data_augment") or outer.image_transform:
        entry.take("data_augment", bool, False)
    entry.finish(data_augment="give the dataset an image_transform of yours")
    if length is not None and "[" not in (outer.split or "") and length != (rows := reader.rows(member)):
        logger.warning(
            "%s has length: %d, and its annotation has %d rows, which are all used.", entry.where, length, rows
        )
    return member


def _start_of_paths(reader: Reader, annotation: str) -> str:
    """InternVL's paths start from the working directory, but a published meta file's often start from its folder."""
    here, beside = os.getcwd(), reader.beside(reader.path, ".")
    from_here, from_beside = (reader.join(folder, annotation) for folder in (here, beside))
    if is_remote(reader.path):
        return beside
    if from_here == from_beside or not os.path.exists(from_beside):
        return here
    if os.path.exists(from_here) and not os.path.samefile(from_here, from_beside):
        raise ConfigError(
            f"{annotation} in {reader.path} may mean {from_here} or {from_beside}. Write it as an absolute path, or "
            "start the job in another folder."
        )
    return beside
