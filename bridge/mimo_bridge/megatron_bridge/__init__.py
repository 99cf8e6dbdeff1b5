"""The loader inside Megatron-Bridge's own training loop.

`loop` runs Bridge with the canonical communicator and the guard, `checks` compares Bridge's config with
the loader's, `iterators` serves the batches, and `states` keeps the loader's place beside Bridge's
checkpoints. Nothing imports Bridge until `pretrain` is called.
"""

from .iterators import data_iterators_fn
from .loop import pretrain

__all__ = ["data_iterators_fn", "pretrain"]
