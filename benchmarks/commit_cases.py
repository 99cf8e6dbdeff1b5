"""The runs that `against_commit.py` compares, and their inputs. Paths start from the inputs' folder.

Both checkouts import this file, so only `make_inputs` may use more than mimo_loader's public names.
"""

import dataclasses
import itertools
import json
from pathlib import Path

import numpy as np
import torch
from PIL import ImageEnhance

from mimo_loader import ImageFamily, Layout, LoaderConfig, MimoLoader

LAYOUTS = {
    "one": ["language=dp=1"],
    "unsplit": ["language=dp=2"],
    "pair": ["images=dp=1", "language=dp=1"],
    "uneven": ["images=dp=1", "language=dp=2"],
    "split": ["images=dp=2", "language=dp=3"],
    "pipelined": ["images=pp=2,dp=1", "language=pp=3,dp=2"],
    "tp-cp": ["images=tp=2,dp=1", "language=tp=2,cp=2,dp=1"],
    "colocated": ["images=dp=3,tp=2,rank_offset=0", "language=dp=2,tp=3,rank_offset=0"],
    "film": ["video=dp=1", "language=dp=1"],
    "sound": ["audio=dp=1", "language=dp=1"],
    "three": ["images=dp=1", "audio=dp=1", "language=dp=1"],
    "four": ["images=dp=2", "video=dp=1", "audio=dp=3", "language=pp=2,dp=1"],
    "three-colocated": ["images=dp=2,rank_offset=0", "audio=tp=2,rank_offset=0", "language=dp=2,rank_offset=0"],
}


@dataclasses.dataclass
class Case:
    settings: dict
    layout: str = "split"
    steps: int = 9
    arguments: dict = dataclasses.field(default_factory=dict)  # MimoLoader's; `source` names a file of rows
    before: dict | None = None  # the run resumes one that had these settings instead
    skip: int = 0  # global batches, at the start

    @property
    def ranks(self):
        return range(Layout.parse(LAYOUTS[self.layout]).world_size)

    def open(self, rank, cache, **changes):
        defaults = {"processor": "bytes", "micro_batch_size": 6, "workers": {"num_workers": 0}, "cache_dir": str(cache)}
        config, arguments = LoaderConfig.from_dict(defaults | self.settings | changes), dict(self.arguments)
        if "source" in arguments:
            arguments["source"] = list(map(json.loads, Path(arguments["source"]).read_text().splitlines()))
        return MimoLoader(config, Layout.parse(LAYOUTS[self.layout]), rank, **arguments)


def is_even(row):
    return int(row["question"].split()[1].rstrip("?")) % 2 == 0


def reword(row, rng):
    return {**row, "question": row["question"] + "?" * rng.integers(1, 9)}


def brighten(image, rng):
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.5, 1) + torch.rand(()).item())


def scale(values, rng):
    return (values * rng.uniform(0.2, 0.9)).astype(values.dtype)


class OwnPositions(ImageFamily):
    def positions(self, input_ids, sizes):
        return np.stack([np.arange(len(input_ids)) + 1, np.full(len(input_ids), len(sizes))])


class OwnPixels(ImageFamily):
    """For the small LLaVA."""

    def expand(self, sizes):
        return ["<image>" * 16] * len(sizes)

    def resize(self, pixels):
        planes = torch.from_numpy(pixels).permute(2, 0, 1)
        return self.processor.image_processor(planes, do_rescale=False, do_normalize=False)["pixel_values"][0].numpy()

    def finish(self, samples, device):
        images = [torch.from_numpy(image) for sample in samples for image in sample]
        options = {"do_resize": False, "do_center_crop": False, "device": device, "return_tensors": "pt"}
        return dict(self.processor.image_processor(images, **options))


def data(name, **options):
    return {"dataset": {"path": f"data/{name}/train.jsonl", **options}}


QA, DAMAGED = data("qa"), data("damaged") | {"on_bad_sample": "skip"}
JSONL, TAR, PARQUET = QA["dataset"], {"path": "data/shards/*.tar"}, {"path": "data/qa.parquet"}
BLEND = {"dataset": [JSONL | {"weight": 3}, TAR | {"weight": 1, "label": "tar"}, PARQUET | {"weight": 2}]}
SCHEDULED = {"dataset": [JSONL | {"weight": 3, "weight_schedule": {15: 1, 40: 0}}, TAR | {"weight": 1}]}
SINGLE = {"order": {"dataloader_type": "single"}}
ORIGIN = {"origin_framework": "megatron-lm", "origin_dp_size": 2, "origin_micro_batch_size": 6}
ORDERS = {
    "full": {"order": {"seed": 7}},
    "block": {"order": {"shuffle": "block", "block_size": 4}},
    "lanes": {"order": {"shuffle": "block", "block_size": 2, "keep_lanes": True}},
    "single": SINGLE,
    "megatron": {"order": {"shuffle": "megatron"}},
}
PACKED = {"packing": "full", "pack_window": 20, "seq_length": 170}
PACKINGS = {"none": {}, "in_batch": {"packing": "in_batch"}, "full": PACKED}
BALANCED = {"balance": True, "global_batch_size": 18}
FEW_PACKS = PACKED | {"balance": True, "micro_batch_size": 4, "global_batch_size": 8}
TRANSFORMERS = {"batch_format": "transformers"}
TRANSFORMS = {"transform": "commit_cases:reword", "image_transform": "commit_cases:brighten"}
CLIP_TRANSFORMS = {"video_transform": "commit_cases:scale", "audio_transform": "commit_cases:scale"}
FEW_FRAMES = {"fps": 2, "size": {"shortest_edge": 56 * 56, "longest_edge": 128 * 128}}
OMNI = {"processor": "omni-bytes", "processor_kwargs": {"videos_kwargs": FEW_FRAMES}}
SMOLVLM2 = {"processor_kwargs": {"backend": "torchvision", "image_seq_len": 16}}


def plans():
    for order, packing in itertools.product(ORDERS, PACKINGS):
        settings = QA | ORDERS[order] | PACKINGS[packing]
        yield f"order/{order}/{packing}", Case(settings)
        yield (
            f"balance/{order}/{packing}",
            Case(settings | BALANCED | ({"seq_length": 130} if packing == "full" else {})),
        )
    for name, sharding in {"sharded": True, "unsharded": False}.items():
        order = {"shuffle": "megatron", "data_sharding": sharding, **ORIGIN}
        yield f"order/origin/{name}", Case(QA | {"order": order}, arguments={"consumed_samples": 12})
    plans = {"plain": {}, "block": ORDERS["block"], "packed": PACKED | BALANCED, "lanes": PACKED | ORDERS["lanes"]}
    for name, plan in plans.items():
        yield f"blend/weights/{name}", Case(BLEND | plan, steps=12)
        yield f"blend/schedule/{name}", Case(SCHEDULED | plan, steps=12)
        before = {"dataset": [TAR | {"weight": 5}, JSONL | {"weight": 1}]}
        yield f"blend/changed/{name}", Case(BLEND | plan, "pair", before=before)
        yield (
            f"resized/{name}",
            Case({"dataset": [JSONL, TAR]} | plan, "pair", before={"micro_batch_size": 2, "global_batch_size": 6}),
        )
    yield "blend/lengths", Case({"dataset": [JSONL, PARQUET]}, steps=12)


def controls():
    controls = {
        "filter": data("qa", filter={"answer": {"not": ["Answer 0.", "Answer 11."]}}),
        "filter-function": data("qa", filter="commit_cases:is_even"),
        "holdout": data("qa", holdout=0.3, holdout_by="answer"),
        "holdout-by": data("qa", holdout=0.3, holdout_by="question", holdout_seed=3),
        "slice": data("qa", split="train[10%:80%]"),
        "transform": data("qa", pack_margin=8, **TRANSFORMS),
        "exclude": QA | {"exclude_samples": [0, 5, 17]},
        "drop": data("qa", overlong="drop") | {"seq_length": 75},
        "truncate": data("text", overlong="truncate") | {"seq_length": 56},
        "bad-rows": DAMAGED,
        "verified": DAMAGED | {"verify_index": True},
    }
    for name, settings in controls.items():
        yield f"control/{name}/plain", Case(settings, "pair")
        yield f"control/{name}/packed", Case(FEW_PACKS | settings, "uneven")
    for name, plan in {"plain": {}, "packed": FEW_PACKS}.items():
        yield f"control/skip/{name}", Case(QA | plan, "uneven", skip=2)
        for control in ("holdout", "filter", "transform", "bad-rows"):
            case = Case(controls[control] | plan, "uneven", arguments={"evaluation": True})
            yield f"evaluation/{control}/{name}", case
    yield (
        "evaluation/blend",
        Case({"dataset": [JSONL | {"holdout": 0.3, "holdout_by": "answer"}, TAR]}, arguments={"evaluation": True}),
    )
    yield "control/in-memory", Case({"dataset": {"image_root": "data/qa"}}, arguments={"source": JSONL["path"]})


def batches():
    for layout, packing in itertools.product(["unsplit", "pipelined", "tp-cp", "colocated"], PACKINGS):
        yield f"layout/{layout}/{packing}", Case(QA | PACKINGS[packing], layout, 3)
    for layout in ("unsplit", "pipelined", "colocated"):
        yield f"layout/{layout}/balanced", Case(QA | BALANCED, layout, 4)
        yield f"layout/{layout}/bad-rows", Case(DAMAGED, layout, 3)
    for packing, settings in PACKINGS.items():
        yield f"format/transformers/{packing}", Case(QA | TRANSFORMERS | settings, "unsplit", 3)
    options = {
        "padded": {"pad_to_seq_length": True, "seq_length": 170},
        "mtp": {"mtp": True, "encoder_key": "tower"},
        "bfloat16": {"pixel_dtype": "bfloat16"},
        "unscalable": {"scalable_dp": False},
        "indexed": {"use_index": True},
    }
    for name, settings in options.items():
        yield f"format/{name}", Case(QA | settings, "pipelined", 2)
    for kind in ("thread", "process"):
        workers = {"num_workers": 2, "kind": kind, "start_method": "fork" if kind == "process" else None}
        yield f"workers/{kind}", Case(BLEND | PACKED | {"workers": workers}, "pair", 3)


def families():
    small = ["qwen2.5", "qwen3", "qwen3.5", "smolvlm", "smolvlm2", "llava", "llava-next", "gemma3", "qwen3-omni"]
    nine = ["LLaVA", "LLaVA-OneVision", "Gemma 3", "Gemma 4", "InternVL", "Pixtral", "GLM-4V", "Llama 4"]
    nine = [f"full-{name.lower().replace(' ', '')}" for name in [*nine, "Qwen2.5-Omni"]]
    chosen = {name: {"processor": name} for name in [*small, *nine, "full-smolvlm"]}
    chosen |= {own: {"processor": "llava", "family": f"commit_cases:{own}"} for own in ("OwnPositions", "OwnPixels")}
    chosen["smolvlm2"] |= SMOLVLM2
    for name, family in chosen.items():
        steps = 1 if name == "full-smolvlm" else 2  # it makes up to 17 large tiles of any image
        settings = family | SINGLE | {"micro_batch_size": 2, "seq_length": 32768}
        yield f"family/{name}/megatron", Case(settings | data("chats"), "pair", steps)
        yield f"family/{name}/transformers", Case(settings | data("chats") | TRANSFORMERS, "one", steps)
        if name in small:
            yield f"family/{name}/packed", Case(settings | data("chats") | {"packing": "in_batch"}, "pair", 2)
            for way, reduced in {"whole": False, "reduced": True}.items():
                yield f"jpeg/{name}/{way}", Case(settings | data("large") | {"reduced_jpeg": reduced}, "pair", 1)


def clips():
    watching = ["qwen2.5", "qwen3", "qwen3.5", "smolvlm2", "full-qwen2.5-omni", "qwen3-omni", "full-gemma4"]
    listening = ["qwen2-audio", "full-qwen2.5-omni", "qwen3-omni", "full-gemma4"]
    for kind, names, layout in (("video", watching, "film"), ("audio", listening, "sound")):
        for name in names:
            settings = data(kind) | SINGLE | {"processor": name, "micro_batch_size": 2, "seq_length": 32768}
            settings |= SMOLVLM2 if name == "smolvlm2" else {}
            yield (
                f"{kind}/{name}/megatron",
                Case(settings, "three" if "gemma" in name and kind == "audio" else layout, 1),
            )
            yield f"{kind}/{name}/transformers", Case(settings | TRANSFORMERS, "one", 1)
    for name in ("omni-bytes", "qwen3-omni"):
        settings = data("films") | OMNI | {"processor": name, "use_audio_in_video": True, "micro_batch_size": 2}
        yield f"film/{name}/megatron", Case(settings, "three", 2)
        yield f"film/{name}/indexed", Case(settings | {"use_index": True, "packing": "in_batch"}, "three", 2)
        yield f"film/{name}/transformers", Case(settings | TRANSFORMERS, "one", 2)
    mixed = data("mixed") | OMNI
    for layout in ("three", "four", "three-colocated", "unsplit"):
        yield f"mixed/{layout}", Case(mixed, layout, 2)
    yield "mixed/packed", Case(mixed | FEW_PACKS | {"seq_length": 180}, "three-colocated", 3)
    yield "mixed/transformers", Case(mixed | TRANSFORMERS | {"packing": "in_batch"}, "unsplit", 2)
    yield "mixed/transform", Case(mixed | data("mixed", **TRANSFORMS, **CLIP_TRANSFORMS), "three", 2)


CASES = dict(itertools.chain(plans(), controls(), batches(), families(), clips()))

# Timed on every rank. A round is `steps` batches, and about one pass, so that it includes the planning.
_PHOTOS = data("photos") | {"seq_length": 8192}
TIMED = {
    "qwen2.5": Case(_PHOTOS | {"processor": "qwen2.5"}, "pair", 2),
    "qwen3": Case(_PHOTOS | {"processor": "qwen3"}, "pair", 2),
    "smolvlm": Case(_PHOTOS | {"processor": "full-smolvlm", "micro_batch_size": 1}, "pair", 1),
    "video": Case(data("video") | {"processor": "qwen3", "seq_length": 8192}, "film", 1),
    "audio": Case(data("audio") | {"processor": "qwen2-audio"}, "sound", 1),
    "packed": Case(QA | PACKED | BALANCED | {"processor": "qwen2.5", "seq_length": 100}, "uneven", 3),
    "text": Case(data("text") | {"processor": "qwen2.5"}, "one", 6),
}


def make_inputs(folder, tiny):
    _make_first_processors(folder)
    if not tiny:
        _make_other_processors(folder)
    _make_data(folder / "data")


def _make_first_processors(folder):
    import shutil

    from support import loading, processors
    from support.clips import omni_config

    processors.qwen().save_pretrained(folder / "qwen2.5")
    shutil.copytree(loading.config().processor, folder / "bytes")
    shutil.copytree(omni_config().processor, folder / "omni-bytes")


def _make_other_processors(folder):
    from support import families, processors

    made = {
        "qwen3": processors.qwen("qwen3_vl"),
        "qwen3.5": processors.qwen("qwen3_5_think"),
        "smolvlm": processors.small_smolvlm(),
        "smolvlm2": processors.smolvlm2(),
        "llava": processors.llava(),
        "llava-next": processors.llava_next(),
        "gemma3": processors.gemma3(),
        "qwen2-audio": processors.qwen2_audio(),
        "qwen3-omni": processors.omni(3),
        "full-smolvlm": processors.smolvlm(),
    }
    made |= {f"full-{name.lower().replace(' ', '')}": make() for name, make in families.NINE.items()}
    for name, processor in made.items():
        processor.save_pretrained(folder / name)


def _make_data(folder):
    from support import clips, formats
    from support.loading import damaged, encoded, picture, rows, write_jsonl

    def with_jpegs(*sizes):
        images = [encoded(picture(seed, *size), "JPEG") for seed, size in enumerate(sizes)]
        return {"images": images, "question": "Compare, naïvely: 東京", "answer": "Ünï 🙂\nTwo lines"}

    write_jsonl(folder / "qa", rows(37, size=(30, 50)))
    write_jsonl(folder / "text", rows(37, images=(0,)))
    for number in range(2):
        formats.write_tar(folder / "shards" / f"{number}.tar", rows(9, size=(60, 30), start=50 + 9 * number))
    formats.write_parquet(folder / "qa.parquet", rows(13, size=(40, 40), start=100))
    cut = with_jpegs((200, 150))
    write_jsonl(folder / "damaged", [*damaged(), {**cut, "images": [cut["images"][0][:-900]]}, *rows(12, start=12)])
    write_jsonl(folder / "large", [with_jpegs((2400, 1800)), with_jpegs((1001, 1531))])
    write_jsonl(folder / "photos", [with_jpegs((640 - 9 * number, 400 + 7 * number)) for number in range(12)])

    def chat(row, *later):
        texts = ["<image>" * len(row["images"]) + row["question"], row["answer"], *later]
        turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]
        return {"images": row["images"], "messages": turns}

    chats = [chat(with_jpegs((333, 217))), chat(with_jpegs()), chat(with_jpegs((40, 90), (131, 64)))]
    write_jsonl(folder / "chats", [*chats, chat(rows(1)[0], "And then?", "Nothing.")])

    films = clips.mixed_rows(4, ("v", "va", "iv", "v"))
    for seed, row in enumerate(films[:3]):
        row["videos"] = [clips.video(12 + 8 * seed, seed=seed, kind="matroska", seconds_of_sound=1.2 + 0.8 * seed)]
    mixes = {"video": clips.mixed_rows(6, ("v", "vv")), "audio": clips.mixed_rows(6, ("a", "aa")), "films": films}
    for name, source in {**mixes, "mixed": clips.mixed_rows(24)}.items():
        (folder / name).mkdir()
        clips.write_mixed(folder / name, source)
