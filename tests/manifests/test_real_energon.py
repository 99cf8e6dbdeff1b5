"""Folders from the real `energon prepare`, beside Energon's own loader."""

import hashlib
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from mimo_loader.config.derived import datasets_of
from mimo_loader.manifests import expand
from support import namespace
from support.loading import assert_same, config, encoded, one, picture
from support.prepared import batches, shard
from support.stored import write

TESTS = Path(__file__).parents[1]
SPLITS = ("train", "val", "test")
FIELD_MAPS = {
    "VQASample": {"image": "png", "context": "json[q]", "answers": "json[a][long]"},
    "CaptioningSample": {"image": "jpg,mask.png", "caption": "txt"},
}


@pytest.mark.slow
def test_each_split_has_the_samples_and_weights_that_energon_finds(tmp_path, caplog):
    if not namespace.available() or not any(importlib.metadata.distributions(name="megatron-energon")):
        pytest.skip("needs megatron-energon, and a loopback-only network namespace (unshare -rn)")
    pictures = [picture(seed, 32, 32) for seed in range(61)]
    images = {hashlib.md5(np.asarray(own).tobytes()).hexdigest(): encoded(own) for own in pictures}
    job = {"prepare": {}, "exclude": {}}
    for kind, field_map in FIELD_MAPS.items():
        for number in range(5):
            rows = {
                f"{'long/' * 25 * (number == 2)}{n:03}": {
                    "png": encoded(pictures[n]),
                    "mask.png": encoded(pictures[n + 1]),
                    "json": {"q": f"Q{n}?", "a": {"long": f"A{n}."}, "question": "no", "caption": "no"},
                    "txt": f"Caption {n}.".encode(),
                }
                for n in range(12 * number, 12 * number + 12)
            }
            write(tmp_path / kind, {f"shards/s-{number}.tar": shard(rows)})
        flags = ["--split-ratio=3,1,1", f"--sample-type={kind}", f"--field-map={json.dumps(field_map)}"]
        job["prepare"][str(tmp_path / kind)] = flags
    job["exclude"][str(tmp_path / "VQASample")] = ["shards/s-1.tar", "shards/s-0.tar/003", "shards/s-3.tar/040"]

    first, second = ({"path": kind} for kind in FIELD_MAPS)
    old = {"datasets": [{**first, "weight": 3}, {**second, "split_part": "test"}]}
    splits = {
        "train": {"blend": [{"path": "v1.yaml", "weight": 2, "split_part": "val"}, {**second, "weight": 0.5}]},
        "val": {"blend_epochized": [{**first, "repetitions": 2}, {**second, "repetitions": 0.5}]},
        "test": {**first, "split_part": "val"},
    }
    for name, kind, own in (("v1", "Metadataset", dict.fromkeys(SPLITS, old)), ("v2", "MetadatasetV2", splits)):
        content = {"__module__": "megatron.energon", "__class__": kind, "splits": json.loads(json.dumps(own))}
        write(tmp_path, {f"{name}.yaml": yaml.dump(content)})
    job["read"] = [[str(tmp_path / name), split] for name in (*FIELD_MAPS, "v1.yaml", "v2.yaml") for split in SPLITS]
    (tmp_path / "job").write_text(json.dumps(job))
    command = namespace.command(TESTS / "isolated" / "energon_rows.py", tmp_path / "job")
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(TESTS)}, timeout=300)

    found = json.loads((tmp_path / "job").read_text())
    caplog.set_level("INFO", "mimo_loader")
    for path, split in job["read"]:
        theirs, ours = found[f"{path} {split}"], batches(path, split=split)
        assert len(ours) == len(theirs["rows"]) > 0
        for batch, (image, *texts) in zip(ours, theirs["rows"], strict=True):
            row = dict(zip(("question", "answer") if len(texts) == 2 else ("caption",), texts, strict=True))
            assert_same(dict(batch), dict(one({"images": [images[image]], **row})))
        datasets = datasets_of(expand(config(dataset={"path": path, "split": split})))
        for own, amounts in zip(datasets, theirs["amounts"], strict=True):
            assert [own.weight, own.repeats] == pytest.approx(amounts)
    assert ".idx" not in caplog.text
