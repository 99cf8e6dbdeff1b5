"""The ragged workload on which balancing and packing are judged."""

import numpy as np

from mimo_loader import Layout, LoaderConfig, OrderConfig
from mimo_loader.layout import encoders
from mimo_loader.order.blend import Draw
from mimo_loader.plan.arrange import Arranger
from mimo_loader.plan.entries import BlendEntry, Costs, Load
from mimo_loader.plan.workload import Slots, Workload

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


def arranger(costs, micro_batch, layout, keep_lanes=False, **settings):
    """`costs` has each sample's tokens for each encoder, and last for the language model."""
    order = OrderConfig(shuffle="block", keep_lanes=keep_lanes)
    config = LoaderConfig(micro_batch_size=micro_batch, order=order, **{"packing": "in_batch", **settings})
    names = [*(encoders(layout) or ["images"]), "language"]
    loads = [Load(name, cost.__getitem__) for name, cost in zip(names, costs, strict=True)]
    return Arranger(Workload(config, Costs(layout, loads, loads[-1].tokens), [BlendEntry(len(costs[0]))]))


def separate(dp_sizes, pp=1):
    return Layout({"images": {"dp": dp_sizes[0]}, "language": {"dp": dp_sizes[1], "pp": pp}})


def global_batches(count, whole):
    return [[(Draw(i),) for i in range(start, start + whole)] for start in range(0, count, whole)]


def evened(costs, micro_batch, whole, dp_sizes, **settings):
    """The samples in the order that they get where ranks meet at every micro-batch."""
    own = arranger(costs, micro_batch, separate(dp_sizes), **settings)
    return np.concatenate([np.add(own.evened(b), b[0][0].sample_id) for b in global_batches(len(costs[0]), whole)])


def step_ratio(arranger, batches, orders):
    slots = (Slots.of([batch[place] for place in order]) for batch, order in zip(batches, orders, strict=True))
    return np.mean(list(map(arranger.workload.step_ratio, slots)))
