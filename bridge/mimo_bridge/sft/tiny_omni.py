"""A tiny new Qwen2.5-Omni thinker, for trying three modules on transformers' own layers without a download."""

from pathlib import Path

from mimo_loader.cli import demo
from mimo_loader.cli.flags import TINY_OMNI


def tiny_omni(cache_dir: str | None) -> str:
    """A folder with the model and the built-in processor for it."""
    processor = demo.omni_processor(cache_dir)
    return demo.made_once(cache_dir, TINY_OMNI, lambda folder: _build(folder, processor))


def _build(folder: Path, processor_folder: str) -> None:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(processor_folder)
    ids, spread = processor.tokenizer.convert_tokens_to_ids, {"initializer_range": 0.2}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "fullatt_block_indexes": [1]}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 16}
    config = transformers.Qwen2_5OmniThinkerConfig(
        text_config={"vocab_size": len(processor.tokenizer), "hidden_size": 32, "intermediate_size": 64, **layers},
        vision_config={**vision, "out_hidden_size": 32, **spread},
        audio_config={**audio, "output_dim": 32, **spread},
        image_token_index=ids(processor.image_token),
        video_token_index=ids(processor.video_token),
        audio_token_index=ids(processor.audio_token),
        audio_start_token_id=ids(processor.audio_bos_token),
        audio_end_token_id=ids(processor.audio_eos_token),
        vision_start_token_id=ids(processor.vision_bos_token),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.Qwen2_5OmniThinkerForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
