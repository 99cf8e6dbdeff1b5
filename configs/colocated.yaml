# Six ranks, each of which runs both modules: the encoder with DP 6, and the language model with TP 2 and DP 3.
layout:
  images: {dp: 6, rank_offset: 0}
  language: {tp: 2, dp: 3, rank_offset: 0}
micro_batch_size: 12
