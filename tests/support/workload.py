"""The ragged workload on which balancing and packing are judged."""

import numpy as np

SHAPES = [(12, 96, (2, 3)), (32, 256, (2, 8)), (16, 128, (4, 8))]  # micro-batch, global batch, DP sizes


def costs(count, seed):
    """Each sample's image tokens, and all of its tokens."""
    random = np.random.default_rng(seed)
    images = random.choice([0, 1, 2, 4], count, p=[0.15, 0.65, 0.15, 0.05])
    each = np.clip(random.lognormal(np.log(500), 0.8, (count, 4)), 64, 2048).astype(np.int64)
    image_tokens = (each * (np.arange(4) < images[:, None])).sum(axis=1)
    return image_tokens, image_tokens + 1 + random.lognormal(np.log(200), 0.9, count).astype(np.int64)


def loads(cost, micro_batch, dp):
    return np.reshape(cost, (-1, dp, micro_batch // dp)).sum(axis=2)


def waiting(cost, micro_batch, dp):
    by_rank = loads(cost, micro_batch, dp)
    return by_rank.max(axis=1).sum() / by_rank.mean(axis=1).sum() - 1
