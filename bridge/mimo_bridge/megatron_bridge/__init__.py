"""The loader inside Megatron-Bridge's own training loop.

`loop` runs Bridge with the canonical communicator, the guard and an exact mean loss, `checks` compares Bridge's config
with the loader's, and `iterators` opens the batches from Bridge's train state.
Nothing imports Bridge until `pretrain` is called.
"""
