"""A keyed permutation of range(size) that is evaluated by position, and the full shuffle built on it.

It is a Feistel network on a rectangle just larger than `size`. A result that falls outside the range
is permuted again until it falls inside. Rounds add instead of XOR, so that the sides need not be
powers of two and odd permutations occur too.
"""

import numpy as np

from ..common.hashing import digest

_U = np.uint64
_GOLDEN = 0x9E3779B97F4A7C15
_SHORTEST_SIDE = 4  # shorter sides mix too slowly to be uniform


def seed_key(*parts: int) -> np.ndarray:
    return np.array([int(digest(*parts), 16)], _U)


def derive(key: np.ndarray, number: np.ndarray | int) -> np.ndarray:
    """The key of an epoch or a window. Hashed, so that (seed 1, epoch 0) is not (seed 0, epoch 1)."""
    mixed = _mix((np.atleast_1d(number).astype(_U) + _U(1)) * _U(_GOLDEN))
    return _mix(key ^ mixed ^ (mixed >> _U(31)))


def permute(index: np.ndarray, size: np.ndarray | int, key: np.ndarray, rounds: int = 16) -> np.ndarray:
    """Where each index lands. `size` and `key` hold one value, or one for each index."""
    sizes = np.atleast_1d(size).astype(_U)
    # IEEE square roots are exact to the last bit, so every machine finds the same sides.
    height = np.maximum(np.sqrt(sizes).astype(_U), _U(_SHORTEST_SIDE))
    width = np.maximum((sizes + height - _U(1)) // height, _U(_SHORTEST_SIDE))
    result = _feistel(index.astype(_U), height, width, key, rounds)
    outside = np.flatnonzero(result >= sizes)
    while outside.size:
        h, w, k, limit = (a if a.size == 1 else a[outside] for a in (height, width, key, sizes))
        result[outside] = _feistel(result[outside], h, w, k, rounds)
        outside = outside[result[outside] >= limit]
    return result.astype(np.int64)


def _feistel(x: np.ndarray, height: np.ndarray, width: np.ndarray, key: np.ndarray, rounds: int) -> np.ndarray:
    left = x // width
    right = x - left * width
    for number in range(rounds):
        side = width if number % 2 else height
        shift = _mix(right + (key + _U(number * _GOLDEN % 2**64)))
        shift >>= _U(32)
        shift *= side
        shift >>= _U(32)
        left += shift
        np.minimum(left, left - side, out=left)  # modulo `side`: the difference wraps when negative
        left, right = right, left
    return left * width + right


def _mix(x: np.ndarray) -> np.ndarray:
    """Spread every input bit over the high bits, in place. The constants are SplitMix64's."""
    x ^= x >> _U(30)
    x *= _U(0xBF58476D1CE4E5B9)
    x ^= x >> _U(27)
    x *= _U(0x94D049BB133111EB)
    return x


class FullOrder:
    def __init__(self, length: int, key: np.ndarray) -> None:
        self.epoch_length = length
        self._key = key
        self._rounds = 6 if length > 1 << 16 else 16  # long sides mix in fewer rounds

    def rows(self, positions: np.ndarray) -> np.ndarray:
        epochs = positions // self.epoch_length
        index = positions - epochs * self.epoch_length
        if epochs.min() == epochs.max():
            epochs = epochs[:1]
        return permute(index, self.epoch_length, derive(self._key, epochs), self._rounds)
