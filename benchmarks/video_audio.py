"""CPU time a sample of video and of sound, beside the stock processor called inline, and beside Energon."""

import io
import shutil
from pathlib import Path

import av
import numpy as np
import torch
from transformers.video_utils import VideoMetadata

import common
import peers
from mimo_loader import DatasetConfig, Layout, LoaderConfig, WorkerConfig
from support import clips, processors

JOB = Layout.parse(["images=dp=1", "audio=dp=1", "language=dp=1"])
RANKS = {"video": 0, "audio": 1, "language": 2}
RATIOS = {  # by their columns: the CPU time of one way over that of another, and the digits to show
    "stock over encoder rank": ("stock", "encoder", 2),
    "Energon over encoder rank": ("Energon", "encoder", 2),
    "before finishing over plain decoding": ("unfinished", "decoding", 2),
    "stock over language rank": ("stock", "language", 0),
    "the same, with the index": ("stock", "indexed", 0),
}


def chat(kind):
    question = {"role": "user", "content": [{"type": kind}, {"type": "text", "text": "What happens?"}]}
    return [question, {"role": "assistant", "content": [{"type": "text", "text": "Little."}]}]


def film(path, seconds, width, height, b_frames):
    """H.264 at 30 frames a second: a generated photograph that the camera pans over, with a little noise."""
    wide, random = np.asarray(common.photograph((3000, 4000)).resize((3 * width, height))), np.random.default_rng(0)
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


def processed(frames, metadata, processor):
    # Some versions of the processor would keep the template's brackets around the whole video, unlike Qwen's own code.
    text = processor.apply_chat_template(chat("video"))
    text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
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
    return common.fresh_loader(config, JOB, RANKS[rank], finish).stream().__next__


def energon(path, processor):
    """With its own decoder, which seeks to the wanted frames, and then the stock processor."""
    from megatron.energon.av import AVDecoder

    def load(sample):
        decoder = AVDecoder(io.BytesIO(sample["clip"]))
        about = decoder.get_metadata(get_audio=False)
        metadata = VideoMetadata(about.video_num_frames, about.video_fps)
        metadata.frames_indices = processor.video_processor.sample_frames(metadata).tolist()
        ranges = [(number, number) for number in metadata.frames_indices]
        frames = torch.cat(decoder.get_clips(video_clip_ranges=ranges, video_unit="frames").video_clips)
        return processed(frames, metadata, processor)

    peers.prepare_for_energon(path.with_suffix(".energon"), [{"clip": path.read_bytes()}] * 4)
    return peers.energon_batches(path.with_suffix(".energon"), load, list, 1, 0).__next__


def race_video(path, processor, **sizes):
    ways = {
        "stock": lambda: processed(*plain_frames(str(path), processor), processor),
        "Energon": energon(path, processor),
        "decoding": lambda: plain_frames(str(path), processor),
        "encoder": ours(path, "video", processor, "video"),
        "unfinished": ours(path, "video", processor, "video", finish=False),
        "language": ours(path, "video", processor, "language"),
        "indexed": ours(path, "video", processor, "language", use_index=True),
    }
    cpu, last = common.in_turns(ways, samples=1, **sizes)
    pixels = last["encoder"]["modality_inputs"]["images"]["qwen_visual"]["hidden_states"]
    common.require_equal("input_ids", last["encoder"]["input_ids"], last["stock"]["input_ids"])
    common.require_equal("pixel_values_videos", pixels, last["stock"]["pixel_values_videos"])
    return cpu


def race_audio(path, processor, **sizes):
    ways = {
        "stock": lambda: stock_audio(path, processor),
        "encoder": ours(path, "audio", processor, "audio"),
        "language": ours(path, "audio", processor, "language"),
    }
    cpu, last = common.in_turns(ways, samples=1, **sizes)
    own = last["encoder"]["modality_inputs"]["audio"]["whisper"]["input_features"]
    common.require_equal("input_features", own, last["stock"]["input_features"][..., : own.shape[-1]])
    return cpu


def main(args, folder):
    sizes = {"runs": 1} if args.tiny else {"runs": 5, "seconds": 0.1}
    films = {"video, 20 s, 720p": (20, 1280, 720, 3), "video, 10 s, 360p, no B-frames": (10, 640, 360, 0)}
    if args.tiny:
        films = {"video, 2 s": (2, 128, 96, 3)}
    paths = {name: film(folder / f"film-{n}.mp4", *shape) for n, (name, shape) in enumerate(films.items())}
    if args.data:
        paths[f"video, {Path(args.data).name}"] = Path(shutil.copy(args.data, folder))
    processor = processors.qwen("qwen3_vl")
    found = {name: race_video(path, processor, **sizes) for name, path in paths.items()}
    (folder / "sound.wav").write_bytes(clips.sound(6))
    found["sound, 6 s"] = race_audio(folder / "sound.wav", processors.omni(window=300), **sizes)
    table = []
    for name, cpu in found.items():
        ratios = [common.median(cpu[a] / cpu[b], d) if {a, b} <= set(cpu) else "" for a, b, d in RATIOS.values()]
        table.append([name, common.median(cpu["stock"], 0), *ratios])
    common.show(["clip", "stock processor, CPU ms", *RATIOS], table)


if __name__ == "__main__":
    common.run(main, __doc__, "one more MP4 file, whose header is right")
