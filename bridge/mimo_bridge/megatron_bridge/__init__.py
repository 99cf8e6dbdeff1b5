"""The loader inside Megatron-Bridge's own training loop.

`loop` runs Bridge with the canonical communicator, the guard and an exact mean loss, `checks` compares Bridge's config
with the loader's, and `iterators` serves the batches and keeps the loader's state beside Bridge's checkpoints.
Nothing imports Bridge until `pretrain` is called.
"""
