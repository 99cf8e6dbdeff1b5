# Five ranks whose DP sizes do not divide each other. With no dataset named, a drawn one is used.
layout:
  images: {dp: 2}
  language: {dp: 3}
micro_batch_size: 12
global_batch_size: 12
seq_length: 2048
order:
  dataloader_type: cyclic
  seed: 1234
