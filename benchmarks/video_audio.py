"""CPU time a sample of video and of sound, beside the stock processor called inline, and beside Energon."""

import argparse
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch
from transformers.video_utils import VideoMetadata

import common
from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader, WorkerConfig
from support import clips, processors
from support.formats import tar_bytes

JOB = Layout.parse(["images=dp=1", "audio=dp=1", "language=dp=1"])
RANKS = {"video": 0, "audio": 1, "language": 2}
RUNS = 5


def chat(kind):
    question = {"role": "user", "content": [{"type": kind}, {"type": "text", "text": "What happens?"}]}
    return [question, {"role": "assistant", "content": [{"type": "text", "text": "Little."}]}]


def film(path, seconds, width, height, b_frames):
    """H.264 at 30 frames a second: a generated photograph that the camera pans over, with a little noise."""
    from PIL import Image

    photograph = max((row["image"] for row in common.photographs(path.parent, 2)), key=lambda p: Path(p).stat().st_size)
    wide, random = np.asarray(Image.open(photograph).resize((3 * width, height))), np.random.default_rng(0)
    with av.open(str(path), "w") as out:
        options = {"preset": "veryfast", "bf": str(b_frames)}
        stream = out.add_stream("libx264", 30, options, width=width, height=height)
        for left in np.linspace(0, 2 * width, 30 * seconds).astype(int):
            pixels = wide[:, left : left + width] // 2 + random.integers(0, 12, (height, width, 1), np.uint8)
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        out.mux(stream.encode(None))
    return path


def plain_frames(file, processor):
    """As transformers' own PyAV backend reads a video: the header's count, then every frame up to the last wanted."""
    with av.open(file) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        metadata = VideoMetadata(stream.frames, float(stream.average_rate))
        wanted = metadata.frames_indices = processor.video_processor.sample_frames(metadata).tolist()
        numbered = zip(range(wanted[-1] + 1), container.decode(stream), strict=False)
        return np.stack([clips.as_rgb(frame) for number, frame in numbered if number in wanted]), metadata


def stock_video(file, processor):
    frames, metadata = plain_frames(file, processor)
    text = processor.apply_chat_template(chat("video"))
    return processor(text=text, videos=[frames], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt")


def stock_audio(path, processor):
    wave, text = clips.all_samples(path.read_bytes()), processor.apply_chat_template(chat("audio"))
    return processor(text=text, audio=[wave], sampling_rate=16_000, return_tensors="pt")


def ours(path, kind, processor, rank, finish=True, **options):
    """A function that gives the next batch, of one sample."""
    rows = path.with_suffix(".jsonl")
    if not rows.exists():
        common.write_rows(rows, [{"messages": chat(kind), kind: path.name}] * 8)
    inline = {"workers": WorkerConfig(num_workers=0), "seq_length": 32_768, "micro_batch_size": 1}
    config = LoaderConfig(dataset=DatasetConfig(path=rows), processor=processor, **inline, **options)
    loader = MimoLoader(config, JOB, RANKS[rank])
    if not finish:
        for adapter in loader._source.reader.processor.family.adapters.values():
            adapter.finish = lambda joined, device: {}
    return loader.stream().__next__


def energon(path, processor):
    """With its own decoder, which seeks to the wanted frames, and then the stock processor."""
    from megatron import energon as e
    from megatron.energon.av import AVDecoder
    from megatron.energon.epathlib import EPath
    from megatron.energon.flavors import BaseWebdatasetFactory

    folder = path.with_suffix(".energon")
    folder.mkdir()
    (folder / "0.tar").write_bytes(tar_bytes([(f"{number}.clip", path.read_bytes()) for number in range(4)]))
    BaseWebdatasetFactory.prepare_dataset(EPath(folder), ["0.tar"], split_parts_ratio=[("train", 1)], workers=1)
    kind = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset", "subflavors": {}}
    (folder / ".nv-meta" / "dataset.yaml").write_text(json.dumps(kind))

    @e.stateless
    def cook(sample):
        decoder = AVDecoder(io.BytesIO(sample["clip"]))
        about = decoder.get_metadata(get_audio=False)
        metadata = VideoMetadata(about.video_num_frames, about.video_fps)
        metadata.frames_indices = processor.video_processor.sample_frames(metadata).tolist()
        ranges = [(number, number) for number in metadata.frames_indices]
        frames = torch.cat(decoder.get_clips(video_clip_ranges=ranges, video_unit="frames").video_clips)
        options = {"video_metadata": [metadata], "do_sample_frames": False, "return_tensors": "pt"}
        batch = processor(text=processor.apply_chat_template(chat("video")), videos=[frames], **options)
        return {**e.basic_sample_keys(sample), "batch": batch}

    class Encoder(e.TaskEncoder):
        decoder, cookers = None, (e.Cooker(cook),)

        def batch(self, samples):
            return {"batch": samples[0]["batch"]}

    worker = e.WorkerConfig(rank=0, world_size=1, num_workers=0)
    options = {"batch_size": 1, "shuffle_buffer_size": None, "max_samples_per_sequence": None}
    batches = iter(e.get_loader(e.get_train_dataset(folder, worker_config=worker, task_encoder=Encoder(), **options)))
    return lambda: next(batches)["batch"]


def race(title, ways, ratios):
    """The ways take turns, so that a slow spell of the machine falls on all of them."""
    times = {name: [] for name in ways}
    for run in range(RUNS + 1):
        for name, way in ways.items():
            began, count = time.process_time(), 0
            while time.process_time() - began < 0.1:
                way()
                count += 1
            times[name] += [1e3 * (time.process_time() - began) / count] if run else []
    common.show([title, "CPU ms a sample"], [[name, common.spread(own)] for name, own in times.items()])
    rows = [[a, b, f"{statistics.median(np.divide(times[a], times[b])):.2f}"] for a, b in ratios]
    common.show(["CPU time of", "over that of", "ratio"], rows)


def require_equal(name, own, expected):
    if not torch.equal(own, expected):
        raise AssertionError(f"{name} differs from the stock processor's")


def race_video(path):
    processor = processors.qwen("qwen3_vl")
    ways = {
        "stock processor": lambda: stock_video(str(path), processor),
        "Energon": energon(path, processor),
        "plain decoding": lambda: plain_frames(str(path), processor),
        "encoder rank": ours(path, "video", processor, "video"),
        "before finishing": ours(path, "video", processor, "video", finish=False),
        "language rank": ours(path, "video", processor, "language"),
        "language rank, indexed": ours(path, "video", processor, "language", use_index=True),
    }
    batch, expected = ways["encoder rank"](), ways["stock processor"]()
    require_equal("input_ids", batch["input_ids"], expected["input_ids"])
    require_equal(
        "pixels", batch["modality_inputs"]["images"]["qwen_visual"]["hidden_states"], expected["pixel_values_videos"]
    )
    ratios = [("stock processor", "encoder rank"), ("Energon", "encoder rank"), ("before finishing", "plain decoding")]
    race(path.name, ways, [*ratios, ("stock processor", "language rank")])


def race_audio(path):
    processor = processors.omni(window=300)
    ways = {
        "stock processor": lambda: stock_audio(path, processor),
        "encoder rank": ours(path, "audio", processor, "audio"),
        "language rank": ours(path, "audio", processor, "language"),
    }
    own = ways["encoder rank"]()["modality_inputs"]["audio"]["whisper"]["input_features"]
    require_equal("input_features", own, ways["stock processor"]()["input_features"][..., : own.shape[-1]])
    race(path.name, ways, [("stock processor", "encoder rank"), ("stock processor", "language rank")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="more MP4 files, whose headers are right")
    torch.set_num_threads(1)
    print(common.hardware())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "6s.wav").write_bytes(clips.sound(6))
        race_audio(folder / "6s.wav")
        race_video(film(folder / "20s-720p.mp4", 20, 1280, 720, 3))
        race_video(film(folder / "10s-360p-no-b-frames.mp4", 10, 640, 360, 0))
        for path in parser.parse_args().videos:
            (folder / path.name).write_bytes(path.read_bytes())
            race_video(folder / path.name)


if __name__ == "__main__":
    main()
