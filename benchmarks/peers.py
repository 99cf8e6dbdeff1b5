"""Loaders to measure. Each takes a `Job` and yields (sample numbers, batch), without end."""

import contextlib
import functools
import io
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoProcessor

import common
from mimo_loader import DatasetConfig, Layout, LoaderConfig, OrderConfig, WorkerConfig
from support import oracles
from support.formats import tar_bytes

PAIR = Layout.parse(["images=dp=1", "language=dp=1"])
WHOLE_JOB = Layout.parse(["images=dp=2", "language=pp=2,dp=3"])
BATCH = 6


load = functools.cache(AutoProcessor.from_pretrained)


@dataclass(frozen=True)
class Job:
    folder: Path
    processor: str
    rows: list  # each with an image's path, a question and an answer; the folder has them as rows.jsonl


class Stock:
    """A map-style dataset and a collate function, as people write them."""

    def __init__(self, job, pixels=True):
        self.rows, self.pixels, self.processor = job.rows, pixels, load(job.processor)

    def __len__(self):
        return 20 * len(self.rows)  # so that one epoch outlasts any run

    def __getitem__(self, number):
        number %= len(self.rows)
        image = Image.open(self.rows[number]["image"])
        if self.pixels:
            image.load()
        return number, image

    def collate(self, samples):
        numbers = [number for number, _ in samples]
        chats = [oracles.chat(self.rows[n]["question"], self.rows[n]["answer"], [image]) for n, image in samples]
        if self.pixels:
            return numbers, dict(oracles.stock_batch(self.processor, chats))
        # As Megatron-Bridge's Qwen example does on language ranks: placeholders from the image's size.
        images, token = self.processor.image_processor, self.processor.image_token
        counts = [images.get_number_of_image_patches(*image.size[::-1]) // images.merge_size**2 for _, image in samples]
        texts = [
            t.replace(token, token * n) for t, n in zip(self.processor.apply_chat_template(chats), counts, strict=True)
        ]
        return numbers, dict(self.processor.tokenizer(texts, padding=True, return_tensors="pt"))


def data_loader(job, workers, size=BATCH, share=None, pixels=True):
    """`share` is a (DP size, DP rank) of Megatron-Bridge's canonical sampler."""
    stock = Stock(job, pixels)
    options = {"batch_size": size}
    if share:
        options = {"batch_sampler": oracles.bridge_sampler(len(stock), size, (2, 3), *share, kind="single")}
    yield from DataLoader(stock, num_workers=workers, collate_fn=stock.collate, **options)


def spdl(job, workers):
    """Threads, with Pillow as the decoder: SPDL's own is FFmpeg, whose pixels differ."""
    from spdl.pipeline import PipelineBuilder

    stock = Stock(job)
    builder = PipelineBuilder().add_source(range(len(stock)))
    builder.pipe(stock.__getitem__, concurrency=workers, output_order="input").aggregate(BATCH)
    pipeline = builder.pipe(stock.collate, concurrency=workers, output_order="input").add_sink(2)
    with (pipeline := pipeline.build(num_threads=workers)).auto_stop():
        yield from pipeline


def prepare_for_energon(folder, samples):
    """Write the prepared WebDataset that Energon needs. A sample is its files' bytes by their suffixes."""
    from megatron.energon.epathlib import EPath
    from megatron.energon.flavors import BaseWebdatasetFactory

    members = [(f"{n}.{suffix}", data) for n, sample in enumerate(samples) for suffix, data in sample.items()]
    folder.mkdir()
    (folder / "0.tar").write_bytes(tar_bytes(members))
    with contextlib.redirect_stdout(io.StringIO()):
        BaseWebdatasetFactory.prepare_dataset(EPath(folder), ["0.tar"], split_parts_ratio=[("train", 1)], workers=1)
    kind = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset", "subflavors": {}}
    (folder / ".nv-meta" / "dataset.yaml").write_text(json.dumps(kind))


def energon_batches(folder, load, collate, size, workers):
    """`load` gets each of the folder's samples, and `collate` a list of what that gave."""
    from megatron import energon as e

    @e.stateless
    def cook(sample):
        return {**e.basic_sample_keys(sample), "loaded": load(sample)}

    class Encoder(e.TaskEncoder):
        decoder, cookers = None, (e.Cooker(cook),)

        def batch(self, samples):
            return {"batch": collate([sample["loaded"] for sample in samples])}

    with contextlib.redirect_stdout(io.StringIO()):
        dataset = e.get_train_dataset(
            folder,
            worker_config=e.WorkerConfig(rank=0, world_size=1, num_workers=workers),
            batch_size=size,
            shuffle_buffer_size=None,
            max_samples_per_sequence=None,
            task_encoder=Encoder(),
        )
    yield from (batch["batch"] for batch in e.get_loader(dataset))


def energon(job, workers):
    def load(sample):
        image = Image.open(io.BytesIO(sample["image"]))
        image.load()
        return int(sample["__key__"].rpartition("/")[2]), image

    return energon_batches(job.folder / "energon", load, Stock(job).collate, BATCH, workers)


def ours(job, workers, kind="thread", rank=0, layout=PAIR, size=BATCH, finish=True):
    config = LoaderConfig(
        dataset=DatasetConfig(path=job.folder / "rows.jsonl"),
        processor=job.processor,
        seq_length=16384,
        micro_batch_size=size,
        order=OrderConfig(dataloader_type="single"),
        workers=WorkerConfig(num_workers=workers, kind=kind, start_method="fork"),
    )
    with common.fresh_loader(config, layout, rank, finish) as loader:
        names = {theirs: stock for stock, theirs in common.adapters(loader)["images"].megatron_names.items()}
        for batch in loader.stream():
            pixels = next(iter(batch["modality_inputs"]["images"].values())) if batch["modality_inputs"] else {}
            fields = {"input_ids": batch["input_ids"], **{names.get(k, k): v for k, v in pixels.items()}}
            yield [number % len(job.rows) for number in batch.sample_ids], fields


def decoding_alone(job):
    from mimo_loader.media.files import EncodedMedia
    from mimo_loader.media.images import Images

    files = [EncodedMedia("", Path(row["image"]).read_bytes()) for row in job.rows]
    images, config = Images(), LoaderConfig(micro_batch_size=1)
    headers = [images.measure(file, config) for file in files]
    for numbers in itertools.batched(itertools.cycle(range(len(files))), BATCH):
        for number in numbers:
            images.decode(files[number], headers[number], config)
        yield numbers, {}


def check(job, numbers, batch):
    """Whatever tensors a loader gave must equal the stock processor's."""
    stock = Stock(job)
    expected = stock.collate([stock[number] for number in numbers])[1]
    for name, tensor in batch.items():
        if tensor is not None:
            common.require_equal(name, tensor, expected[name].to(tensor.dtype))
