"""Folders like those of `energon prepare`, made without Energon, and the text that a loader gives for a dataset."""

import io
import json
import re
import struct
import tarfile

import yaml

from support.formats import tar_bytes
from support.loading import config, encoded, picture, read, text
from support.stored import write

IMAGE = encoded(picture(0, 32, 32))
VQA = {"image": "png", "context": "json[q]", "answers": "json[a]"}


def vqa(name):
    """With columns that our schemas would take for the question and the answer."""
    return {"png": IMAGE, "json": {"q": f"Q{name}?", "a": [f"A{name}."], "question": "no", "answer": "no"}}


def shard(rows):
    """From each row's files, by its key."""
    files = [(f"{key}.{suffix}", value) for key, row in rows.items() for suffix, value in row.items()]
    return tar_bytes([(name, own if isinstance(own, bytes) else json.dumps(own).encode()) for name, own in files])


def idx(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        starts = {member.name.partition(".")[0]: member.offset for member in reversed(archive.getmembers())}
        return struct.pack(f"<{len(starts) + 1}Q", *sorted(starts.values()), archive.offset)


def described(kind, field_map, **more):
    return {"sample_type": {"__module__": "megatron.energon", "__class__": kind}, "field_map": field_map, **more}


def prepared(folder, description=None, **splits):
    """Each split is one shard of the given rows. By default, 3 to train on and 2 for validation."""
    counts = {"train": 3, "val": 2}
    splits = splits or {own: [vqa(f"{folder.name}-{own}{n}") for n in range(counts[own])] for own in counts}
    files = {
        ".nv-meta/split.yaml": yaml.dump({"split_parts": {name: [f"{name}.tar"] for name in splits}, "exclude": []}),
        ".nv-meta/dataset.yaml": yaml.dump(description or described("VQASample", VQA)),
    }
    for name, rows in splits.items():
        data = shard({f"{n:03}": row for n, row in enumerate(rows)})
        files |= {f"{name}.tar": data, f"{name}.tar.idx": idx(data)}
    return write(folder, files)


def batches(path, **options):
    """Of one sample each, in the rows' order."""
    return read(config(dataset={"path": str(path), **options}, micro_batch_size=1), evaluation=True)


def learnt(path, **options):
    return [words(batch, supervised=True) for batch in batches(path, **options)]


def words(batch, supervised=False):
    """Without the template's marks."""
    return " ".join(re.sub(r"<[^<>]*>", " ", text(batch, supervised=supervised)).split())
