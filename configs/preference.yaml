# DPO on five ranks. With no dataset named, drawn pairs are used: each shape's colour, chosen over a wrong one.
layout:
  images: {dp: 2}
  language: {dp: 3}
objective: preference
micro_batch_size: 12
train:
  dpo_beta: 0.1
  do_validation: true
