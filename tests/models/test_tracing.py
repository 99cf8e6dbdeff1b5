"""The general path: a processor's own code, followed without pixels."""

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
from mimo_loader.models.counted_text import CountedText
from mimo_loader.models.images import GeneralImages
from mimo_loader.models.traced_images import TracedImages
from mimo_loader.models.tracing.ghost import Untraceable, image_ghost
from mimo_loader.models.tracing.tape import run_in_uint8
from support import families, loading, oracles, processors, sweep

SIDES = st.integers(30, 900)


@functools.cache
def traced(name):
    return TracedImages(families.NINE[name]())


@pytest.mark.parametrize("name", families.NINE)
@settings(max_examples=6)
@given(st.lists(st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=2), min_size=1, max_size=2))
def test_any_sizes_give_the_processors_own_text_and_tensors(name, shapes):
    ours = traced(name)
    plain, device = GeneralImages(ours.processor), BatchDevice()
    samples = [[(Images().example(shape), shape) for shape in own] for own in shapes]
    assert ours.is_traced and [ours.measure(own) for own in shapes] == [plain.measure(own) for own in shapes]
    sent = pickle.loads(pickle.dumps(ours.join(samples)))
    loading.assert_same(ours.finish(sent, device), plain.finish(plain.join(samples), device))


@pytest.mark.parametrize("name", families.NINE)
def test_no_rank_runs_the_processor_and_a_worker_sends_a_quarter(name, monkeypatch):
    ours = traced(name)
    monkeypatch.setattr(ours, "run", None)
    joined = ours.join([[(Images().example((411, 623)), (411, 623))]])
    finished = sum(tensor.nbytes for tensor in ours.finish(joined, BatchDevice()).values())
    assert len(pickle.dumps(joined)) < 0.26 * finished


def test_an_encoder_rank_stops_at_an_image_whose_tokens_language_ranks_got_wrong(monkeypatch):
    text, row = CountedText.text, loading.rows(6, [1], (100, 80))
    monkeypatch.setattr(CountedText, "text", lambda own, shape: text(own, shape) + "<image>" * (shape == (80, 100)))
    monkeypatch.setattr("mimo_loader.models.images.GeneralImages.proof_shapes", ([(70, 70)],))
    settings = loading.config(processor=processors.llava(), on_bad_sample="skip")
    assert loading.read(settings, loading.layout(), 2, source=row)[0].media_tokens["images"] == [17, 17]
    with pytest.raises(DataError, match="other tokens for an image of 100x80 than language ranks predict"):
        loading.read(settings, loading.layout(), 0, source=row)


class Stretching(transformers.CLIPImageProcessor):
    """It reads the pixels."""

    def rescale_and_normalize(self, images, *arguments, **options):
        return images / float(images.max())


def test_a_processor_that_reads_pixels_runs_in_full_and_says_so(caplog):
    stock, chats = processors.llava(), sweep.chats(sweep.SIZES[:1])
    stock.image_processor = Stretching(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
    sweep.assert_equal_to_stock(sweep.first_batch(stock, chats, batch_format="transformers")[0], stock, chats)
    assert "cannot be followed without pixels" in caplog.text


def test_llama_4s_bfloat16_comes_out_exactly():
    stock, chats = families.llama4(), sweep.chats(sweep.SIZES[:1])
    batch = sweep.first_batch(stock, chats, batch_format="transformers", pixel_dtype="bfloat16")[0]
    loading.assert_same(batch["pixel_values"], oracles.stock_batch(stock, chats)["pixel_values"])


def in_place_after_a_read(image):
    floats = image.float()
    return torch.stack([floats + 1, floats.mul_(2), floats.clone().sub_(3)], 1)


def joined_along_the_last_axis(image):
    return torch.cat([image[:, :, 2:] / 3, image.flip(1) * 0.5, image[:, :, :1].float()], dim=-1)


def one_piece_twice(image):
    floats = image.permute(1, 2, 0).to(torch.bfloat16)
    return torch.cat([floats, floats])


def assigned(image):
    floats = image / 255
    floats[:, :2] = 7
    return floats.chunk(2, 2)[1]


@pytest.mark.parametrize("work", [in_place_after_a_read, joined_along_the_last_axis, one_piece_twice, assigned])
def test_a_replay_equals_the_code_that_was_followed(work):
    (image, ghost), pixels = image_ghost(5, 8), torch.from_numpy(Images().example((5, 8))).permute(2, 0, 1)
    tape = run_in_uint8({"out": work(ghost)}, {image: pixels[None]})
    loading.assert_same(tape.replay(BatchDevice())["out"], work(pixels).float())


def test_a_write_that_a_view_would_see_is_not_followed():
    floats = image_ghost(5, 8)[1].float()
    view = floats[0]
    with pytest.raises(Untraceable, match="in use elsewhere"):
        floats.mul_(2)
    assert view.shape == (5, 8)


def test_threads_that_share_a_processor_give_the_inline_batches():
    stock, source = families.pixtral(), loading.rows(48)
    inline = loading.read(loading.config(processor=stock), source=source)
    workers = {"num_workers": 4, "kind": "thread"}
    with MimoLoader(loading.config(processor=stock, workers=workers), loading.ONE, source=source) as loader:
        loading.assert_same(list(loader), inline)
