"""An encoder rank's CPU time on photographs of 12 megapixels, with and without `reduced_jpeg`."""

import math

import numpy as np
import torch
from PIL import Image

import common
from support import families, loading, oracles, processors

SIZES = np.array([(4000, 3000), (3000, 4000), (4032, 3024)])
PROCESSORS = {
    "Qwen-VL, 1 megapixel": lambda: processors.qwen(max_pixels=1_000_000),
    "Qwen-VL, 0.25 megapixels": lambda: processors.qwen(max_pixels=250_000),
    "LLaVA": families.llava,
    "Gemma 3": families.gemma3,
}


def mosaics(photo, sizes, folder):
    """Copies of the photograph side by side, since enlarging it would leave no fine detail to lose."""
    pixels = np.array(photo.convert("RGB"))
    for number, (width, height) in enumerate(sizes):
        tiled = np.tile(pixels, (height // len(pixels) + 2, width // pixels.shape[1] + 2, 1))
        Image.fromarray(tiled[3 : height + 3, 5 : width + 5]).save(folder / f"{number}.jpg", quality=90)
        yield {"image": str(folder / f"{number}.jpg"), "question": "What is this?", "answer": "A mosaic."}


def decibels(exact, reduced, scale):
    """Peak signal to noise, of tensors in which `scale` stands for the whole range of a pixel."""
    return 10 * math.log10(scale**2 / (exact - reduced).square().mean())


def compare(path, rows, processor, runs):
    def ours(reduced):
        config = loading.config(path, processor=processor, micro_batch_size=len(rows), reduced_jpeg=reduced)
        return common.fresh_loader(config, loading.layout(1, 1)).stream().__next__

    def stock():
        chats = [oracles.chat(row["question"], row["answer"], [Image.open(row["image"])]) for row in rows]
        return oracles.stock_batch(processor, chats)

    cpu, last = common.in_turns({"stock": stock, "exact": ours(False), "reduced": ours(True)}, runs, len(rows))
    loading.assert_same(last["exact"]["input_ids"], last["reduced"]["input_ids"])
    pixels = [max(loading.pixels(last[name]).values(), key=torch.numel) for name in ("exact", "reduced")]
    quality = decibels(*pixels, 1 / max(processor.image_processor.image_std))
    ratios = [common.spread(cpu[name] / cpu["reduced"]) for name in ("stock", "exact")]
    return [*(common.median(own, 0) for own in cpu.values()), *ratios, f"{quality:.0f}"]


def main(args, folder):
    names, sizes, runs = (["LLaVA"], SIZES // 2, 1) if args.tiny else (PROCESSORS, SIZES, 7)
    rows = list(mosaics(Image.open(args.data) if args.data else common.photograph((1800, 1200)), sizes, folder))
    path = common.write_rows(folder / "rows.jsonl", rows)
    table = [[name, *compare(path, rows, PROCESSORS[name](), runs)] for name in names]
    times = ["stock processor, CPU ms a sample", "mimo-loader", "with `reduced_jpeg`"]
    common.show(["model", *times, "stock over reduced", "mimo-loader over reduced", "PSNR, dB"], table)


if __name__ == "__main__":
    common.run(main, __doc__, "any sharp photograph; without it, one is generated")
