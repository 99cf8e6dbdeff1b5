"""A folder from `energon prepare`: its `.nv-meta/dataset.yaml` as a schema and columns. `storage/` reads its splits."""

import dataclasses
import os
import re
from typing import Any

from ..config import DatasetConfig
from ..config.derived import says_how_to_read
from ..config.secrets import bare
from ..errors import ConfigError
from ..sources.row import MEMBER
from ..storage.energon import folder_above, is_tar
from ..storage.files import MissingFile, is_remote
from ..storage.locate import absolute, format_of
from ..storage.patterns import has_wildcard, is_pattern
from .reading import Entry, Reader, only

_QUESTION = {"context": "question", "answers": "answers"}
# Each type's schema, and our names for the fields that it needs.
_TYPES = {
    "Captioning": ("caption", {"image": "image", "caption": "caption"}),
    "OCR": ("caption", {"image": "image", "text": "caption"}),
    "ImageClassification": ("caption", {"image": "image", "label_name": "caption"}),
    "VQA": ("qa", {"image": "image", **_QUESTION}),
    "VQAOCR": ("qa", {"image": "image", **_QUESTION}),
    "VidQA": ("qa", {"video": "video", **_QUESTION}),
    "Text": ("document", {"text": "text"}),
    "ChatML": ("chat", {"conversation": "messages"}),
}
_OPTIONAL_IN_CHATML = {"imgs": "image", "videos": "video", "audio": "audio", "tools": "tools"}
_OWN_SCHEMA = "set the dataset's schema to a function of yours, or to a built-in one that fits the tars' own columns"


def read(reader: Reader, dataset: DatasetConfig, name: str | None = None) -> DatasetConfig:
    """The dataset as it is, unless it is from such a folder. `name` is of a file to read in dataset.yaml's place."""
    if says_how_to_read(dataset) or not dataset.path:
        return dataset
    found = {own: _described(reader, own, name, dataset) for own in _folders_of(reader, absolute(dataset.path))}
    if not found:
        return dataset
    first = next(iter(found))
    if unlike := [folder for folder in found if found[folder] != found[first]]:
        places = " and ".join(folder or "no prepared folder" for folder in (first, unlike[0]))
        raise ConfigError(
            f"{bare(dataset.path)} names tars in {places}, which no one field_map describes. Make each a dataset of "
            f"its own in the config, or {_OWN_SCHEMA}."
        )
    return dataclasses.replace(dataset, **found[first])


def _folders_of(reader: Reader, path: str) -> list[str | None]:
    """Some of a folder's shards must be read as all of them are. A path is listed only if it may name such shards."""
    if os.path.isdir(path):
        is_inner = folder_above(path) and not os.path.isdir(f"{path}/.nv-meta")
        return reader.prepared_folders(path) if is_inner else [path]
    if format_of(path) and not is_tar(path):
        return []
    if is_remote(path) and not has_wildcard(path):  # a store may deny all that the path does not name
        return [] if is_tar(path) or is_pattern(path) else [path]
    return reader.prepared_folders(path)


def _described(reader: Reader, folder: str | None, name: str | None, dataset: DatasetConfig) -> dict[str, Any]:
    if folder is None:
        return {}
    try:
        entry = reader.yaml(reader.join(folder, f".nv-meta/{name or 'dataset.yaml'}"))
    except MissingFile:
        if name:
            raise
        return {}
    return _settings(entry, dataset)


def _settings(entry: Entry, dataset: DatasetConfig) -> dict[str, Any]:
    if "sample_loader" in entry.left:
        raise ConfigError(f"{entry.where} names a sample_loader, which is code and is not run; {_OWN_SCHEMA}.")
    module, name = entry.take("__module__", str, ""), entry.take("__class__", str, "")
    if "sample_type" in entry.left:
        sample_type = entry.inner("sample_type")
        module, name = sample_type.take("__module__", str), sample_type.take("__class__", str)
    kind = re.sub("(Sample|Webdataset)$", "", name)
    # ChatML's module has moved between Megatron-Bridge's releases.
    if kind not in (*_TYPES, "Crude") or not (module.startswith("megatron.energon") or kind == "ChatML"):
        raise ConfigError(
            f"{entry.where} has the sample type {f'{module}.{name}'!r}, which only a task encoder can turn into a "
            f"conversation; {_OWN_SCHEMA}."
        )
    entry.pass_over("subflavors", "they are for a task encoder", usual={})
    if kind == "Crude":
        entry.finish(part_filter=f"name the other members in ignore, as in '{MEMBER}npy'")
        return {"columns": {}}  # the tars' own
    if kind in ("OCR", "ImageClassification") and dataset.prompt == DatasetConfig.prompt:
        raise ConfigError(f"{entry.where} has {name}s, which hold no question; set the dataset's prompt to one.")

    (schema, names), fields = _TYPES[kind], entry.inner("field_map")
    if kind == "ChatML":
        names = names | {field: own for field, own in _OPTIONAL_IN_CHATML.items() if field in fields.left}
    columns = {own: _column(fields.take(field, str), own) for field, own in names.items()}
    fields.finish(**dict.fromkeys(fields.left, _OWN_SCHEMA))
    entry.finish()
    return only(schema, columns, but=("system", "tools", "reasoning") if kind == "ChatML" else ())


def _column(field: str, name: str) -> str:
    """By the name that it has in any tar, if it has one, so that filters and transforms find it there."""
    if name == "messages" and re.fullmatch(r"[\w.]*json", field):  # the turns, or an object that holds them
        return MEMBER + ",".join([*(f"{field}[{key}]" for key in ("conversations", "messages", "conversation")), field])
    if name in ("question", "answers", "caption", "text") and (
        found := re.fullmatch(r"json\[([^\W\d]\w*)\]|txt", field)
    ):
        return found[1] or "text"
    return MEMBER + field
