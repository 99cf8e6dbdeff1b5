"""Short ways to draw from the sampler on every rank."""

import itertools

from mimo_loader import CanonicalGroupBatchSampler as Sampler


def draw(sampler, count):
    """Up to `count` batches, over the ends of epochs."""
    batches = []
    while len(batches) < count and len(sampler):
        batches += itertools.islice(sampler, count - len(batches))
    return batches


def stream(samplers, count):
    steps = zip(*(draw(sampler, count) for sampler in samplers), strict=True)
    return [i for step in steps for batch in step for i in batch]


def module(rows, size, dp_sizes, dp, order, **options):
    return [Sampler(rows, size, dp_sizes, dp, rank, order, **options) for rank in range(dp)]
