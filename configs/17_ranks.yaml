# One encoder rank and sixteen language ranks. Try it with `mimo-loader dry-run --config`.
layout:
  images: {dp: 1, rank_offset: 16}
  language: {tp: 4, pp: 2, dp: 2, rank_offset: 0}
micro_batch_size: 2
global_batch_size: 32
seq_length: 4096
