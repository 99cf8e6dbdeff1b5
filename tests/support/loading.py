"""Small datasets, and short ways to read them on every rank."""

import functools
import io
import itertools
import json
import math

import numpy as np
import torch
from PIL import Image

from mimo_loader import (
    DatasetConfig,
    Layout,
    LoaderConfig,
    MimoLoader,
    WorkerConfig,
)
from mimo_loader.cli import demo
from mimo_loader.plan.history import Stream

ONE = Layout.data_parallel(1)


class Counting(list):
    """A source that notes in `fetched` each row that is asked for."""

    def __init__(self, rows, fetched):
        super().__init__(rows)
        self.fetched = fetched

    def __getitem__(self, number):
        self.fetched.append(number)
        return super().__getitem__(number)


def layout(images=2, language=3, **sizes):
    return Layout({"images": {"dp": images}, "language": {"dp": language, **sizes}})


def colocated(images, language, **others):
    """On the fewest ranks that the DP sizes allow; TP takes up the rest."""
    sizes = {"images": images, **others, "language": language}
    ranks = math.lcm(*sizes.values())
    return Layout({name: {"dp": dp, "tp": ranks // dp, "rank_offset": 0} for name, dp in sizes.items()})


def config(path=None, **options):
    """With the built-in processor, whose tokens are bytes, and no workers."""
    defaults = {"dataset": DatasetConfig(path=path), "processor": demo.processor(None), "micro_batch_size": 6}
    return LoaderConfig(**{**defaults, "workers": WorkerConfig(num_workers=0), **options})


def picture(seed, width=None, height=None):
    random = np.random.default_rng(seed)
    width, height = width or int(random.integers(40, 150)), height or int(random.integers(40, 150))
    coarse = Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8))
    return coarse.resize((width, height), Image.Resampling.BILINEAR)


def encoded(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def rows(count, images=(1, 0, 2, 1, 3), size=(), start=0):
    """Question-answer rows with ragged texts and images."""
    return [
        {
            "images": [encoded(picture(10 * n + i, *size)) for i in range(images[n % len(images)])],
            "question": f"Question {n}?" + " More." * (n % 4),
            "answer": f"Answer {n}." + "!" * (n * 7 % 11),
        }
        for n in range(start, start + count)
    ]


def write_jsonl(folder, source, name="train.jsonl"):
    """The rows as JSON Lines, with images given as bytes moved into files."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, row in enumerate(source):
        names = [f"{name}-{number}-{i}.png" for i in range(len(row.get("images", [])))]
        for image_name, data in zip(names, row.get("images", []), strict=True):
            (folder / image_name).write_bytes(data)
        lines.append(json.dumps({**row, "images": names}) + "\n")
    (folder / name).write_text("".join(lines))
    return str(folder / name)


def take(loader, count):
    return list(itertools.islice(loader.stream(), count))


def read(settings, job=ONE, rank=0, count=None, state=None, **options):
    """One rank's batches: an epoch's, or `count` of them."""
    with MimoLoader(settings, job, rank, **options) as loader:
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return list(loader) if count is None else take(loader, count)


def ids(batches):
    return [sample_id for batch in batches for sample_id in batch.sample_ids]


def joined(settings, job, count=None, **options):
    """Each micro-batch's sample ids, after checking that all modules hold the same ones."""
    streams = []
    for name in ["language"] if job.colocated else job.modules:  # a colocated rank's ids are its language share's
        roles = [r for r in map(job.role, range(job.world_size)) if r.module == name]
        ranks = [r.rank for r in roles if r.tp_rank == r.cp_rank == r.pp_rank == 0]
        by_rank = [read(settings, job, rank, count, **options) for rank in ranks]
        streams.append([(ids(step), sum(b.num_images for b in step)) for step in zip(*by_rank, strict=True)])
    assert all(stream == streams[0] for stream in streams)
    return [step for step, _ in streams[0]]


def one(row, **options):
    """The batch of a dataset with just this row."""
    return read(config(**{"micro_batch_size": 1, **options}), source=[row])[0]


def text(batch, processor=None, supervised=False):
    tokens = batch["labels"][batch["loss_mask"].bool()] if supervised else batch["input_ids"].flatten()
    return _tokenizer(processor or demo.processor(None)).decode(tokens)


@functools.cache
def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def pixels(batch):
    return next(iter(batch["modality_inputs"]["images"].values()))


def assert_same(left, right):
    if isinstance(left, torch.Tensor):
        assert left.dtype == right.dtype and torch.equal(left, right)
    elif isinstance(left, dict):
        assert left.keys() == right.keys()
        assert getattr(left, "sample_ids", None) == getattr(right, "sample_ids", None)
        for key in left:
            assert_same(left[key], right[key])
    elif isinstance(left, list):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    else:
        assert left == right


TEXT = [0]


def state_after(count, settings, job=ONE, rank=0, **options):
    with MimoLoader(settings, job, rank, **options) as loader:
        take(loader, count)
        return loader.state_dict()


def begin_as_earlier_releases(monkeypatch):
    """New runs get the blend's order that only older states have."""
    new = Stream.of
    monkeypatch.setattr(Stream, "of", lambda *arguments: new(*arguments).as_begun(True, False))


def flat(steps):
    return [i for step in steps for i in step]


def damaged():
    source = rows(12)
    source[1]["answer"] = None
    source[3]["images"] = [b"not an image"]
    source[10]["question"] = "<image><image>"
    return source
