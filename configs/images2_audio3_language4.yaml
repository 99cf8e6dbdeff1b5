# Nine ranks in three modules. With no dataset named, drawn pictures, clips and tones are used.
# Add `--hf-model tiny-omni` to train a tiny Qwen2.5-Omni thinker instead of the built-in model.
layout:
  images: {dp: 2}
  audio: {dp: 3}
  language: {dp: 4}
micro_batch_size: 12
