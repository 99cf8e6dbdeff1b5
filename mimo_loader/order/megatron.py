"""The cyclic orders of Megatron-LM and Megatron-Bridge, as one stream over all of a run's DP ranks.

They depend on the DP size and the micro-batch size, so they are always computed on the ones that the
run began with. They come from `torch.randperm`, seeded with the epoch, and need its memory.
"""

import functools

import numpy as np

from ..errors import ConfigError


class MegatronOrder:
    def __init__(self, length: int, framework: str, dp_size: int, micro_batch: int, sharded: bool) -> None:
        if length < micro_batch:
            raise ConfigError(
                f"The dataset has {length} samples, fewer than the micro-batch of {micro_batch} that the "
                "run began with; check the dataset and origin_micro_batch_size."
            )
        self.epoch_length = length // micro_batch * micro_batch
        self._dp_size, self._micro_batch, self._sharded = dp_size, micro_batch, sharded
        self._window = micro_batch // dp_size
        # Without sharding, the frameworks differ in how many of the leftover rows they shuffle along.
        unsharded = {
            "megatron-lm": length // self._window * self._window,
            "megatron-bridge": length,
            "megatron-bridge-scalable": self.epoch_length,
        }
        self._shuffled = self.epoch_length // dp_size if sharded else unsharded[framework]
        self._permutation = functools.lru_cache(2)(self._randperm)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        epochs, index = np.divmod(positions, self.epoch_length)
        step, slot = np.divmod(index, self._micro_batch)
        rank, place = np.divmod(slot, self._window)
        drawn = step * self._window + place
        lookup = drawn if self._sharded else drawn * self._dp_size + rank
        result = np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            result[chosen] = self._permutation(epoch)[lookup[chosen]]
        return result + rank * self._shuffled if self._sharded else result

    def _randperm(self, epoch: int) -> np.ndarray:
        import torch

        generator = torch.Generator().manual_seed(epoch)
        return torch.randperm(self._shuffled, generator=generator, device="cpu").numpy()
