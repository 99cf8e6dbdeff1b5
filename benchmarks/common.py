"""What the benchmarks share. Importing it makes the tests' `support` package importable."""

import json
import logging
import os
import platform
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from mimo_loader.cli.console import quieten  # noqa: E402

quieten()
logging.getLogger("mimo_loader").setLevel(logging.ERROR)
OURS, OTHERS = "#1b6fd1", "#9aa3b2"


def hardware():
    info = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in info if "model name" in line), platform.machine())
    return f"{os.cpu_count()} cores of {name}, Python {platform.python_version()}"


def show(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def spread(values, digits=1):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def image_adapter(loader):
    return loader._source.reader.processor.family.adapters["images"]


def leave_out_finishing(loader):
    """On a GPU host, the device does this step."""
    image_adapter(loader).finish = lambda joined, target: {}


def vqa_rad(folder, test=None):
    """VQA-RAD's rows with absolute image paths: all of them, or only those in or outside its test split."""
    folder = Path(folder).absolute()
    return [
        {"image": str(folder / "images" / row["image_name"]), "question": row["question"], "answer": row["answer"]}
        for row in json.loads((folder / "vqa_rad.json").read_text())
        if test is None or row["phrase_type"].startswith("test") == test
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def figure(*shape, **options):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "font.size": 10})
    return pyplot.subplots(*shape, layout="constrained", **options)


def save_figure(picture, name):
    picture.savefig(ROOT / "docs" / "img" / f"{name}.png", dpi=110)


def photographs(folder, count):
    """Rows with generated JPEGs from 0.3 to 12 megapixels, whose detail compresses about as a camera's does."""
    import numpy as np
    from PIL import Image

    random, rows = np.random.default_rng(0), []
    for number, pixels in enumerate(random.permutation(np.geomspace(0.3e6, 12e6, count))):
        size = (round((pixels * 4 / 3) ** 0.5), round((pixels * 3 / 4) ** 0.5))[:: 1 if number % 3 else -1]
        image = Image.new("RGB", (4, 4), "grey")
        for scale, weight in ((200, 0.9), (24, 0.3), (3, 0.12)):
            shape = (size[1] // scale + 1, size[0] // scale + 1, 3)
            layer = Image.fromarray(random.integers(0, 256, shape, np.uint8))
            image = Image.blend(image.resize(layer.size), layer, weight)
        image.resize(size).save(Path(folder) / f"{number}.jpg", quality=90)
        rows.append({"image": f"{folder}/{number}.jpg", "question": "What is in this photograph?", "answer": "Noise."})
    return rows
