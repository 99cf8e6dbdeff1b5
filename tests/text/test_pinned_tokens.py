"""One literal sample for each tuned family and modality, which no version of transformers may change.

The counts follow qwen-vl-utils 0.0.14 and qwen-omni-utils 0.0.9, and for SmolVLM the checkpoint's own processor.
"""

import pytest

from support.clips import sound, video
from support.loading import encoded, picture
from support.published import batch_of, spelt

MEDIA = {
    "image": encoded(picture(0, 400, 100)),
    "video": video(40, 10, (128, 96)),
    "audio": sound(1.0),
    "film": video(40, 10, (128, 96), kind="matroska", seconds_of_sound=4),
}
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
CHAT = "<|im_start|>user\n{}Q<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
EMPTY_THOUGHT = CHAT.replace("A<", "<think>\n\n</think>\n\nA<")
SMOL_CHAT = "<|im_start|>User:{}Q<end_of_utterance>\nAssistant: A<end_of_utterance>\n"
PAIRS = (
    "<0.3 seconds><|vision_start|><|video_pad|>*12<|vision_end|>"
    "<1.4 seconds><|vision_start|><|video_pad|>*12<|vision_end|>"
    "<2.5 seconds><|vision_start|><|video_pad|>*12<|vision_end|>"
    "<3.6 seconds><|vision_start|><|video_pad|>*12<|vision_end|>"
)
WHOLE = "<fake_token_around_image><global-img><image>*64<fake_token_around_image>"
TILES = (
    "<fake_token_around_image><row_1_col_1><image>*64<fake_token_around_image><row_1_col_2><image>*64"
    f"<fake_token_around_image><row_1_col_3><image>*64<fake_token_around_image><row_1_col_4><image>*64\n\n{WHOLE}"
)
FRAMES = (
    " You are provided the following series of four frames from a 0:00:04 [H:MM:SS] video.\n"
    f"\nFrame from 00:00:{WHOLE}\nFrame from 00:01:{WHOLE}\nFrame from 00:02:{WHOLE}\nFrame from 00:03:{WHOLE}\n\n"
)
# The model, the item, the tokens, and the last one's position.
PINNED = [
    ("qwen2_vl", "image", SYSTEM + CHAT.format("<|vision_start|><|image_pad|>*56<|vision_end|>"), 76),
    ("qwen2_vl", "video", SYSTEM + CHAT.format("<|vision_start|><|video_pad|>*560<|vision_end|>"), 76),
    ("qwen2_5_vl", "image", SYSTEM + CHAT.format("<|vision_start|><|image_pad|>*56<|vision_end|>"), 76),
    ("qwen2_5_vl", "video", SYSTEM + CHAT.format("<|vision_start|><|video_pad|>*560<|vision_end|>"), 76),
    ("qwen3_vl", "image", CHAT.format("<|vision_start|><|image_pad|>*64<|vision_end|>"), 40),
    ("qwen3_vl", "video", CHAT.format(PAIRS), 98),
    ("qwen3_5", "image", EMPTY_THOUGHT.format("<|vision_start|><|image_pad|>*64<|vision_end|>"), 59),
    ("qwen3_5", "video", EMPTY_THOUGHT.format(PAIRS), 117),
    ("qwen2_5_omni", "image", CHAT.format("<|vision_bos|><|IMAGE|>*56<|vision_eos|>"), 38),
    ("qwen2_5_omni", "video", CHAT.format("<|vision_bos|><|VIDEO|>*560<|vision_eos|>"), 100),
    ("qwen2_5_omni", "audio", CHAT.format("<|audio_bos|><|AUDIO|>*25<|audio_eos|>"), 49),
    (
        "qwen2_5_omni",
        "film",
        CHAT.format(
            "<|vision_bos|><|audio_bos|><|VIDEO|>*280<|AUDIO|>*50<|VIDEO|>*280<|AUDIO|>*50<|audio_eos|><|vision_eos|>"
        ),
        124,
    ),
    ("qwen3_omni_moe", "image", CHAT.format("<|vision_bos|><|IMAGE|>*36<|vision_eos|>"), 36),
    ("qwen3_omni_moe", "video", CHAT.format("<|vision_bos|><|VIDEO|>*280<|vision_eos|>"), 51),
    ("qwen3_omni_moe", "audio", CHAT.format("<|audio_bos|><|AUDIO|>*13<|audio_eos|>"), 37),
    (
        "qwen3_omni_moe",
        "film",
        CHAT.format(
            "<|vision_bos|><|audio_bos|><|VIDEO|>*140<|AUDIO|>*26<|VIDEO|>*140<|AUDIO|>*26<|audio_eos|><|vision_eos|>"
        ),
        78,
    ),
    ("qwen2_audio", "audio", SYSTEM + CHAT.format("Audio 1: <|audio_bos|><|AUDIO|>*25<|audio_eos|>\n"), 97),
    ("idefics3", "image", SMOL_CHAT.format(TILES), 355),
    ("smolvlm", "image", SMOL_CHAT.format(TILES), 355),
    ("smolvlm", "video", SMOL_CHAT.format(FRAMES), 450),
]


@pytest.mark.parametrize(("model", "item", "tokens", "last"), PINNED, ids=[f"{case[0]}-{case[1]}" for case in PINNED])
def test_a_sample_has_these_tokens(model, item, tokens, last):
    batch = batch_of(model, {item.replace("film", "video"): MEDIA[item]}, use_audio_in_video=item == "film")
    assert spelt(model, batch) == tokens
    assert batch["position_ids"][..., -1].unique().tolist() == [last]
