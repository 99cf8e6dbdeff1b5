"""The trainer's own CPU time, before finishing, with local workers and with the Ray service."""

import itertools
import statistics

import psutil

import common
import measure
from mimo_loader import WorkerConfig
from support import loading, namespace, servers


def compare(config, nodes, batches):
    """CPU ms a sample in the trainer's process, and in it together with all of Ray's; and MB a sample."""
    with common.fresh_loader(config, loading.layout(1, 1)) as loader:
        sent = []
        common.adapters(loader)["images"].finish = lambda joined, device: (
            sent.extend(image.pixels.nbytes for image in joined) or {}
        )
        loading.take(loader, 4)
        groups = [psutil.Process()], [member for node in nodes for member in measure.family(node.pid)]
        before = list(map(measure.cpu_seconds, groups))
        samples = sum(len(batch.sample_ids) for batch in itertools.islice(loader.stream(), batches))
        own, others = (measure.cpu_seconds(group) - first for group, first in zip(groups, before, strict=True))
    return 1e3 * own / samples, 1e3 * (own + others) / samples, statistics.mean(sent) / 1e6


def main(args, folder):
    # Far more batches than the prefetch holds, since Ray never rests for `measure.settle`.
    count, runs, batches = (1, 1, 2) if args.tiny else (2, 3, 60)
    path = common.write_rows(folder / "rows.jsonl", common.photographs(folder, 24, args.tiny))
    options = {"processor_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 1024 * 1024}}}
    cluster = servers.RayCluster(2 * count)
    kinds = {
        "local threads": (WorkerConfig(num_workers=count, kind="thread"), []),
        "service": (WorkerConfig(num_workers=count, service=cluster.address), cluster.nodes),
    }
    found = {name: [] for name in kinds}
    try:
        for _ in range(runs):  # in turn, so that a slow spell of the machine falls on both alike
            for name, (workers, nodes) in kinds.items():
                found[name].append(compare(loading.config(path, workers=workers, **options), nodes, batches))
    finally:
        cluster.stop()
    table = []
    for name, results in found.items():
        trainer, everything, sent = zip(*results, strict=True)
        table.append([name, common.spread(trainer), common.spread(everything), common.median(sent)])
    common.show(["workers", "trainer's CPU ms a sample", "all processes", "MB of pixels a sample"], table)


if __name__ == "__main__":
    namespace.enter()
    common.run(main, __doc__)
