"""Samples indexed in a second of CPU on one core, by this checkout and by another, which must measure them alike.

python benchmarks/indexing.py main
python benchmarks/indexing.py ../other-checkout --data VQA_RAD
"""

import argparse
import gc
import io
import json
import os
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

from against_commit import ENVIRONMENT, ROOT, Checkout, digest, median_interval, unpacked

CHUNK_ROWS, IMAGES = 128, 256

# These run in a checkout's own process, in the folder of the inputs.


def make_inputs(count, vqa_rad):
    """Each dataset's path by its name, and the processors' names, which are their folders too."""
    from pydoc_data.topics import topics

    import pyarrow
    import pyarrow.parquet
    from PIL import Image

    import common
    from support import formats, processors

    draw = random.Random(0)
    sentences = re.findall(r"[A-Z][a-z ,]{30,150}\.", " ".join(" ".join(topics.values()).split()))

    def prose(most):
        return " ".join(draw.choices(sentences, k=draw.randint(1, most)))

    def photograph():
        size, file = (draw.randint(300, 1200), draw.randint(300, 1200)), io.BytesIO()
        Image.frombytes("RGB", (16, 16), draw.randbytes(768)).resize(size).save(file, "JPEG")
        return file.getvalue()

    def chat(path):
        """As in LLaVA's mix: one image, and one to seven rounds."""
        turns = [turn for _ in range(draw.randint(1, 7)) for turn in (("human", prose(1)), ("gpt", prose(4)))]
        turns[0] = "human", f"<image>\n{turns[0][1]}"
        return {"image": path, "conversations": [{"from": role, "value": text} for role, text in turns]}

    photographs = [photograph() for _ in range(IMAGES)]
    images = [photographs[number % IMAGES] for number in range(count)]
    pairs = [{"question": prose(1), "answer": prose(1)} for _ in images]
    files, members = [], []
    for number, (image, pair) in enumerate(zip(images, pairs, strict=True)):
        for name in (f"{number}.jpg", f"chat{number}.jpg"):  # no file comes twice, so every header is read
            Path(name).write_bytes(image)
        files.append({"image": f"{number}.jpg", **pair})
        members += [(f"{number}.jpg", image), (f"{number}.json", json.dumps(pair).encode())]
    Path("qa.tar").write_bytes(formats.tar_bytes(members))
    rows = [{"image": {"bytes": image, "path": None}, **pair} for image, pair in zip(images, pairs, strict=True)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "qa.parquet", row_group_size=100)
    datasets = {
        "questions, JPEG files": common.write_rows("qa.jsonl", files),
        "questions, tar": "qa.tar",
        "questions, Parquet": "qa.parquet",
        "chats, JPEG files": common.write_rows("chats.jsonl", [chat(f"chat{number}.jpg") for number in range(count)]),
    }
    if vqa_rad:
        datasets["VQA-RAD"] = common.write_rows("vqa_rad.jsonl", common.vqa_rad(vqa_rad))
    makers = {"Qwen-VL": processors.qwen, "SmolVLM": processors.smolvlm}
    for name, make in makers.items():
        make().save_pretrained(name)
    for file in Path().glob("*.jpg"):  # the first read sets its access time, which one checkout would pay for
        file.read_bytes()
    return datasets, list(makers)


def start(path, processor, cache):
    """The dataset's number of rows. Both checkouts share a core, so that they also share its neighbours."""
    from mimo_loader import DatasetConfig, LoaderConfig
    from mimo_loader.chat_source.source import ChatSource

    global source
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    settings = {"processor": processor, "cache_dir": cache, "micro_batch_size": 1, "seq_length": 8192}
    source = ChatSource(LoaderConfig(dataset=DatasetConfig(path=path), **settings))
    scan(0)
    gc.collect()
    gc.freeze()
    return source.reader.catalog.rows


def scan(first):
    """Samples a second in one chunk, and a digest of their measures."""
    from mimo_loader.index.scan import ScanTask

    began = time.process_time()
    found = ScanTask(range(first, first + CHUNK_ROWS), False).run(source, lambda sample_id: None)
    rate = CHUNK_ROWS / (time.process_time() - began)
    if found.faults:
        raise ValueError(found.faults[0].message)
    return rate, digest(b"".join(own.tobytes() for own in (found.text, *found.media.values(), *found.shapes.values())))


# The rest runs in the first process.


def compare(sides, path, processor, scratch):
    """A row's cells. Each ratio is of one chunk, measured moments apart, so a slow spell falls on both."""
    for label, side in sides.items():
        rows = side.call(start, path, processor, str(scratch / f"cache of {label}"))
    rates = {label: [] for label in sides}
    for number in range(1, rows // CHUNK_ROWS):
        digests = set()
        for label in sorted(sides, reverse=number % 2):
            rate, measures = sides[label].call(scan, number * CHUNK_ROWS)
            rates[label].append(rate)
            digests.add(measures)
        if len(digests) > 1:
            raise SystemExit(f"The checkouts measure chunk {number} of {path} differently with {processor}.")
    ratios = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    medians = [f"{statistics.median(values):,.0f}" for values in rates.values()]
    return [*medians, f"{statistics.median(ratios):.2f}", "{:.2f}-{:.2f}".format(*median_interval(ratios))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", help="a checkout's folder, or a commit")
    parser.add_argument("--data", type=os.path.abspath, help="a VQA-RAD folder, to index too")
    parser.add_argument("--rows", type=int, default=4096, help="of each generated dataset")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ.update(ENVIRONMENT)
        with Checkout(ROOT, scratch) as maker:
            datasets, processors = maker.call(make_inputs, args.rows, args.data)
        print("| processor | data | other, samples a second | this | this / other | 95% interval |")
        print("| --- " * 6 + "|")
        for processor in processors:  # in new processes, which remember no file's header
            with Checkout(unpacked(args.other, scratch), scratch) as other, Checkout(ROOT, scratch) as this:
                for name, path in datasets.items():
                    cells = compare({"other": other, "this": this}, path, processor, scratch)
                    print("| " + " | ".join([processor, name, *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
