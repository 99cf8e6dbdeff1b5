"""An encoder rank's CPU time on photographs of 12 megapixels, with and without `reduced_jpeg`."""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

import common
from mimo_loader import MimoLoader
from support import families, loading, oracles, processors

SIZES = [(4000, 3000), (3000, 4000), (4032, 3024)]
PROCESSORS = {
    "Qwen-VL, 1 megapixel": lambda: processors.qwen(max_pixels=1_000_000),
    "Qwen-VL, a quarter": lambda: processors.qwen(max_pixels=250_000),
    "LLaVA": families.llava,
    "Gemma 3": families.gemma3,
}


def mosaics(photo, folder):
    """Copies of the photograph side by side, since enlarging it would leave no fine detail to lose."""
    pixels = np.array(Image.open(photo).convert("RGB"))
    for number, (width, height) in enumerate(SIZES):
        tiled = np.tile(pixels, (height // len(pixels) + 1, width // pixels.shape[1] + 1, 1))
        Image.fromarray(tiled[3 : height + 3, 5 : width + 5]).save(folder / f"{number}.jpg", quality=90)
        yield {"image": str(folder / f"{number}.jpg"), "question": "What is this?", "answer": "A mosaic."}


def decibels(exact, reduced, scale):
    """Peak signal to noise, of tensors in which `scale` stands for the whole range of a pixel."""
    return 10 * math.log10(scale**2 / (exact - reduced).square().mean())


def compare(path, stock, repeats):
    def loader(reduced):
        config = loading.config(path, processor=stock, micro_batch_size=len(SIZES), reduced_jpeg=reduced)
        return MimoLoader(config, loading.layout(1, 1), 0).stream()

    def with_stock():
        images = [Image.open(json.loads(row)["image"]) for row in Path(path).read_text().splitlines()]
        return oracles.stock_batch(stock, [oracles.chat("What is this?", "A mosaic.", [image]) for image in images])

    def least():
        """The decoder's smallest output. It must still unpack every coefficient."""
        files = Path(path).parent.glob("*.jpg")
        return [simplejpeg.decode_jpeg(file.read_bytes(), min_height=1, min_width=1) for file in files]

    ways = [with_stock, loader(False).__next__, loader(True).__next__, least]
    cpu = [[] for _ in ways]
    for _ in range(repeats + 1):
        batches = []
        for way, own in zip(ways, cpu, strict=True):
            began = time.process_time()
            batches.append(way())
            own.append(1e3 * (time.process_time() - began) / len(SIZES))
    batches = batches[1:3]
    loading.assert_same(*(batch["input_ids"] for batch in batches))
    pixels = [max(loading.pixels(batch).values(), key=torch.numel) for batch in batches]
    quality = decibels(*pixels, 1 / max(stock.image_processor.image_std))
    ratios = [[slow / reduced for slow, reduced in zip(own, cpu[2], strict=True)][1:] for own in cpu[:2]]
    return [*(f"{statistics.median(own[1:]):.0f}" for own in cpu), *map(common.spread, ratios), f"{quality:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", help="any sharp photograph")
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(common.hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        path = common.write_rows(Path(folder) / "rows.jsonl", mosaics(args.photo, Path(folder)))
        table = [[name, *compare(path, make(), args.repeats)] for name, make in PROCESSORS.items()]
    times = ["stock processor", "ours", "ours, reduced", "decoding to an eighth"]
    common.show(["CPU ms a sample", *times, "stock over reduced", "ours over reduced", "dB"], table)


if __name__ == "__main__":
    main()
