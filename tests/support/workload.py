"""The ragged workload on which balancing and packing are judged."""

import numpy as np

from mimo_loader import LoaderConfig, OrderConfig
from mimo_loader.order.blend import Draw
from mimo_loader.plan.balance import Arranger
from mimo_loader.plan.entries import Costs, Load

# micro-batch, global batch, DP sizes
SHAPES = [(12, 96, (2, 3)), (32, 256, (2, 8)), (16, 128, (4, 8)), (992, 992, (31, 32))]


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


def balanced(costs, micro_batch, whole, dp_sizes, packing="in_batch", keep_lanes=False):
    """The samples in the order that a loader gives them."""
    order = OrderConfig(shuffle="block", keep_lanes=keep_lanes)
    config = LoaderConfig(micro_batch_size=micro_batch, global_batch_size=whole, packing=packing, order=order)
    loads = [Load(dp, cost.__getitem__) for cost, dp in zip(costs, dp_sizes, strict=True)]
    arranger = Arranger(config, Costs(loads, loads[-1].tokens))
    batches = (np.arange(start, start + whole) for start in range(0, len(costs[0]), whole))
    return np.concatenate([ids[arranger.order([(Draw(i),) for i in ids.tolist()])] for ids in batches])
