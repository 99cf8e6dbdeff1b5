"""Runs the real `energon prepare` on each folder of a job, and writes what Energon's own loader finds in each split."""

import hashlib
import json
import sys
from pathlib import Path

from support import namespace

if __name__ == "__main__":
    namespace.enter()  # Energon's storage clients may look for cloud credentials

    from megatron import energon
    from megatron.energon.cli.main import main

    class Rows(energon.TaskEncoder):
        def batch(self, samples):
            (own,) = samples
            image = hashlib.md5(own.image.mul(255).round().byte().permute(1, 2, 0).numpy().tobytes()).hexdigest()
            return [image, *([own.caption] if hasattr(own, "caption") else [own.context, own.answers])]

    job_file = Path(sys.argv[1])
    job, found = json.loads(job_file.read_text()), {}
    for folder, flags in job["prepare"].items():
        main(
            ["prepare", folder, "--non-interactive", "--num-workers=1", "--no-progress", *flags], standalone_mode=False
        )
    for folder, names in job["exclude"].items():
        listing = Path(folder, ".nv-meta", "split.yaml")
        listing.write_text(listing.read_text().replace("exclude: []", f"exclude: {json.dumps(names)}"))
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    for path, split in job["read"]:
        rows = energon.get_val_dataset(path, split_part=split, batch_size=1, worker_config=workers, task_encoder=Rows())
        parts = energon.load_dataset(path).get_datasets(training=True, split_part=split, worker_config=workers)
        amounts = [[own.weight, own.repetitions] for own in parts.datasets]
        found[f"{path} {split}"] = {"rows": list(energon.get_loader(rows)), "amounts": amounts}
    job_file.write_text(json.dumps(found))
