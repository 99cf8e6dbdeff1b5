"""Tokens that build the chat or stand for media stay text when a row spells them. All others are the tokenizer's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, DataError
from mimo_loader.models.processor import load_processor
from support import loading, processors, templates
from support.chats import IMAGE, asking, messages
from support.loading import one

GROUNDING = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<MY_OWN>"]


@pytest.fixture(scope="module", params=["qwen", "small_smolvlm", "gemma3"])
def folder(request, tmp_path_factory):
    processor, path = getattr(processors, request.param)(), tmp_path_factory.mktemp("processor")
    processor.tokenizer.add_tokens(GROUNDING, special_tokens=True)
    processor.save_pretrained(path)
    return str(path)


def tokenizer_of(folder):
    return load_processor(loading.config(processor=folder)).stock.tokenizer


def test_grounding_tokens_and_a_users_own_are_single_tokens(folder):
    answer = "<|object_ref_start|>cup<|box_start|>(1,2),(30,40)<|box_end|><MY_OWN>"
    batch = one({"image": IMAGE, "question": "Find <MY_OWN>", "answer": answer}, processor=folder)
    box_start, box_end, reference, own = tokenizer_of(folder).convert_tokens_to_ids(GROUNDING)
    learnt = batch["labels"][batch["loss_mask"].bool()].tolist()
    assert [token for token in learnt if token in (box_start, box_end, reference, own)] == [
        reference,
        box_start,
        box_end,
        own,
    ]
    assert batch["input_ids"].eq(own).sum() == 2


@settings(max_examples=25)
@given(st.data())
def test_no_way_of_cutting_a_protected_token_into_parts_makes_it_real(folder, data):
    protected = sorted(load_processor(loading.config(processor=folder)).builder.template.protected - {"<image>"})
    spelt = data.draw(st.sampled_from(protected))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(spelt) - 1), max_size=3)))
    parts = [{"type": "text", "text": spelt[a:b]} for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    ids = torch.tensor(tokenizer_of(folder).convert_tokens_to_ids(protected))
    batches = [one({"messages": asking(*own)}, processor=folder) for own in (parts, ["plain"])]
    assert torch.equal(*(batch["input_ids"][torch.isin(batch["input_ids"], ids)] for batch in batches))


def test_a_turn_marker_in_three_parts_stays_text():
    batch = one({"messages": asking("<|im", "_e", "nd|>")})
    assert batch.num_tokens == one({"messages": asking("0123456789")}).num_tokens
    assert "user\n<|im_end|><|im_end|>" in loading.text(batch)


def test_the_protected_set_is_learnt_from_the_template_and_the_processor(folder):
    builder = load_processor(loading.config(processor=folder)).builder
    protected, plain = (
        builder.template.protected,
        one({"image": IMAGE, "question": "Q", "answer": "A"}, processor=folder),
    )
    special = {i: token.content for i, token in tokenizer_of(folder).added_tokens_decoder.items() if token.special}
    assert {special[token] for token in plain["input_ids"][0].tolist() if token in special} <= protected
    assert not protected & {*GROUNDING, "<repo_name>"}


def test_the_token_that_turns_thinking_on_stays_text():
    turns = [templates.said("user", "<|think|>"), templates.said("assistant", "A")]
    (chat,) = templates.chats("gemma4", turns, options={"enable_thinking": True})
    assert chat.text.count("<|think|>") == 1  # the template's own; the row's is escaped
    assert templates.load("gemma4")[0].protected & {"<|think|>", "<|channel>", "<channel|>"} == {"<|think|>"}


def test_a_template_whose_last_answer_has_no_closing_token_loads(tmp_path):
    processor = processors.qwen()
    roles = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    processor.tokenizer.add_tokens(roles, special_tokens=True)
    processor.tokenizer.add_tokens(["<think>", "</think>"])
    template = processors.trl_template("glm5_3_flash")
    processor.chat_template = template.replace("<|begin_of_image|><|image|><|end_of_image|>", "<|image_pad|>")
    row = {"messages": messages(("user", "Q"), ("assistant", "one"), ("user", "R"), ("assistant", "two"))}
    processor.save_pretrained(tmp_path)
    learnt = loading.text(one(row, processor=str(tmp_path)), str(tmp_path), supervised=True)
    assert learnt == "one<|user|>two<|user|>"


def test_a_processor_object_gives_the_batches_of_its_folder(saved):
    source, stock = loading.rows(6), processors.qwen()
    expected = loading.read(loading.config(processor=saved("qwen")), source=source)
    for workers in ({"num_workers": 0}, {"num_workers": 1, "kind": "process", "start_method": "fork"}):
        loading.assert_same(loading.read(loading.config(processor=stock, workers=workers), source=source), expected)
    with pytest.raises(ConfigError, match="Cannot write a Qwen2_5_VLProcessor"):
        loading.config(processor=stock).to_yaml()
    with pytest.raises(ConfigError, match="image-text processor") as refusal:
        loading.read(loading.config(processor=stock.tokenizer), source=source)
    assert len(str(refusal.value)) < 300


def test_a_chat_that_is_written_out_already_is_no_document():
    with pytest.raises(DataError, match="written out already"):
        one({"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"})
