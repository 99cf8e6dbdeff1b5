"""A made-up modality with its own encoder module takes one file in media/ and one in families/, and nothing else."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from mimo_loader import DataError, Layout, MimoLoader
from mimo_loader.cli import demo
from mimo_loader.loader.guard import misalignment
from mimo_loader.loader.internals import claims_of
from mimo_loader.media import modalities
from support import loading
from support.plugins import plugged_in

JOB = Layout.parse(["images=dp=2", "signals=dp=3", "language=dp=4"])
RANKS = {"images": range(2), "signals": range(2, 5), "language": range(5, 9)}


class SignalProcessor:
    """What the made-up model's makers would ship: the built-in processor, with signals too."""

    signal_token, image_token = "<|signal|>", "<|image_pad|>"

    def __init__(self):
        self.inner = transformers.AutoProcessor.from_pretrained(demo.processor(None))
        self.tokenizer, self.image_processor = self.inner.tokenizer, self.inner.image_processor
        self.tokenizer.add_tokens([self.signal_token], special_tokens=True)
        branch = "{% elif part.type == 'signal' %}<|signal|>{% else %}"
        self.chat_template = self.inner.chat_template.replace("{% else %}", branch)

    def apply_chat_template(self, *arguments, **options):
        return self.inner.apply_chat_template(*arguments, chat_template=self.chat_template, **options)

    def __call__(self, text, signals=None, **options):
        items = [item for own in signals or [] for item in own]
        lengths = map(len, items)
        text = [re.sub(re.escape(self.signal_token), lambda found: found[0] * next(lengths), own) for own in text]
        output = self.inner(text=text, **options)
        return {**output, "readings": torch.from_numpy(np.concatenate(items)) / 255} if items else output


def readings_of(number):
    return [bytes([number, item] * (1 + number % 5)) for item in range(number % 3)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("signals"), loading.rows(48, [1, 0])
    for number, row in enumerate(source):
        row["signals"] = [f"{number}-{item}.sig" for item in range(number % 3)]
        for name, data in zip(row["signals"], readings_of(number), strict=True):
            (folder / name).write_bytes(b"SIG" + data)
    path, processor = loading.write_jsonl(folder, source), SignalProcessor()
    with plugged_in(
        [file.read_text() for file in (Path(__file__).parents[1] / "fixtures" / "signals").glob("*.py")], folder
    ):
        yield lambda **options: loading.config(path, **{"processor": processor, "micro_batch_size": 12, **options})


@pytest.mark.parametrize("options", [{}, {"balance": True, "global_batch_size": 24, "packing": "in_batch"}])
def test_each_module_gets_its_own_media_of_the_same_samples(settings, options):
    claims, batches, stats = {}, {}, {}
    for rank in range(JOB.world_size):
        with MimoLoader(settings(**options), JOB, rank) as loader:
            batches[rank], claims[rank], stats[rank] = loading.take(loader, 2)[1], claims_of(loader), loader.stats()
    assert misalignment(claims) is None and any("signals placeholder" in claim.name for claim in claims[0])
    streams = [loading.ids(batches[rank] for rank in ranks) for ranks in RANKS.values()]
    assert streams[0] == streams[1] == streams[2]

    for module, ranks in RANKS.items():
        for rank in ranks:
            batch, items = batches[rank], [own for n in batches[rank].sample_ids for own in readings_of(n)]
            assert batch.num_media["signals"] == len(items)
            assert {name for name in ("images", "signals") if stats[rank][f"{name}_decoded"]} == {module} - {"language"}
            if module == "signals":
                expected = torch.tensor(list(b"".join(items))) / 255
                loading.assert_same(batch["modality_inputs"], {"signals": {"sensor": {"readings": expected}}})
            if module == "language":
                assert len(batch["modality_token_indices"]["signals"]) == sum(map(len, items))
                assert len(batch["modality_token_indices"]["images"]) == sum(batch.media_tokens["images"])


def test_the_index_adds_files_for_it_and_the_balancer_counts_it(settings, monkeypatch):
    def waiting(**options):
        steps = zip(*(loading.read(settings(**options), JOB, rank) for rank in RANKS["signals"]), strict=True)
        return sum(np.ptp([sum(batch.media_tokens["signals"]) for batch in step]) for step in steps)

    assert waiting(balance=True, global_batch_size=48) < waiting() / 2
    with MimoLoader(settings(use_index=True), JOB, 5) as loader:
        index = loader._source.planner.indexes[0]
        assert index.lookup(2).shapes["signals"] == [(6,), (6,)] and (index.folder / "signals.shapes.npy").exists()
        monkeypatch.setattr(modalities()["signals"], "measure", None)  # a language rank no longer opens them
        assert len(list(loader)) == 4


def test_a_state_resumes_under_another_layout(settings):
    with MimoLoader(settings(), JOB, 2) as loader:
        loading.take(loader, 1)
        state = json.loads(json.dumps(loader.state_dict()))
    resumed = loading.read(settings(), loading.ONE, count=1, state=state)[0]
    assert resumed.sample_ids == loading.read(settings(), loading.ONE, count=2)[1].sample_ids
    assert resumed["modality_inputs"].keys() == {"images", "signals"}


def test_media_that_no_module_takes_are_an_error(settings):
    with pytest.raises(DataError, match="signals, which no module takes"):
        loading.read(settings(on_bad_sample="skip"), loading.layout(1, 1), 1)
