"""The trainer's own CPU time, before finishing, with local workers and with the Ray service."""

import itertools
import statistics
import tempfile

import psutil

import common
import measure
from mimo_loader import MimoLoader, WorkerConfig
from mimo_loader.models.processor import load_processor
from support import loading, namespace, servers

COUNT = 24
BATCHES = 80  # far more than the prefetch holds, since Ray never rests for `measure.settle`


def run(config, cluster):
    """CPU ms a sample in the trainer's process, and in it together with all of Ray's; and MB a sample."""
    with MimoLoader(config, loading.layout(1, 1), 0) as loader:
        sent = []
        load_processor(loader.config).family.adapters["images"].finish = lambda joined, target: (
            sent.extend(a.pixels.nbytes for a in joined) or {}
        )
        loading.take(loader, 4)
        groups = [psutil.Process()], [member for node in cluster for member in measure.family(node.pid)]
        before = list(map(measure.cpu_seconds, groups))
        samples = sum(len(batch.sample_ids) for batch in itertools.islice(loader.stream(), BATCHES))
        own, others = (measure.cpu_seconds(group) - first for group, first in zip(groups, before, strict=True))
    return 1e3 * own / samples, 1e3 * (own + others) / samples, statistics.mean(sent) / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = common.write_rows(f"{folder}/rows.jsonl", common.photographs(folder, COUNT))
        options = {"processor_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 1024 * 1024}}}
        cluster, runs = servers.RayCluster(4), []
        kinds = {WorkerConfig(kind="thread"): [], WorkerConfig(service=cluster.address): cluster.nodes}
        try:
            for workers in [*kinds] * 3:  # in turn, so that a slow spell of the machine falls on both alike
                runs.append(run(loading.config(path, workers=workers, **options), kinds[workers]))
        finally:
            cluster.stop()
    local, remote = (list(zip(*runs[first::2], strict=True)) for first in (0, 1))
    print(common.hardware())
    rows = [[name, *map(common.spread, result[:2])] for name, result in (("local threads", local), ("service", remote))]
    common.show(["workers", "trainer's CPU ms a sample", "all processes"], rows)
    own, total = (statistics.median(local[i]) / statistics.median(remote[i]) for i in (0, 1))
    print(f"The trainer pays {own:.1f} times less, all {1 / total - 1:.0%} more; {remote[2][0]:.1f} MB a sample.")


if __name__ == "__main__":
    namespace.enter()
    main()
