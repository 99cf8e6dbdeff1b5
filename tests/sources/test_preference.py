"""Preference pairs, as each tool stores them."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from mimo_loader import ConfigError, DataError, Layout
from support import loading
from support.chats import IMAGE, SEEN, URL, chat, messages, sharegpt
from support.loading import config, encoded, layout, picture, pixels, read, text
from support.sequences import thinking_processor

ASKED, GOOD, BAD = messages(("user", "Q"), ("assistant", "good"), ("assistant", "bad"))
EARLIER = messages(("user", "P"), ("assistant", "old"))
INLINE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Q"}]}
OTHER = encoded(picture(1, 56, 56))
PLAIN = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
ROWS = {
    "TRL's texts": PLAIN,
    "TRL's turns": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "TRL's implicit prompt": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "UltraFeedback": {"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    "turns as JSON text": {"prompt": json.dumps([ASKED]), "chosen": json.dumps([GOOD]), "rejected": json.dumps(BAD)},
    "chats as JSON text": {"prompt": "Q", "chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
    "turns as Arrow stores them": {
        side: {"role": ["user", "assistant"], "content": ["Q", PLAIN[side]]} for side in ("chosen", "rejected")
    },
    "LLaMA-Factory's Alpaca": {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
    "LLaMA-Factory's ShareGPT": {
        "conversations": sharegpt(("human", "Q")),
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "ms-swift's response": {"messages": [ASKED, GOOD], "rejected_response": "bad", "rejected_messages": None},
    "ms-swift's list": {"query": "Q", "response": "good", "rejected_response": ["bad"]},
    "ms-swift's messages": {"messages": [ASKED, GOOD], "rejected_messages": json.dumps([ASKED, BAD])},
    "ms-swift's ShareGPT": {"conversation": [{"human": "Q", "assistant": "good"}], "rejected_response": "bad"},
    "RLAIF-V": {"question": "Q", "chosen": "good", "rejected": "bad", "idx": "7", "rejected_rating": 2},
}


def pair(row, **options):
    return loading.one(row, objective="preference", **options)


def sides(batch):
    """Each one's text without padding, and what is scored of it."""
    rows = [{key: batch[key][n] for key in ("input_ids", "labels", "loss_mask")} for n in range(2)]
    return [(text(own).rpartition("<|im_end|>\n")[0] + "<|im_end|>\n", text(own, supervised=True)) for own in rows]


def expected(*before):
    return [(chat(*before, ("assistant", answer)), f"{answer}<|im_end|>\n") for answer in ("good", "bad")]


@pytest.mark.parametrize("name", ROWS)
def test_a_pair_loads_with_one_copy_of_its_image_and_is_refused_without_the_objective(name):
    batch = pair({**ROWS[name], "image": IMAGE})
    assert sides(batch) == expected(("user", f"{SEEN}Q")) and batch.sequence_samples == [0, 0]
    assert len(pixels(batch)["grid_thw"]) == 1 and batch["embedding_indices"]["images"].tolist() == [0, 1, 2, 3] * 2
    with pytest.raises(DataError, match="set objective='preference'"):
        loading.one(ROWS[name])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [*EARLIER, ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]},
        {"messages": [*EARLIER, ASKED, GOOD], "rejected_response": "bad"},
        {"conversation": [{"human": "P", "gpt": "old"}, {"human": "Q", "gpt": "good"}], "rejected_response": "bad"},
        {**PLAIN, "history": [["P", "old"]]},
    ],
)
def test_earlier_answers_are_context_and_both_sides_get_the_system_prompt(row):
    before = ("system", "S"), ("user", "P"), ("assistant", "old"), ("user", "Q")
    assert sides(pair(row, dataset={"system": "S"})) == sides(pair({**row, "system": "S"})) == expected(*before)


def test_an_answer_in_json_stays_text():
    answers = {"chosen": '{"name": "Ann", "role": "user", "value": 1}', "rejected": '[{"from": "Oslo", "value": 2}]'}
    scored = [own for _, own in sides(pair({"prompt": "Q", **answers}))]
    assert scored == [f"{answer}<|im_end|>\n" for answer in answers.values()]


def test_an_image_inside_both_chats_is_shared():
    batch = pair(json.loads(json.dumps({"chosen": [INLINE, GOOD], "rejected": [INLINE, BAD]})))
    assert sides(batch) == expected(("user", f"{SEEN}Q")) and batch.num_images == 1


def test_the_rejected_side_may_have_other_images():
    row = {"messages": [ASKED, GOOD], "images": [IMAGE, OTHER], "rejected_images": [encoded(picture(2, 56, 56)), IMAGE]}
    batch, doubled = pair(row), pair(row, batch_format="transformers")
    assert [scored for _, scored in sides(batch)] == ["good<|im_end|>\n"] * 2
    assert batch["embedding_indices"]["images"].tolist() == [*range(12), *range(4)]
    each = pixels(batch)["hidden_states"].split(16)
    assert len(each) == 3 and torch.equal(doubled["pixel_values"], torch.cat([*each, each[0]]))


def test_ranks_that_trust_the_index_share_the_same_images(tmp_path):
    images = [[], [IMAGE], [OTHER], [IMAGE], [OTHER], []]
    rows = [{**PLAIN, "images": [IMAGE], "rejected_images": own} for own in images]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    own = config(tmp_path / "a.parquet", objective="preference", use_index=True)
    assert len(loading.joined(own, layout())) == 1 and read(own)[0].num_images == 8


def test_transformers_format_has_all_chosen_rows_first_and_filler_in_both_halves():
    source = [
        {"image": own, "prompt": "Q", "chosen": f"good{n}", "rejected": ""} for n, own in enumerate([IMAGE, OTHER])
    ]
    own = config(objective="preference", batch_format="transformers", micro_batch_size=3)
    (batch,) = read(own, Layout.data_parallel(1), source=source, evaluation=True)
    scored = [
        text({"input_ids": ids[mask.bool()]})
        for ids, mask in zip(batch["input_ids"], batch["completion_mask"], strict=True)
    ]
    assert scored == ["good0<|im_end|>\n", "good1<|im_end|>\n", "", "<|im_end|>\n", "<|im_end|>\n", ""]
    assert batch.sequence_samples == [0, 1, -1] * 2 and "labels" not in batch
    first, second, *again = batch["pixel_values"].split(16)
    assert torch.equal(torch.cat(again), torch.cat([first, second])) and not torch.equal(first, second)


def test_truncation_does_not_take_the_last_answer_of_a_side():
    long = messages(("user", "Q" * 200))
    row = {"chosen": [ASKED, GOOD, *long, GOOD], "rejected": [ASKED, BAD, *long, BAD]}
    with pytest.raises(DataError, match="would remove a side's last answer"):
        pair(row, seq_length=128, dataset={"overlong": "truncate"})


def test_the_rejected_side_may_repeat_the_tools():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    row = {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD], "tools": json.dumps(tools)}
    options = {"processor": thinking_processor()}
    loading.assert_same([pair({**row, "rejected_tools": row["tools"]}, **options)], [pair(row, **options)])
    with pytest.raises(DataError, match="'rejected_tools' changes what the row means"):
        pair({**row, "rejected_tools": row["tools"].replace('"f"', '"g"')}, **options)


def test_other_columns_and_functions_give_pairs():
    row = {"q": "Q", "a": "good", "b": "bad"}
    mapped = pair(row, dataset={"columns": {"question": "q", "chosen": "a", "rejected": "b"}})
    made = pair(row, dataset={"schema": lambda row: {"prompt": row["q"], "chosen": row["a"], "rejected": row["b"]}})
    assert sides(mapped) == sides(made) == expected(("user", "Q"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "completion": "A", "label": True}, "KTO"),
        ({"messages": [ASKED, GOOD], "kto_tag": True}, "KTO"),
        ({"prompt": "Q"}, "hold no pair"),
        ({"messages": [ASKED, GOOD]}, "hold no pair"),
        ({"prompt": "Q", "chosen": "good", "rejected": None}, "hold no pair"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, "give that as `prompt`"),
        ({"prompt": "Other", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "'prompt' is not the start"),
        ({"messages": [ASKED, GOOD], "chosen": "good", "rejected": "bad"}, "prompt ends with an answer"),
        ({"chosen": [ASKED, GOOD, ASKED], "rejected": [ASKED, BAD]}, "does not end with an answer"),
        ({**PLAIN, "reasoning": "Because."}, "may belong to either answer"),
        ({**PLAIN, "rejected_response": "worse"}, "'rejected_response' changes what the row means"),
        ({**PLAIN, "chosen": ""}, "no assistant text"),
        ({**PLAIN, "rejected": "bad" * 999}, "seq_length"),
        ({"system": "S", "messages": [ASKED, GOOD], "rejected_messages": [BAD]}, "has no question"),
        ({"prompt": "Q", "chosen": str([ASKED, GOOD]), "rejected": str([ASKED, BAD])}, "not valid JSON"),
        ({"rejected_response": "bad"}, "no chosen chat"),
    ],
)
def test_what_is_no_clear_pair_is_refused(row, message):
    with pytest.raises(DataError, match=message):
        pair(row)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_format": "transformers", "packing": "full"}, "set packing='none'"),
        ({"dataset": {"schema": "qa"}}, "gives one answer"),
    ],
)
def test_settings_that_cannot_give_pairs_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        pair(PLAIN, **options)


def test_the_rejected_side_and_template_options_are_not_reported_as_unread(caplog):
    pair({**PLAIN, "image": IMAGE, "rejected_images": [OTHER], "judge": "someone", "chat_template_kwargs": "{}"})
    assert "Not read in the source: ['judge']" in caplog.text
