"""Loaders to measure. Each takes a `Job` and yields (sample numbers, batch), without end."""

import functools
import io
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoProcessor

import common
from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader, OrderConfig, WorkerConfig
from mimo_loader.models import processor as processors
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
    rows: list  # each with an image's path, a question and an answer

    def prepare(self):
        """Write the rows as JSON Lines for us, and as the prepared WebDataset that Energon needs."""
        from megatron.energon.epathlib import EPath
        from megatron.energon.flavors import BaseWebdatasetFactory

        common.write_rows(self.folder / "rows.jsonl", self.rows * 10)
        members = []
        for number, row in enumerate(self.rows):
            members += [
                (f"{number}.image", Path(row["image"]).read_bytes()),
                (f"{number}.row", json.dumps(row).encode()),
            ]
        (self.folder / "0.tar").write_bytes(tar_bytes(members))
        BaseWebdatasetFactory.prepare_dataset(
            EPath(self.folder), ["0.tar"], split_parts_ratio=[("train", 1)], workers=1
        )
        kind = "__module__: megatron.energon\n__class__: CrudeWebdataset\nsubflavors: {}\n"
        (self.folder / ".nv-meta" / "dataset.yaml").write_text(kind)


class Stock:
    """A map-style dataset and a collate function, as people write them."""

    def __init__(self, job, pixels=True):
        self.rows, self.pixels, self.processor = job.rows, pixels, load(job.processor)

    def __len__(self):
        return 10 * len(self.rows)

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


def energon(job, workers):
    from megatron import energon as e

    stock = Stock(job)

    @e.stateless
    def cook(sample):
        image = Image.open(io.BytesIO(sample["image"]))
        image.load()
        return {**e.basic_sample_keys(sample), "sample": (int(sample["__key__"].rpartition("/")[2]), image)}

    class Encoder(e.TaskEncoder):
        decoder, cookers = None, (e.Cooker(cook),)

        def batch(self, samples):
            return {"batch": stock.collate([sample["sample"] for sample in samples])}

    dataset = e.get_train_dataset(
        job.folder,
        worker_config=e.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=BATCH,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
    )
    yield from (batch["batch"] for batch in e.get_loader(dataset))


def ours(job, workers, kind="thread", rank=0, layout=PAIR, size=BATCH, finish=True, **options):
    processors._loaded.clear()  # no loader may profit from the sizes that another has met
    config = LoaderConfig(
        dataset=DatasetConfig(path=job.folder / "rows.jsonl"),
        processor=job.processor,
        seq_length=16384,
        micro_batch_size=size,
        order=OrderConfig(dataloader_type="single"),
        workers=WorkerConfig(num_workers=workers, kind=kind, **{"start_method": "fork", **options}),
    )
    with MimoLoader(config, layout, rank) as loader:
        adapter = common.image_adapter(loader)
        if not finish:
            common.leave_out_finishing(loader)
        for batch in loader:
            names = {theirs: stock for stock, theirs in adapter.megatron_names.items()}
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
        if tensor is not None and not torch.equal(tensor, expected[name].to(tensor.dtype)):
            raise AssertionError(f"{name} differs from the stock processor's")
