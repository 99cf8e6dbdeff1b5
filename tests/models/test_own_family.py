"""Families from outside the package, and models whose positions the loader does not know."""

import shutil

import numpy as np
import pytest
import torch

from mimo_loader import ConfigError, DataError, ImageFamily
from support import loading, processors, sweep


class FromOne(ImageFamily):
    def positions(self, input_ids, sizes):
        return np.stack([np.arange(len(input_ids)) + 1, np.full(len(input_ids), len(sizes))])


class Whole(ImageFamily):
    """For `processors.llava`."""

    tokens = 16

    def expand(self, sizes):
        if (13, 13) in sizes:
            raise ValueError("unlucky")
        return ["<image>" * self.tokens] * len(sizes)

    def resize(self, pixels):
        planes = torch.from_numpy(pixels).permute(2, 0, 1)
        return self.processor.image_processor(planes, do_rescale=False, do_normalize=False)["pixel_values"][0].numpy()

    def finish(self, samples, device):
        images = [torch.from_numpy(image) for sample in samples for image in sample]
        options = {"do_resize": False, "do_center_crop": False, "device": device, "return_tensors": "pt"}
        return dict(self.processor.image_processor(images, **options))


@pytest.fixture
def model_of(saved, tmp_path):
    def beside(processor, config):
        folder = shutil.copytree(saved(processor), tmp_path / "model")
        (folder / "config.json").write_text(config)
        return str(folder)

    return beside


@pytest.mark.parametrize(
    ("processor", "config"),
    [
        ("llava", '{"model_type": "glm_image"}'),
        ("llava", '{"model_type": "theirs", "rope_scaling": {"mrope_section": [1, 1, 1]}}'),
        ("qwen", '{"model_type": "llava"}'),
    ],
)
def test_positions_of_an_unknown_scheme_are_refused_wherever_they_would_be_supplied(model_of, processor, config):
    folder, row = model_of(processor, config), loading.rows(1)[0]
    for options in ({}, {"batch_format": "transformers", "packing": "in_batch"}):
        with pytest.raises(ConfigError, match="a scheme of its own"):
            loading.one(row, processor=folder, **options)
    assert "position_ids" not in loading.one(row, processor=folder, batch_format="transformers")
    assert loading.one(row, processor=folder, family=FromOne)["position_ids"][:, 0, 0].tolist() == [1, 1]


def test_own_positions_restart_in_a_pack(saved):
    settings = loading.config(processor=saved("llava"), family=FromOne, packing="in_batch")
    batch = loading.read(settings, source=loading.rows(6))[0]
    firsts = batch["position_ids"][:, 0, batch["cu_seqlens_padded"][0, :-1]]
    assert firsts[0].tolist() == [1] * 6 and firsts[1].tolist() == [n // 16 for n in batch.media_tokens["images"]]


def test_own_tokens_and_pixels_equal_the_processors():
    stock, chats = processors.llava(), sweep.chats(sweep.SIZES)
    batch = sweep.first_batch(stock, chats, batch_format="transformers", family=Whole)[0]
    sweep.assert_equal_to_stock(batch, stock, chats)
    with pytest.raises(DataError, match="13x13: unlucky"):
        sweep.first_batch(stock, sweep.chats([[(13, 13)]]), family=Whole)


def test_a_family_is_found_by_name_in_worker_processes(saved, tmp_path):
    path = loading.write_jsonl(tmp_path, loading.rows(12))
    settings = loading.config(
        path, processor=saved("llava"), family=f"{__name__}:Whole", workers={"kind": "process", "start_method": "fork"}
    )
    loading.assert_same(loading.read(settings), loading.read(loading.config(path, processor=saved("llava"))))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (type("Miscounts", (Whole,), {"tokens": 15}), "in input_ids.*Mend Miscounts"),
        (type("Blank", (Whole,), {"resize": lambda *given: 0 * Whole.resize(*given)}), "in pixel_values"),
        (type("Half", (ImageFamily,), {"resize": Whole.resize}), "both or neither"),
        (type("Short", (ImageFamily,), {"positions": lambda *_: [0]}), r"the shape \(1,\)"),
        (type("Typo", (ImageFamily,), {"position": FromOne.positions}), "overrides none"),
        (dict, "must be a subclass"),
        ("nowhere:Family", "Cannot import"),
    ],
)
def test_a_wrong_family_is_refused(saved, family, message):
    with pytest.raises(ConfigError, match=message):
        loading.one(loading.rows(1)[0], processor=saved("llava"), family=family)


def expand_wrongly_for_one_size(self, sizes):
    return ["<image>" * (15 if size == (80, 100) else 16) for size in sizes]


@pytest.mark.parametrize("base", [ImageFamily, Whole])
def test_an_encoder_rank_stops_where_own_tokens_are_wrong_for_one_size(saved, base):
    family = type("Slips", (base,), {"expand": expand_wrongly_for_one_size})
    with pytest.raises(DataError, match="other tokens for an image of 100x80"):
        loading.one(loading.rows(1, [1], (100, 80))[0], processor=saved("llava"), family=family)
