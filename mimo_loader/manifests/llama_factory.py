"""LLaMA-Factory's `dataset_info.json`: the datasets that `subset` names."""

import dataclasses
import os
from typing import Any

from ..config import DatasetConfig
from ..config.derived import says_how_to_read
from ..config.secrets import bare
from ..errors import ConfigError, MissingSplit, suggest
from ..storage.locate import format_of
from ..storage.splits import split_name, with_name
from .reading import Entry, Reader, only

_SOURCES = ("file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
_FIELDS = {*_SOURCES, "formatting", "ranking", "subset", "split", "folder", "num_samples", "columns", "tags"}
# Our names for its columns and tags.
_SHARED = {"system": "system", "tools": "tools", "images": "image", "videos": "video", "audios": "audio"}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_TAGS = {
    **{f"{name}_tag": name for name in ("role", "content", "user", "assistant", "system")},
    **{"observation_tag": "tool", "function_tag": "tool_call"},
}


def read(reader: Reader) -> list[DatasetConfig] | None:
    subset = reader.outer.subset
    if not (subset or bare(reader.path).endswith("/dataset_info.json")):
        return None
    listed = reader.json_object("")
    # Rows that are keyed by id may have a file_name too, but beside other columns.
    entries = [own.keys() for own in listed.values() if isinstance(own, dict) and own.keys() & _SOURCES]
    if not any(subset or keys <= _FIELDS for keys in entries):
        return None
    if not subset:
        raise ConfigError(
            f"{bare(reader.path)} lists {len(listed)} datasets; name those to train on, with commas between them, as "
            f"in subset={','.join(list(listed)[:2])!r}."
        )
    return [_member(reader, name, entry) for name, entry in reader.chosen(listed).items()]


def _member(reader: Reader, name: str, entry: Entry) -> DatasetConfig:
    member = reader.member(name, **_place(reader, entry), **_reading(reader.outer, entry))
    count = entry.take("num_samples", int, None)
    entry.pass_over("file_sha1", "LLaMA-Factory no longer checks it either")
    entry.finish()
    return member if count is None else dataclasses.replace(member, repeats=count / reader.rows(member))


def _place(reader: Reader, entry: Entry) -> dict[str, Any]:
    given, own = reader.outer.split, entry.take("split", str, None)
    if given and own and (split_name(given) not in ("train", split_name(own)) or ("[" in given and "[" in own)):
        raise MissingSplit(f"split={given!r} contradicts the split {own!r} of {entry.where}; keep one of them.")
    split = with_name(given, own) if given and own and "[" in given else own or given

    if repository := entry.take("hf_hub_url", str, None):
        for mirror in ("ms_hub_url", "om_hub_url"):
            entry.take(mirror, str, None)
        if "subset" not in entry.left and (folder := entry.take("folder", str, None)):
            root = repository if os.path.isdir(repository) else f"hf://datasets/{repository}"
            return {"path": f"{root}/{folder}", "split": split}
        return {"path": repository, "subset": entry.take("subset", str, None), "split": split}
    if other := next((key for key in _SOURCES[1:] if key in entry.left), None):
        raise ConfigError(
            f"{entry.where} has {other!r}, which mimo-loader cannot honour; give it a file_name or hf_hub_url."
        )
    path = reader.beside(reader.path, entry.take("file_name", str))
    if path.lower().endswith(".txt"):
        raise ConfigError(
            f"{entry.where} names {bare(path)}, and plain text is not read. Save it as JSON Lines, with a row such as "
            '{"text": "..."} for each line, or take it out of subset.'
        )
    if split_name(split or "train") != "train":
        raise MissingSplit(f"{entry.where} has a file_name, so its only split is 'train', not {split!r}; remove that.")
    return {
        "path": path,
        "split": split if format_of(path) else with_name(split or "train", "all"),  # a folder is read whole
        "image_root": reader.outer.image_root or reader.beside(reader.path, "."),
    }


def _reading(outer: DatasetConfig, entry: Entry) -> dict[str, Any]:
    formatting, columns, tags = entry.take("formatting", str, "alpaca"), entry.inner("columns"), entry.inner("tags")
    has_pairs = entry.take("ranking", bool, False)
    if formatting not in (known := ("alpaca", "sharegpt", "openai")):
        raise ConfigError(f"{entry.where} has formatting: {formatting!r}. {suggest(formatting, known)}")
    if says_how_to_read(outer):
        return {}
    names = _SHARED | (_ALPACA if formatting == "alpaca" else {"messages": "messages"})
    names |= {"chosen": "chosen", "rejected": "rejected"} if has_pairs else {}
    mapped = {own: columns.take(name, str) for name, own in names.items() if name in columns.left}
    columns.finish(
        kto_tag="it marks unpaired preference data", **dict.fromkeys(("chosen", "rejected"), "add ranking: true")
    )
    turn_tags = {own: tags.take(name, str) for name, own in _TAGS.items() if name in tags.left}
    tags.finish()
    if has_pairs:
        usual = {"instruction": "instruction"} if formatting == "alpaca" else {"messages": "conversations"}
        return {"schema": "preference", "columns": usual | mapped, "turn_tags": outer.turn_tags or turn_tags or None}
    if formatting != "alpaca":
        return {
            **only("chat", {"messages": "conversations", **mapped}),
            "turn_tags": outer.turn_tags or turn_tags or None,
        }
    if "instruction" not in mapped:  # the usual names, of which `input` may be absent
        return only("instruction", {"instruction": "instruction", "output": "output", **mapped}, but=("input",))
    if "output" not in mapped:
        return only("document", {"text": mapped.pop("instruction"), **mapped})
    return only("instruction", mapped)
