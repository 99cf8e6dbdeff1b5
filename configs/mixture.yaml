# Pages, photographs and video on five ranks, each with its own budget. The `demo:` sets are drawn, so nothing is
# downloaded. For a real run, give your own paths and pass --hf-model Qwen/Qwen3-VL-2B-Instruct.
layout:
  images: {dp: 2}
  language: {dp: 3}
dataset:
  - {path: "demo:pages", label: pages, weight: 5, max_image_tokens: 384, overlong: shrink, system: You read forms.}
  - {path: "demo:photos", label: photos, weight: 3, max_image_tokens: 16}
  - {path: "demo:clips", label: clips, weight: 2, fps: 4, max_frames: 6, max_video_tokens: 12}
blend_by: tokens
seq_length: 512
micro_batch_size: 12
global_batch_size: 24
balance: true
