import json
import re
import tempfile
import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mimo_loader import ConfigError, DataError, Layout, MimoLoader, MimoLoaderError, OrderConfig
from mimo_loader.loader.guard import misalignment
from mimo_loader.loader.internals import claims_of
from support import loading
from support.formats import write_parquet, write_tar
from support.loading import ONE, config, damaged, encoded, layout, picture, read, rows

SINGLE = OrderConfig(dataloader_type="single")
pytestmark = pytest.mark.filterwarnings("ignore::Warning:PIL")


def test_by_default_a_bad_sample_names_its_file_row_rank_and_cause_and_is_not_passed(tmp_path):
    with MimoLoader(config(loading.write_jsonl(tmp_path, damaged()), order=SINGLE), layout(), 3) as loader:
        for _ in range(2):
            with pytest.raises(DataError, match=r"train\.jsonl, row 3 \(rank 3\): the image .*format is not known"):
                list(loader)
        assert loader.consumed_samples == 0


@pytest.mark.parametrize("packing", ["none", "in_batch"])
def test_skipping_turns_the_slot_into_filler_on_every_rank(packing):
    settings = config(order=SINGLE, on_bad_sample="skip", packing=packing)
    assert loading.joined(settings, layout(), source=damaged()) == [[0, 2, 4, 5], [6, 7, 8, 9, 11]]
    with MimoLoader(settings, ONE, source=damaged()) as loader:
        first = next(iter(loader))
        assert loading.text(first, supervised=True) == "".join(
            f"{damaged()[i]['answer']}<|im_end|>" for i in (0, 2, 4, 5)
        )
        assert loader.stats()["skips"] == {"malformed row": 1, "unreadable image": 1}


def test_the_skip_budget_ends_the_run():
    with pytest.raises(DataError, match=r"max_skips=2.*'image count': 1"):
        read(config(order=SINGLE, on_bad_sample="skip", max_skips=2), source=damaged())


def with_broken_pixels():
    source = rows(6, images=(1,))
    data = encoded(picture(0, 200, 150), "JPEG")
    source[2]["images"] = [data[: len(data) // 2]]
    return source


def test_broken_pixels_become_a_blank_image_of_the_headers_size(caplog):
    broken = with_broken_pixels()[2]
    batch = loading.one(broken, on_bad_sample="skip")
    blank = loading.one({**broken, "images": [Image.new("RGB", (200, 150), "white")]})
    loading.assert_same(batch["modality_inputs"], blank["modality_inputs"])
    assert "A blank image takes its place. The sample has no loss." in caplog.text


@pytest.mark.parametrize("use_index", [False, True])
@pytest.mark.parametrize(
    "job", [ONE, Layout.parse(["language=pp=2,dp=2"]), loading.colocated(2, 3), loading.colocated(6, 1)], ids=str
)
def test_a_sample_with_a_blank_has_no_loss_on_any_rank_that_holds_its_labels(job, use_index):
    source, claims = with_broken_pixels(), {}
    for rank in range(job.world_size):
        settings = config(order=SINGLE, on_bad_sample="skip", use_index=use_index)
        with MimoLoader(settings, job, rank, source=source) as loader:
            batch, claims[rank] = next(iter(loader)), claims_of(loader)
        if batch["labels"] is not None:
            answers = [f"{source[i]['answer']}<|im_end|>" for i in batch.sample_ids if i != 2]
            assert loading.text(batch, supervised=True) == "".join(answers)
            assert batch.num_supervised_tokens == (batch["labels"] >= 0).sum()
    assert misalignment(claims) is None


class Flaky(list):
    calls = 0

    def __getitem__(self, number):
        if number == 50:
            self.calls += 1
            self.open_my_database()
        return super().__getitem__(number)

    def open_my_database(self):
        raise FileNotFoundError(2, "no such table")


@pytest.mark.parametrize("workers", [{"num_workers": 0}, {"kind": "process", "start_method": "fork"}], ids=str)
def test_a_users_getitem_that_raises_shows_its_traceback_and_is_not_tried_again(workers):
    source = Flaky(rows(1, images=(0,)) * 1000)
    with pytest.raises(DataError, match=r"row 50 .*no such table") as caught:
        read(config(order=SINGLE, workers=workers), source=source)
    assert "in open_my_database" in "".join(traceback.format_exception(caught.value))
    assert source.calls <= 1


def test_a_lone_encoder_named_after_another_modality_is_refused():
    with pytest.raises(ConfigError, match="only encoder is named 'audio', but the model takes only images"):
        read(config(), Layout.parse(["audio=dp=1", "language=dp=1"]), source=rows(6))


def assert_aligned_or_refused(path=None, *, refusals, **options):
    """The ranks agree on every batch, unless one is refused. `refusals` maps each allowed message to its type."""
    settings, batches = config(path, micro_batch_size=2, order=SINGLE, on_bad_sample="skip"), []
    for rank in (0, 1):
        try:
            batches.append(read(settings, layout(1, 1), rank, **options))
        except MimoLoaderError as error:
            if not any(
                re.search(pattern, str(error)) and isinstance(error, kind) for pattern, kind in refusals.items()
            ):
                raise
    if len(batches) < 2:
        return
    for encoder, language in zip(*batches, strict=True):
        assert encoder.sample_ids == language.sample_ids
        loading.assert_same(encoder["input_ids"], language["input_ids"])
        patches = len(loading.pixels(encoder)["hidden_states"]) if encoder["modality_inputs"] else 0
        assert patches == 4 * len(language["modality_token_indices"]["images"])


def damage(data, draw):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        data[draw(st.integers(0, min(len(data) - 1, draw(st.sampled_from([40, 700, 10**6])))))] = draw(
            st.integers(0, 255)
        )
    return bytes(data[: draw(st.one_of(st.none(), st.integers(0, len(data))))])


KEYS = ["role", "from", "content", "value", "type", "text", "image", "image_url", "url", "bytes", "path", "tool_calls"]
KEYS += ["function", "name", "arguments", "index", "user", "assistant", "gt_parse", "gt_parses", "weight"]
WORDS = ["user", "assistant", "system", "function_call", "image", "text", "<image>", "<|im_end|>", "data:,x", "", "{"]
LEAVES = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from(WORDS), st.binary(max_size=3))
JUNK = st.recursive(LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.sampled_from(KEYS), v, max_size=4))


def good_rows():
    image = encoded(picture(0, 30, 30))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Q"}]
    calls = [{"function": {"name": "f", "arguments": "{}"}}]
    return [
        {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "A", "tool_calls": None}]},
        {"messages": [{"role": "assistant", "content": "A", "tool_calls": calls}], "tools": [{}], "system": "S"},
        {"images": [image], "texts": [{"user": "Q", "assistant": "A"}]},
        {"image": {"bytes": image}, "ground_truth": {"gt_parses": [{"a": 1}]}},
        {"image": image, "prompt": "Q", "completion": "A"},
    ]


@pytest.mark.slow
@settings(max_examples=400)
@given(st.integers(0, 4), st.data())
def test_damaged_rows_end_in_a_batch_or_our_error(kind, data):
    holder = source = [good_rows()[kind], good_rows()[kind]]
    key = data.draw(st.integers(0, 1))
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5)) < 5:
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(JUNK)
    assert_aligned_or_refused(source=source, refusals={"the image .* is at none of": DataError})


@settings(max_examples=250)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]), st.data())
def test_damaged_images_are_skipped_or_blanked_and_never_end_the_run(kind, data):
    image = damage(encoded(picture(0, 40, 30), kind), data.draw)
    assert_aligned_or_refused(source=[{"image": image, "text": "A"}, {"image": picture(1), "text": "B"}], refusals={})


NO_ROWS = [r"a\.\w+ has 0 rows", "None of the rows tried can be read", r"The rows of .*a\.\w+ .* fit no schema"]
REFUSALS = {
    "tar": [r"a\.tar is damaged"],
    "parquet": [r"a\.parquet is damaged in (its footer|rows)"],
    "json": [r"a\.json is not valid JSON at row"],
    "jsonl": [r"a\.jsonl is not valid JSON at row"],  # if it now opens like an array
    "csv": [r"The first line of .*a\.csv gives the columns", "Look for an unpaired quote", "the quotes are unpaired"],
}


@pytest.mark.slow
@settings(max_examples=200)
@given(st.sampled_from(list(REFUSALS)), st.data())
def test_damaged_files_end_in_a_batch_or_our_error(suffix, data):
    texts = [{"question": "Q", "answer": "A"}] * 4
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"a.{suffix}")
        if suffix in ("tar", "parquet"):
            (write_tar if suffix == "tar" else write_parquet)(path, rows(4, size=(8, 8)))
        else:
            forms = {"json": json.dumps(texts), "jsonl": "\n".join(map(json.dumps, texts))}
            path.write_text(forms.get(suffix, "question,answer\n" + 'Q,"A"\n' * 4))
        path.write_bytes(damage(path.read_bytes(), data.draw))
        refusals = dict.fromkeys(REFUSALS[suffix] + NO_ROWS, DataError)
        assert_aligned_or_refused(path, refusals=refusals | {"An epoch has 1 .*fewer than one": ConfigError})
