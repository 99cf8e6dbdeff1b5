"""The general path: a processor's own code, less its tokenizer and its normalising."""

import functools
import pickle

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import DataError, MimoLoader
from mimo_loader.device import BatchDevice
from mimo_loader.media.images import Images
from mimo_loader.models.bare_call import CountedText
from mimo_loader.models.bare_images import BareImages
from mimo_loader.models.images import ProcessorImages
from mimo_loader.models.processor import General
from support import families, loading, oracles, processors, sweep

SIDES = st.integers(30, 900)


def adapters_of(stock):
    """The bare one, and the processor's own."""
    family = General(stock, loading.config(processor=stock))
    plain = ProcessorImages(family)
    family.adapters["images"] = ours = BareImages(plain)
    return ours, plain


@functools.cache
def named(name):
    return adapters_of(families.NINE[name]())


def assert_same_tensors(ours, plain, shapes):
    samples, device = [[(Images().example(shape), shape) for shape in own] for own in shapes], BatchDevice()
    sent = pickle.loads(pickle.dumps(ours.join(samples)))
    loading.assert_same(ours.finish(sent, device), plain.finish(plain.join(samples), device))


@pytest.mark.parametrize("name", families.NINE)
@settings(max_examples=6)
@given(st.lists(st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=2), min_size=1, max_size=2))
def test_any_sizes_give_the_processors_own_text_and_tensors(name, shapes):
    ours, plain = named(name)
    assert [ours.measure(own) for own in shapes] == [plain.measure(own) for own in shapes]
    assert_same_tensors(ours, plain, shapes)


@pytest.mark.parametrize("name", families.NINE)
def test_no_rank_runs_the_whole_processor_and_a_worker_sends_a_quarter(name, monkeypatch):
    ours, plain = named(name)
    monkeypatch.setattr(plain, "run", None)
    joined = ours.join([[(Images().example((411, 623)), (411, 623))]])
    finished = sum(tensor.nbytes for tensor in ours.finish(joined, BatchDevice()).values())
    assert len(pickle.dumps(joined)) < 0.26 * finished or (name == "Pixtral" and families.pixtral_always_pads())


def test_an_encoder_rank_stops_at_an_image_whose_tokens_language_ranks_got_wrong(monkeypatch):
    text, row = CountedText.text, loading.rows(6, [1], (100, 80))
    monkeypatch.setattr(CountedText, "text", lambda own, shape: text(own, shape) + "<image>" * (shape == (80, 100)))
    settings = loading.config(processor=processors.llava(), on_bad_sample="skip")
    assert loading.read(settings, loading.layout(), 2, source=row)[0].media_tokens["images"] == [17, 17]
    with pytest.raises(DataError, match="other tokens for an image of 100x80 than language ranks predict"):
        loading.read(settings, loading.layout(), 0, source=row)


SMALL = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}


def llava_with(kind):
    stock = processors.llava()
    stock.image_processor = kind(**SMALL)
    return stock


class Stretching(transformers.CLIPImageProcessor):
    """It brightens dark images, which the made-up ones are not."""

    def rescale_and_normalize(self, images, *arguments, **options):
        return images / float(images.max()) if images.max() < 100 else images / 255


def test_a_processor_that_normalises_by_other_pixels_does_so_itself():
    ours, plain = adapters_of(llava_with(Stretching))
    assert ours.uint8_options is None
    assert_same_tensors(ours, plain, [[(80, 90)], [(70, 70)]])


class PadsSquares(transformers.CLIPImageProcessor):
    """It pads after normalising, and only at a size that no made-up image has."""

    def _preprocess(self, images, **options):
        output = super()._preprocess(images, **options)
        if images[0].shape[-2:] == (77, 77):
            output["pixel_values"] = torch.nn.functional.pad(output["pixel_values"], (0, 1))
        return output


def test_padding_that_the_proof_did_not_meet_is_not_taken_for_black_pixels():
    ours, plain = adapters_of(llava_with(PadsSquares))
    assert ours.uint8_options == {}
    assert_same_tensors(ours, plain, [[(77, 77)]])


class MasksZeros(transformers.CLIPImageProcessor):
    def _preprocess(self, images, **options):
        output = super()._preprocess(images, **options)
        output["pixel_mask"] = output["pixel_values"].any(dim=1)
        return output


def test_a_mask_that_is_made_from_normalised_pixels_keeps_black_ones():
    assert adapters_of(llava_with(MasksZeros))[0].uint8_options is None


def test_a_processor_that_works_in_pillow_runs_in_full_and_says_so(caplog):
    stock, chats = llava_with(transformers.CLIPImageProcessorPil), sweep.chats(sweep.SIZES[:1])
    sweep.assert_equal_to_stock(sweep.first_batch(stock, chats, batch_format="transformers")[0], stock, chats)
    assert "every rank runs it in full" in caplog.text and "backend='torchvision'" in caplog.text


def test_llama_4s_bfloat16_comes_out_exactly():
    stock, chats = families.llama4(), sweep.chats(sweep.SIZES[:1])
    batch = sweep.first_batch(stock, chats, batch_format="transformers", pixel_dtype="bfloat16")[0]
    loading.assert_same(batch["pixel_values"], oracles.stock_batch(stock, chats)["pixel_values"])


def test_threads_that_share_a_processor_give_the_inline_batches():
    stock, source = families.pixtral(), loading.rows(48)
    inline = loading.read(loading.config(processor=stock), source=source)
    workers = {"num_workers": 4, "kind": "thread"}
    with MimoLoader(loading.config(processor=stock, workers=workers), loading.ONE, source=source) as loader:
        loading.assert_same(list(loader), inline)
