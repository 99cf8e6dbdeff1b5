# Five ranks: one encoder feeds two pipelines of two stages.
layout:
  images: {dp: 1}
  language: {pp: 2, dp: 2}
micro_batch_size: 4
global_batch_size: 16
packing: in_batch
