"""Real processors and tiny models, built from transformers' classes where a checkpoint is too large."""

import importlib.metadata
import importlib.util
from pathlib import Path

from packaging.version import Version

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# Without Lanczos in torchvision, transformers loads SmolVLM's Pillow backend, for which there is no tuned path.
SMOLVLM_IS_TUNED = Version(importlib.metadata.version("torchvision")) >= Version("0.27")


def trl_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent
    return (folder / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer(**options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM, **options)


def qwen(template="qwen2_5_vl", max_pixels=1024 * 1024):
    import transformers as t

    words = tokenizer()
    words.add_tokens(QWEN_TOKENS, special_tokens=True)
    size = {"shortest_edge": 56 * 56, "longest_edge": max_pixels}
    if template == "qwen2_5_vl":
        images, videos, kind = (t.Qwen2VLImageProcessor(size=size), t.Qwen2VLVideoProcessor(), t.Qwen2_5_VLProcessor)
    else:
        words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        images = t.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        videos, kind = t.Qwen3VLVideoProcessor(), t.Qwen3VLProcessor
    return kind(images, words, videos, chat_template=trl_template(template))


def llava(template=None):
    import transformers as t

    words = tokenizer()
    words.add_tokens(["<image>", "</s>"], special_tokens=True)
    images = t.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
    return t.LlavaProcessor(images, words, 14, "default", template or trl_template("llava_next"), "<image>", 1)


def llava_next():
    import transformers as t

    images = t.LlavaNextImageProcessor(
        size={"shortest_edge": 56},
        crop_size={"height": 56, "width": 56},
        image_grid_pinpoints=[[56, 112], [112, 56], [112, 112], [56, 168]],
    )
    return t.LlavaNextProcessor(images, llava().tokenizer, 14, "default", trl_template("llava_next"), "<image>", 1)


def gemma3():
    import transformers as t

    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = tokenizer(extra_special_tokens=names)
    words.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    images = t.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return t.Gemma3Processor(images, words, trl_template("gemma3"), image_seq_length=16)


def smolvlm(**options):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(SMOLVLM, **options)


def small_smolvlm(**options):
    """SmolVLM's own processor, with tiles of 64 pixels."""
    return smolvlm(size={"longest_edge": 192}, max_image_size={"longest_edge": 64}, image_seq_len=4, **options)


def offline_idefics3():
    """On the built-in processor's tokenizer, so that nothing is downloaded."""
    import transformers as t

    from mimo_loader.cli import demo

    built_in = t.AutoProcessor.from_pretrained(demo.processor(None))
    template = built_in.chat_template.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>")
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    built_in.tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    images = t.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    return t.Idefics3Processor(images, built_in.tokenizer, image_seq_len=4, chat_template=template)


def smolvlm2():
    import transformers as t

    images = t.SmolVLMImageProcessor(size={"longest_edge": 192}, max_image_size={"longest_edge": 64})
    videos = t.SmolVLMVideoProcessor(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 64}, fps=1, num_frames=6, do_sample_frames=True
    )
    return t.SmolVLMProcessor(images, smolvlm().tokenizer, videos, 4, trl_template("smolvlm"))


def qwen2_audio():
    import transformers as t

    words = tokenizer()
    words.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    return t.Qwen2AudioProcessor(t.WhisperFeatureExtractor(feature_size=128), words)


def omni(version=2, window=30):
    """Qwen2.5-Omni's or Qwen3-Omni's. The real window of the first is 300 s."""
    import transformers as t

    from mimo_loader.cli import demo

    patch = {"patch_size": 14 if version == 2 else 16}
    images = t.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 256 * 256}, **patch)
    sound = t.WhisperFeatureExtractor(feature_size=128, chunk_length=window)
    kind = t.Qwen2_5OmniProcessor if version == 2 else t.Qwen3OmniMoeProcessor
    words = tokenizer(extra_special_tokens=demo.OMNI_TOKENS)
    return kind(images, t.Qwen2VLVideoProcessor(**patch), sound, words, demo.OMNI_TEMPLATE)


def gemma4():
    import transformers as t

    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    words = tokenizer(extra_special_tokens=names)
    words.add_tokens(["<|turn>", "<turn|>", "<|channel>", "<channel|>"], special_tokens=True)
    images, videos = t.Gemma4ImageProcessor(max_soft_tokens=70), t.Gemma4VideoProcessor(num_frames=4)
    return t.Gemma4Processor(t.Gemma4AudioFeatureExtractor(), images, words, videos, trl_template("gemma4"))


def tiny_qwen_model(processor, tied=True):
    import torch
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    ids = processor.tokenizer.convert_tokens_to_ids
    text = {"vocab_size": len(processor.tokenizer), "hidden_size": 32, "intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = Qwen2_5_VLConfig(
        text_config={**text, "bos_token_id": None, "eos_token_id": None},
        vision_config={**vision, "fullatt_block_indexes": [1], "initializer_range": 0.2},
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    return Qwen2_5_VLForConditionalGeneration(config)


def tiny_smolvlm_model(processor):
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config={**sizes, "model_type": "llama", "vocab_size": len(processor.tokenizer), "initializer_range": 0.2},
        vision_config={**sizes, "image_size": 64, "patch_size": 16},
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        scale_factor=2,
    )
    torch.manual_seed(0)
    return Idefics3ForConditionalGeneration(config)
