"""Model families beside their own processors, on images that all differ in size."""

import common
import peers
from support import families, processors

FAMILIES = {**families.NINE, "Qwen-VL": processors.qwen, "SmolVLM": processors.smolvlm}


def compare(job, runs, batches):
    loaders = {
        "stock": peers.data_loader(job, 0),
        "language": peers.ours(job, 0, rank=1),
        "unfinished": peers.ours(job, 0, finish=False),
        "finished": peers.ours(job, 0),
    }
    cpu, last = common.in_turns({name: own.__next__ for name, own in loaders.items()}, runs, peers.BATCH, batches)
    peers.check(job, *last["finished"])
    digits = {"language": 0, "unfinished": 1, "finished": 1}
    return [common.median(cpu["stock"]), *(common.spread(cpu["stock"] / cpu[name], d) for name, d in digits.items())]


def main(args, folder):
    names, runs, batches = (["LLaVA", "Qwen-VL"], 1, 1) if args.tiny else (FAMILIES, 5, 4)
    rows = common.in_unique_sizes(common.image_rows(args, folder, (1 + runs) * batches * peers.BATCH), folder)
    common.write_rows(folder / "rows.jsonl", rows)
    table = []
    for name in names:
        FAMILIES[name]().save_pretrained(folder / name)
        table.append([name, *compare(peers.Job(folder, str(folder / name), rows), runs, batches)])
    ratios = ["language rank", "encoder rank before finishing", "encoder rank in all"]
    common.show(["family", "processor, CPU ms a sample", *ratios], table)


if __name__ == "__main__":
    common.run(main, __doc__, common.DATA)
