"""A row is trained on as it was meant, or is refused by name; and nothing in it goes unread in silence."""

import logging

import numpy as np
import pytest

from mimo_loader import DataError, DatasetConfig, MimoLoader
from support import loading
from support.chats import ANSWER, BASE64, IMAGE, SEEN, TEXT, URL, asking, chat, messages, sharegpt
from support.loading import assert_same, config, encoded, one, picture, read
from support.stored import opened

WIDE = encoded(picture(1, 112, 56))
SEEN_WIDE = SEEN.replace("<|image_pad|>", "<|image_pad|>" * 2)
QA = {"question": "Q", "answer": "A"}


def two_answers(first, second=()):
    return {
        "messages": messages(("user", "Q"), ("assistant", "one", first), ("user", "R"), ("assistant", "two", second))
    }


@pytest.mark.parametrize(
    "mark", [{"loss_mask": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"training": False}, {"weight": "0"}]
)
def test_a_masked_answer_is_context(mark):
    assert loading.text(one(two_answers(mark)), supervised=True) == "two<|im_end|>"


@pytest.mark.parametrize("packing", ["none", "in_batch"])
def test_weights_reach_the_loss_mask(packing):
    batch = one(two_answers({"weight": 0.25}, {"weight": 2.0}), packing=packing)
    assert batch["loss_mask"][batch["labels"] != -100].tolist() == [0.25] * 4 + [2.0] * 4
    assert batch["loss_mask"].sum() == 9 and batch.num_supervised_tokens == 8


def test_labels_cannot_carry_weights_even_when_skipping():
    with pytest.raises(DataError, match=r"weight 0\.25.*batch_format='megatron'"):
        one(two_answers({"weight": 0.25}), batch_format="transformers", on_bad_sample="skip")


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (
            {"query": "Its colour?", "response": "Red.", "history": [["What is it?", "A cup."]]},
            [("user", "What is it?"), ("assistant", "A cup."), ("user", "Its colour?"), ("assistant", "Red.")],
        ),
        (
            {"instruction": "<image>Translate.", "input": "rouge", "output": "red", "images": [IMAGE]},
            [("user", f"{SEEN}Translate.\nrouge"), ("assistant", "red")],
        ),
        ({**QA, "context": "It rains."}, [("user", "It rains.\n\nQ"), ("assistant", "A")]),
        (
            {"image": IMAGE, "prompt": "Read the total.", "text": "42"},
            [("user", f"{SEEN}Read the total."), ("assistant", "42")],
        ),
        (
            {"images": [IMAGE, WIDE], "question": "Is <image2> wider than <image1>?", "answer": "Yes"},
            [("user", f"Is {SEEN_WIDE} wider than {SEEN}?"), ("assistant", "Yes")],
        ),
        ({"question": "Q", "answers": ["b", "a", "a", "b", "c"]}, [("user", "Q"), ("assistant", "b")]),
        ({"question": "Q", "answers": [{"answer": a} for a in "abb"]}, [("user", "Q"), ("assistant", "b")]),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, [("user", "Q"), ("assistant", "A")]),
    ],
)
def test_a_row_gives_the_turns_that_it_means(row, turns):
    assert loading.text(one(row)) == chat(*turns)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"input": "Q", "output": "A"}, {"columns": {"question": "input", "answer": "output"}}),
        ({"prompt": "A"}, {"columns": {"caption": "prompt"}, "prompt": "Q"}),
        ({"prompt": "A", "text": "A"}, {"prompt": "Q"}),
        (
            {"question": "", "context": "Q", "answer": "A"},
            {"schema": lambda row: {**row, "question": "<image>" + row["context"]}},
        ),
        ({**QA, "voice": "formal", "video_id": "v1.mp4", "meta": {"from": "b.png"}}, {}),
        ({"question": "Q", "answers": '["A", "B"]', "tools": np.array([])}, {}),
        ({"messages": asking({"type": "image"}, "<image>\nQ")}, {}),
    ],
)
def test_nothing_is_read_twice_or_for_what_it_is_not(row, options):
    assert_same(one({**row, "image": IMAGE}, dataset=DatasetConfig(**options)), one({**QA, "image": IMAGE}))


def test_mapped_columns_keep_the_history_and_the_input():
    row = {"ask": "Q", "input": "more", "reply": "A", "history": [["P", "B"]]}
    batch = one(row, dataset=DatasetConfig(columns={"question": "ask", "answer": "reply"}))
    assert loading.text(batch) == chat(("user", "P"), ("assistant", "B"), ("user", "Q\nmore"), ("assistant", "A"))


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "image_url", "value": URL}, {"type": "text", "value": "Q"}],
        [{"type": "image", "base64": BASE64}, TEXT],
        [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT],
    ],
)
def test_every_spelling_of_a_part_loads(parts):
    assert_same(one({"messages": asking(*parts)}), one({"image": IMAGE, **QA}))


def test_a_document_has_no_template_and_all_its_text_is_learnt():
    batch = one({"text": "Intro <image> middle <image> end.", "images": [IMAGE, WIDE]})
    assert loading.text(batch) == f"Intro {SEEN} middle {SEEN_WIDE} end.<|im_end|>"
    assert loading.text(batch, supervised=True) == "ntro  middle  end.<|im_end|>"
    assert_same(batch, one({"texts": ["Intro ", None, " middle ", None, " end."], "images": [IMAGE, WIDE]}))
    assert loading.text(one({"text": "Plain text."})) == "Plain text.<|im_end|>"


def test_one_image_and_untagged_text_stay_a_caption():
    expected = chat(("user", f"{SEEN}Describe this image."), ("assistant", "A cup."))
    assert loading.text(one({"image": IMAGE, "text": "A cup."})) == expected


def test_a_tag_in_a_row_without_images_can_be_kept_as_text():
    row = {"question": "What does the <image> tag do in SVG?", "answer": "A"}
    with pytest.raises(DataError, match="stray_tags='text'"):
        one(row)
    assert row["question"] in loading.text(one(row, dataset=DatasetConfig(stray_tags="text")))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "'kto_tag'.*preference data"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "'chosen'.*preference data"),
        ({"conversations": sharegpt(("human", "Q")), "chosen": ANSWER, "rejected": ANSWER}, "preference data"),
        ({"messages": asking({"type": "image", "image": IMAGE, "resized_height": 28}, TEXT)}, "only one of resized_h"),
        ({"messages": asking({"type": "image", "image": IMAGE, "total_pixels": 784}, TEXT)}, "'part.total_pixels'"),
        ({**QA, "image": IMAGE, "speech": "a.wav"}, "audio"),
        ({**QA, "image": IMAGE, "speech": {"array": np.zeros(9), "sampling_rate": 16000}}, "audio"),
        ({**QA, "image": IMAGE, "source_clip": "a.mp4"}, "'source_clip' seems to hold video"),
        ({"messages": [{"role": "user", "content": "Q", "attachment": "a.png"}, ANSWER]}, "'turn.attachment' seems"),
        ({"caption": "C", "image": "a.png", "padded_image": "b.png"}, "'image' and 'padded_image'"),
        ({"messages": [ANSWER]}, "only assistant turns"),
        ({"images": [IMAGE] * 2, "question": "<image1> and <image1>", "answer": "A"}, "exactly one tag"),
        ({**QA, "image_a": "A/1.png", "image_b": "B/1.png"}, "'image_a' and 'image_b'"),
        ({**QA, "image": IMAGE, "image2": "b.png"}, "'image' and 'image2'"),
        ({**QA, "media": {"files": ["a.png"]}}, "'media' seems to hold images"),
        ({**QA, "scan": "a.dcm"}, "a.dcm is at none of"),
        ({"prompt": "Q", "completion": "A", "label": "False"}, "preference data"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "preference data"),
        ({**QA, "A": "red", "B": "blue"}, "'A' changes"),
        ({**QA, "weight": 0}, "'weight' changes"),
        (two_answers({"mask": True}), "'turn.mask' may change"),
        ({"messages": [*asking("Q"), {"role": "user", "content": "R"}], "response": "B"}, "'response' changes"),
        ({"image": None, "text": "A cat."}, "fit no schema"),
        ({"image_id": 7, "text": "A cat."}, "fit no schema"),
        ({"text": "Good.", "labels": 1}, "fit no schema"),
        ({"image": IMAGE, "texts": ["A cat.", "It sits."]}, "None at each item"),
        (two_answers({"weight": -1}), "weight=-1"),
        (two_answers({"loss_mask": [0, 1]}), "one number"),
    ],
)
def test_a_row_that_would_lose_its_meaning_is_refused_by_name(row, message):
    with pytest.raises(DataError, match=message):
        one(row)


def test_what_is_refused_can_be_ignored():
    row = {"messages": asking({"type": "image", "image": IMAGE, "max_pixels": 784}, TEXT), "speech": "a.wav"}
    assert_same(one(row, dataset=DatasetConfig(ignore=["speech", "part.max_pixels"])), one({"image": IMAGE, **QA}))


def test_unread_names_are_listed_once_at_start_up_or_when_first_met(caplog):
    source = [{"messages": messages(("user", "Q", {"lang": "en"}), ("assistant", "A")), "topic": "x"}] * 12
    source[9] = {**source[9], "late": 1}

    def warnings():
        return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]

    with MimoLoader(config(), loading.ONE, source=source) as loader:
        assert len(warnings()) == 1 and "['topic', 'turn.lang']" in warnings()[0]
        loading.take(loader, 6)
        assert len(warnings()) == 2 and "['late']" in warnings()[1]
    caplog.clear()
    read(config(dataset=DatasetConfig(ignore=["topic", "turn.lang", "late"])), source=source)
    assert warnings() == []


@pytest.mark.parametrize(
    "row",
    [
        {"images": [IMAGE, WIDE], "question": "Is <image2> wider than <image1>?", "answer": "Yes"},
        {"text": "Intro <image> middle <image> end.", "images": [IMAGE, WIDE]},
        {"texts": ["Intro ", None, " end."], "images": [None, WIDE, None]},
        {"photo": WIDE, "text": "A cup.", "prompt": "Name it."},
    ],
)
def test_a_language_rank_that_leaves_the_images_unread_gets_the_same_tokens(tmp_path, row):
    import datasets

    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    with_index, without = (config(tmp_path, micro_batch_size=1, use_index=used) for used in (True, False))
    assert_same(read(with_index, loading.layout(1, 1), 1), read(without, loading.layout(1, 1), 1))


def test_documents_with_and_without_images_share_a_parquet_file(tmp_path):
    import datasets

    source = [{"images": [], "text": "Plain."}, {"images": [IMAGE], "text": "x <image> y"}]
    datasets.Dataset.from_list(source).to_parquet(tmp_path / "a.parquet")
    settings = config(tmp_path, micro_batch_size=1, use_index=True)
    batches = read(settings, loading.layout(1, 1), 1, evaluation=True)
    assert list(map(loading.text, batches)) == ["Plain.<|im_end|>", f"x {SEEN} y<|im_end|>"]


def test_a_pair_needs_both_halves_and_its_type_does_not_make_its_answer_a_file():
    def conversation(**pair):
        dataset = opened(source=[{"texts": [pair]}])
        return dataset.conversation(dataset.peek(0))

    assert conversation(user="Q", assistant="A", type="image").messages[1]["content"] == [{"type": "text", "text": "A"}]
    with pytest.raises(DataError, match="a pair has the keys"):
        conversation(user="Q", value="A")


def test_a_rounds_answer_may_be_only_a_tool_call():
    dataset = opened(source=[{"conversation": [{"human": "Q", "tool_calls": [{"name": "look", "arguments": {}}]}]}])
    assert dataset.conversation(dataset.peek(0)).messages[1]["tool_calls"][0]["function"]["name"] == "look"
