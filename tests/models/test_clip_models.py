"""Video and sound give the stock processor's tokens and tensors, and the model's own positions."""

import io

import pytest
import torch
import transformers as t
from packaging.version import Version
from PIL import Image
from transformers.video_utils import VideoMetadata

from mimo_loader import ConfigError, DataError
from mimo_loader.models.processor import load_processor
from support import clips
from support.clips import sound, video
from support.loading import config, encoded, picture, read

SMALL_FRAMES = {"size": {"shortest_edge": 56 * 56, "longest_edge": 128 * 128}}
# The builder's name and arguments, and what the processor is told about video.
MODELS = {
    "qwen2.5-vl": (("qwen",), {"fps": 2}),
    "qwen2.5-vl, no fps": (("qwen",), {}),
    "qwen3-vl": (("qwen", "qwen3_vl"), {}),
    "qwen3-vl, limited": (("qwen", "qwen3_vl"), {"fps": 5, "max_frames": 6, **SMALL_FRAMES}),
    "qwen3.5": (("qwen", "qwen3_5_nothink"), {}),
    "smolvlm2": (("smolvlm2",), {}),
    "qwen2-audio": (("qwen2_audio",), {}),
    "qwen2.5-omni": (("omni",), {"fps": 2, **SMALL_FRAMES}),
    "qwen3-omni": (("omni", 3), {"fps": 2, **SMALL_FRAMES}),
    "gemma4": (("gemma4",), {}),
}
WATCH = [name for name in MODELS if name not in ("qwen2-audio", "qwen2.5-vl, no fps")]
LISTEN = ["qwen2-audio", "qwen2.5-omni", "qwen3-omni", "gemma4"]
OMNI = ["qwen2.5-omni", "qwen3-omni"]


def part(kind, content):
    return {"type": kind, kind: content}


def turns(*parts):
    question = {"role": "user", "content": [*parts, {"type": "text", "text": "What happens?"}]}
    return [question, {"role": "assistant", "content": [{"type": "text", "text": "It moves."}]}]


class Model:
    def __init__(self, saved, name, **options):
        builder, self.video_options = MODELS[name]
        self.name, self.stock = name, t.AutoProcessor.from_pretrained(saved(*builder))
        if "max_frames" in self.video_options:  # which it does not take from a call
            self.stock.video_processor.max_frames = self.video_options["max_frames"]
        given = {"videos_kwargs": self.video_options} if self.video_options else {}
        given |= {"backend": "torchvision"} if name == "smolvlm2" else {}
        self.options = {"processor": saved(*builder), "processor_kwargs": given, "seq_length": 8192, **options}

    def ours(self, chat, **options):
        settings = config(**{"micro_batch_size": 1, **self.options, **options})
        return read(settings, source=[{"messages": chat}])[0]

    def theirs(self, chat, sounds=None, **options):
        """The processor is given every frame, and samples them itself."""
        media = {k: [p[k] for p in chat[0]["content"] if p["type"] == k] for k in ("image", "video", "audio")}
        if media["image"]:
            options["images"] = [[Image.open(io.BytesIO(content)) for content in media["image"]]]
        if waves := list(map(clips.all_samples, sounds or media["audio"])):
            options |= {"audio": waves, "sampling_rate": 16_000}
        if sounds and hasattr(self.stock, "load_audio_from_video"):
            options["audio_from_video_indices"] = [0]
        if decoded := list(map(clips.all_frames, media["video"])):
            metadata = [VideoMetadata(len(own), rate, duration=len(own) / rate) for own, rate in decoded]
            videos = {"videos": [[own for own, _ in decoded]], "video_metadata": [metadata]}
            options = videos | self.video_options | options
            options |= {"do_sample_frames": True} if self.video_options else {}
        text, bos = self.stock.apply_chat_template(chat), self.stock.tokenizer.bos_token
        if isinstance(self.stock, t.Qwen3VLProcessor):  # 5.23 would leave these around all the frames
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        output = self.stock(text=[text], add_special_tokens=not text.startswith(bos), return_tensors="pt", **options)
        if "video_second_per_grid" in output:  # which it reckons from the rate that was asked for
            pairs = zip(metadata, output["video_grid_thw"].tolist(), strict=True)
            output["video_second_per_grid"] = torch.tensor([own.duration / grid[0] for own, grid in pairs])
        return output

    def check(self, chat, **options):
        ours, theirs = self.ours(chat, batch_format="transformers"), self.theirs(chat, **options)
        for name, expected in theirs.items():
            if name != "video_metadata":
                # A row may follow for each idle tower, and features may be padded less.
                expected = torch.as_tensor(expected)
                if self.name == "smolvlm2" and "pixel" in name:  # a row for each sample, and not for each video
                    expected = expected.flatten(0, 1)[None]
                own = ours[name][: len(expected), ..., : expected.shape[-1]] if expected.ndim > 1 else ours[name]
                assert torch.equal(own, expected[..., : own.shape[-1]] if "feature" in name else expected), name
        if "feature_attention_mask" in theirs:
            assert ours["feature_attention_mask"].sum() == theirs["feature_attention_mask"].sum()
        if (positions := self.positions(theirs, options.get("use_audio_in_video", False))) is not None:
            torch.testing.assert_close(self.ours(chat)["position_ids"], positions, atol=1e-4, rtol=0, check_dtype=False)

    def positions(self, batch, with_sound):
        """By the model's `get_rope_index`, which needs its config and no weights."""
        ids = self.stock.tokenizer.convert_tokens_to_ids
        grids = {name: batch.get(name) for name in ("image_grid_thw", "video_grid_thw")}
        if "omni" in self.name:
            kind = t.Qwen2_5OmniThinkerForConditionalGeneration
            if "3" in self.name:
                kind = t.Qwen3OmniMoeThinkerForConditionalGeneration
            model = without_weights(kind, kind.config_class())
            for name in ("image", "video", "audio"):
                setattr(model.config, f"{name}_token_id", ids(getattr(self.stock, f"{name}_token")))
            model.config.vision_start_token_id = ids(self.stock.vision_bos_token)
            model.config.audio_start_token_id = ids(self.stock.audio_bos_token)
            model.config.position_id_per_seconds = 13 if "3" in self.name else 25
            heard = batch["feature_attention_mask"].sum(1) if "input_features" in batch else None
            seconds = torch.as_tensor(batch.get("video_second_per_grid", []))
            arguments = (batch["input_ids"], *grids.values(), batch["attention_mask"], with_sound, heard, seconds)
            return model.get_rope_index(*arguments)[0] if "pixel_values_videos" in batch else None
        if self.name.startswith("qwen2.5") and Version(t.__version__) < Version("5.21"):
            return None  # 5.6 rounds the seconds between two grids down to whole ones
        if "-vl" not in self.name and self.name != "qwen3.5":
            return None
        kind = {"qwen2.5": t.Qwen2_5_VLModel, "qwen3": t.Qwen3VLModel, "qwen3.5": t.Qwen3_5Model}[
            self.name.split("-")[0]
        ]
        model = without_weights(kind, kind.config_class())
        model.config.vision_config.tokens_per_second = 2
        seconds = {"second_per_grid_ts": batch["second_per_grid_ts"]} if "second_per_grid_ts" in batch else {}
        return model.get_rope_index(batch["input_ids"], batch["mm_token_type_ids"], **grids, **seconds)[0]


def without_weights(kind, model_config):
    with torch.device("meta"):
        for own in (model_config.text_config, model_config.vision_config):
            own.num_hidden_layers = own.depth = 1
        return kind(model_config)


@pytest.mark.parametrize("name", WATCH)
def test_video_equals_the_processors(saved, name):
    model = Model(saved, name)
    model.check(turns(part("video", video(44, 10, (96, 64)))))
    first, second = part("video", video(22, 5, (50, 90))), part("video", video(35, 24, seed=1))
    # Of two videos, SmolVLM2's processor says of each that it has as many frames as the longer. Alone, it counts right.
    for parts in [(first,), (second,), (first, first)] if name == "smolvlm2" else [(first, second)]:
        model.check(turns(*parts))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "qwen2.5-omni", "qwen3-omni"])
def test_images_and_video_in_one_row_equal_the_processors(saved, name):
    still = part("image", encoded(picture(1)))
    Model(saved, name).check(turns(still, part("video", video(30)), part("image", encoded(picture(2)))))


@pytest.mark.parametrize("count", [1, 5])
def test_an_odd_count_or_a_single_frame_is_filled_up_as_the_processor_does(saved, count):
    Model(saved, "qwen2.5-vl, no fps").check(turns(part("video", video(count, 2))))


@pytest.mark.parametrize("name", WATCH)
def test_every_model_takes_a_single_frame(saved, name):
    assert Model(saved, name).ours(turns(part("video", video(1))), batch_format="transformers").num_media["video"] == 1


@pytest.mark.parametrize("name", LISTEN)
@pytest.mark.parametrize("seconds", [0.31, 1.0, 6.013])
def test_sound_equals_the_processors(saved, name, seconds):
    Model(saved, name).check(turns(part("audio", sound(seconds))))


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen2.5-omni", "gemma4"])
def test_two_sounds_in_one_row_equal_the_processors(saved, name):
    Model(saved, name).check(turns(part("audio", sound(2.2)), part("audio", sound(0.7, seed=1))))


@pytest.mark.parametrize("name", OMNI)
@pytest.mark.parametrize(
    ("count", "rate", "true_fps", "seconds"), [(50, 10, 2, 1.5), (50, 10, 2, 7.3), (48, 10, 8 / 4.8, 4.8), (6, 1, 1, 6)]
)
def test_a_videos_own_sound_is_interleaved_as_the_model_expects(saved, name, count, rate, true_fps, seconds):
    content = video(count, rate, kind="matroska", seconds_of_sound=seconds)
    model = Model(saved, name, use_audio_in_video=True)
    model.check(turns(part("video", content)), sounds=[content], use_audio_in_video=True, fps=true_fps)


@pytest.mark.parametrize("name", OMNI)
def test_a_silent_file_among_those_is_plain_video(saved, name):
    chat = turns(part("video", video(30)))
    ours, plain = Model(saved, name, use_audio_in_video=True).ours(chat), Model(saved, name).ours(chat)
    assert torch.equal(ours["input_ids"], plain["input_ids"]) and torch.equal(
        ours["position_ids"], plain["position_ids"]
    )
    assert not ours.num_media.get("audio")


def test_a_videos_sound_is_refused_for_a_model_that_cannot_interleave_it(saved):
    with pytest.raises(ConfigError, match="list the file under `audios` too"):
        Model(saved, "gemma4", use_audio_in_video=True).ours(turns())


@pytest.mark.parametrize("name", MODELS)
def test_the_named_models_take_a_tuned_path(saved, name):
    processor = load_processor(config(**Model(saved, name).options))
    kinds = {type(adapter).__name__ for adapter in processor.family.adapters.values()}
    general = {"ProcessorVideo"} if name == "gemma4" else set()
    assert not processor.refused and {kind for kind in kinds if kind.startswith("Processor")} == general


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "qwen2.5-omni"])
def test_a_shared_encoder_gets_images_and_video_in_the_order_of_their_placeholders(saved, name):
    model = Model(saved, name)
    parts = [part("video", video(30)), part("image", encoded(picture(1))), part("video", video(20, seed=1))]
    inputs = [model.ours(turns(*own))["modality_inputs"]["images"]["qwen_visual"] for own in ([*parts], *zip(parts))]
    for key in ("hidden_states", "grid_thw"):
        assert torch.equal(inputs[0][key], torch.cat([alone[key] for alone in inputs[1:]]))
    assert torch.equal(inputs[1]["hidden_states"], model.theirs(turns(parts[0]))["pixel_values_videos"])


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen2.5-omni", "gemma4"])
def test_sound_past_the_window_is_refused_or_cut_and_counted(saved, name):
    model, chat = Model(saved, name), turns(part("audio", sound(31)))
    with pytest.raises(DataError, match=r"lasts 31.0 s, and the model hears only 30; .* long_audio='cut'"):
        model.ours(chat)
    cut = model.ours(chat, long_audio="cut")
    assert torch.equal(cut["input_ids"], model.theirs(chat)["input_ids"])


def test_an_untuned_processor_takes_a_rate_for_its_frame_count_and_an_image_limit_only_for_images(saved):
    options = {"max_soft_tokens": 140, "videos_kwargs": {"fps": 1}}
    frames = Model(saved, "gemma4", processor_kwargs=options).ours(
        turns(part("video", video(60))), batch_format="transformers"
    )
    assert frames["pixel_values_videos"].shape[-3:-1] == (6, 70 * 9)


def test_video_is_refused_where_the_general_path_could_mix_it_up_with_images(saved):
    model = Model(saved, "smolvlm2", processor_kwargs={"backend": "pil"})
    with pytest.raises(DataError, match=r"has video, and only images.*backend='torchvision'"):
        model.ours(turns(part("video", video(4))))


def test_the_digits_of_a_videos_times_are_not_taken_for_its_placeholder(saved):
    # It has only 4 placeholders a frame.
    processor = load_processor(config(processor=saved("smolvlm2"), processor_kwargs={"backend": "torchvision"}))
    assert processor.builder.placeholder_ids["video"] == processor.stock.image_token_id
