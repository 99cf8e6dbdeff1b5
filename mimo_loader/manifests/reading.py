"""What the readers share: a manifest's files and paths, and entries that refuse whatever was not taken from them."""

import dataclasses
import json
import logging
import math
import os
import posixpath
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..config import DatasetConfig, LoaderConfig
from ..config.base import parse_yaml
from ..config.secrets import bare, hide, login_of, reveal
from ..errors import ConfigError, suggest
from ..media import modalities
from ..sources import schemas
from ..sources.columns import EXTRA_COLUMNS
from ..sources.dataset import Catalog
from ..storage.files import File, MissingFile, Storage, host_of, is_remote
from ..storage.locate import absolute, prepared_folders
from ..storage.patterns import is_pattern
from ..storage.shared_listing import this_host

logger = logging.getLogger("mimo_loader")
MANIFEST = "manifest."  # stands before a field's name in `ignore`
_MAX_BYTES = 8 << 20
_HEAD_BYTES = 64 << 10
_KINDS = {str: "text", bool: "true or false", int: "a whole number from 0", float: "a number from 0", list: "a list"}
_REQUIRED: Any = object()


class Entry:
    """A mapping in a manifest. `where` names it in errors."""

    def __init__(self, values: Any, where: str, ignored: tuple[str, ...]) -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"{where} is {_shown(values)}; it must be a mapping from names to values.")
        if repeated := getattr(values, "repeated", None):
            raise ConfigError(f"{where} has {repeated[0]!r} twice; keep one.")
        self.where, self._ignored = where, ignored
        self.left = {str(k): v for k, v in values.items() if v is not None and f"{MANIFEST}{k}" not in ignored}

    def take(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.left:
            if default is _REQUIRED:
                raise ConfigError(f"{self.where} has no {key!r}, which it needs; add it.")
            return default
        value = self.left.pop(key)
        is_number = type(value) in (int, kind) and kind in (int, float) and 0 <= value < math.inf
        if not (is_number if kind in (int, float) else isinstance(value, kind)):
            raise ConfigError(f"{self.where} has {key}: {_shown(value)}; it must be {_KINDS[kind]}.")
        return value

    def inner(self, key: str) -> "Entry":
        return Entry(self.left.pop(key, {}), f"{key} of {self.where}", self._ignored)

    def pass_over(self, key: str, why: str, usual: Any = None) -> None:
        """For a field that changes no row."""
        if (value := self.left.pop(key, usual)) != usual:
            logger.warning(
                "%s has %s: %s, which goes unused: %s. To silence this, add %r to the dataset's ignore.",
                *(self.where, key, _shown(value), why, MANIFEST + key),
            )

    def finish(self, **fixes: str) -> None:
        """Refuse what is left. `fixes` says for some fields what to do instead."""
        for key in self.left:
            raise ConfigError(
                f"{self.where} has the field {key!r}, which mimo-loader cannot honour; {fixes.get(key, 'remove it')}, "
                f"or go without it by adding {MANIFEST + key!r} to the dataset's ignore."
            )


class _Object(dict[str, Any]):
    """Of JSON. A key that stands twice is refused only if the object is used."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


class Reader:
    """For one dataset of the user's config, which is `outer`."""

    def __init__(self, config: LoaderConfig, outer: DatasetConfig) -> None:
        self.config, self.outer = config, outer
        self.path = absolute(outer.path or "")
        self._storage = Storage(outer.storage_options, lambda count: None, config.workers.timeout)
        self._texts: dict[tuple[str, str], Any] = {}

    def entry(self, values: Any, where: str) -> Entry:
        return Entry(values, where, self.outer.ignore)

    def member(self, label: str, path: str, **own: Any) -> DatasetConfig:
        """The user's settings, with what the manifest says of one dataset."""
        unset = dict.fromkeys(("subset", "weight", "weight_schedule", "repeats"))
        return dataclasses.replace(self.outer, **{**unset, "label": label, "path": path, **own})

    def rows(self, member: DatasetConfig) -> int:
        """Before any filter or holdout. What opening it finds is cached, so the loader does not scan it again."""
        alone = dataclasses.replace(member, weight=None, repeats=None)
        (dataset,) = Catalog(dataclasses.replace(self.config, dataset=alone), None).datasets
        return dataset.rows if dataset.slices is None else sum(stop - start for start, stop in dataset.slices)

    def prepared_folders(self, path: str) -> list[str | None]:
        with self._storage.shared_by_ranks(["prepared", reveal(path), is_remote(path) or this_host()]):
            self._storage.add_root(path)
            return prepared_folders(path, self._storage)

    def yaml(self, path: str) -> Entry:
        try:
            return self.entry(parse_yaml(self._text(path), bare(path)), bare(path))
        except RecursionError:
            raise ConfigError(f"{bare(path)} is nested too deeply to be a manifest; check the path.") from None

    def json_object(self, mark: str) -> dict[str, Any]:
        """The user's path, if it is a small JSON object with `mark` near its start. Else it is data, and this empty."""
        if not bare(self.path).lower().endswith(".json") or is_pattern(self.path) or os.path.isdir(self.path):
            return {}
        try:
            values = json.loads(self._text(self.path, mark), object_pairs_hook=_Object)
        except MissingFile:  # reported when the data is opened
            return {}
        except (ValueError, RecursionError) as error:
            if isinstance(error, ConfigError):
                raise
            if self.outer.subset:  # which no data file has
                raise ConfigError(
                    f"subset={self.outer.subset!r} names datasets in a manifest, and {bare(self.path)} is no JSON "
                    f"object of up to {_MAX_BYTES >> 20} MiB ({error}). Mend it, or remove subset for a data file."
                ) from None
            return {}
        return values if isinstance(values, dict) else {}

    def _text(self, path: str, mark: str | None = None) -> str:
        def read() -> str:
            file = File(path, self._storage)
            if mark is None and file.size > _MAX_BYTES:
                raise ConfigError(f"{file.name} has {file.size:,} bytes, too many for a manifest; check the path.")
            data = file.read(0, _HEAD_BYTES) if file.size <= _MAX_BYTES else b""
            head = data.decode(encoding := json.detect_encoding(data), "replace")
            if mark is not None and not (head.lstrip().startswith("{") and mark in head):
                return ""
            try:
                return (data + file.read(len(data), file.size)).decode(encoding)
            except UnicodeDecodeError as error:
                if mark is None:
                    raise ConfigError(f"{file.name} is not UTF-8 ({error}); save it as UTF-8.") from None
                raise

        if (key := (path, str(mark))) not in self._texts:
            if is_remote(path):
                with self._storage.shared_by_ranks(["manifest", reveal(path), mark]):
                    self._storage.add_root(path)
                    self._texts[key] = self._storage.once("text", path, read)
            else:
                self._texts[key] = read()
        return self._texts[key]

    def join(self, folder: str, name: str) -> str:
        """A path that a manifest gives. It keeps the login of the folder's URL, and not its query."""
        folder = hide(folder)
        if is_remote(name):
            name = hide(name)
            is_elsewhere = is_remote(self.path) and host_of(bare(name)) != host_of(bare(self.path))
            if name.startswith("http") and is_elsewhere and self.outer.storage_options:
                raise ConfigError(
                    f"{bare(self.path)} names {bare(name)}, and storage_options are not sent to another host. List "
                    "that dataset in the config itself."
                )
            return name
        name = name.removeprefix("file://")
        if not is_remote(folder) or name.startswith("/"):
            return posixpath.normpath(posixpath.join(folder, name))
        root = host_of(bare(folder))
        inner = posixpath.normpath(posixpath.join(bare(folder)[len(root) :] or "/", name)).rstrip("/")
        return hide(root.replace("://", f"://{login_of(reveal(folder))}") + inner)

    def beside(self, file: str, name: str) -> str:
        return self.join(self.join(file, ".."), name)

    def chosen(self, listed: Mapping[str, Any]) -> dict[str, Entry]:
        """The entries that `subset` names, with commas between them, or else all."""
        subset, file = self.outer.subset, bare(self.path)
        names = [name.strip() for name in subset.split(",")] if subset else list(listed)
        for name, count in Counter(names).items():
            if name not in listed:
                raise ConfigError(f"subset has {name!r}, which {file} does not list. {suggest(name, listed)}")
            if count > 1 or name in getattr(listed, "repeated", ()):
                raise ConfigError(f"{'subset' if count > 1 else file} has {name!r} twice; keep one.")
        return {name: self.entry(listed[name], f"{name!r} in {file}") for name in names}


def only(schema: str, columns: Mapping[str, str], but: tuple[str, ...] = ()) -> dict[str, Any]:
    """Settings under which a schema reads these columns and no others, as the manifest's own tool does."""
    others = {*schemas.readable_columns(schemas.by_name()[schema]), *EXTRA_COLUMNS}
    others.update(modality.noun for modality in modalities().values())
    return {"schema": schema, "columns": {**dict.fromkeys(sorted(others.difference(but))), **columns}}


def _shown(value: Any) -> str:
    """Briefly, since YAML's aliases can make a small file stand for a huge value."""
    if value and isinstance(value, Mapping | list):
        return "{...}" if isinstance(value, Mapping) else "[...]"
    return repr(hide(value))[:80]
