"""A row in each format of LLaMA-Factory, ms-swift, TRL and axolotl, as docs/data-reference.md lists them."""

import json
import re
from pathlib import Path

import pytest

from mimo_loader import DataError
from support import clips, loading
from support.chats import ANSWER, IMAGE, messages, sharegpt

PAIR, HISTORY = messages(("user", "Ask"), ("assistant", "Say")), [["Before", "Earlier"]]
ALPACA, QA = {"instruction": "Ask", "input": "More", "output": "Say"}, {"question": "Ask", "answer": "Say"}
CALL, TOOLS = {"name": "Zoom", "arguments": {"by": 2}}, [{"type": "function", "function": {"name": "Zoom"}}]
WORDS = re.compile("Ask|More|Say|Before|Earlier|Rule|Zoom|Result|Thought")

# By its name in the docs: rows, each with the words in its text and those among them that are learnt.
LOADS = {
    "Alpaca": [({**ALPACA, "system": "Rule", "history": HISTORY}, "Rule Before Earlier Ask More Say", "Earlier Say")],
    "ShareGPT": [
        (
            {
                "conversations": sharegpt(
                    ("human", "<image>Ask"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "Result"),
                    ("gpt", "Say"),
                ),
                "images": [IMAGE],
                "system": "Rule",
                "tools": json.dumps(TOOLS),
            },
            "Rule Zoom Ask Zoom Result Say",
            "Zoom Say",
        ),
        ({"conversations": [{"role": turn["role"], "value": turn["content"]} for turn in PAIR]}, "Ask Say", "Say"),
    ],
    "OpenAI messages": [
        (
            {
                "messages": messages(
                    ("developer", "Rule"),
                    ("user", "Ask"),
                    ("assistant", None, {"tool_calls": [{"id": "1", "type": "function", "function": CALL}]}),
                    ("ipython", "Result", {"tool_call_id": "1"}),
                    ("assistant", "Say"),
                ),
                "tools": TOOLS,
            },
            "Rule Zoom Ask Zoom Result Say",
            "Zoom Say",
        )
    ],
    "agent turns": [
        (
            {
                "messages": messages(
                    ("user", "Ask"), ("tool_call", json.dumps(CALL)), ("tool_response", "Result"), ("assistant", "Say")
                ),
                "tools": json.dumps(TOOLS),
            },
            "Zoom Ask Zoom Result Say",
            "Zoom Say",
        )
    ],
    "human and assistant": [
        ({"system": "Rule", "conversation": [{"human": "Ask", "assistant": "Say"}]}, "Rule Ask Say", "Say")
    ],
    "query and response": [
        ({"query": "Ask", "response": "Say", "history": HISTORY}, "Before Earlier Ask Say", "Earlier Say"),
        ({"system_prompt": "Rule", "question": "Ask", "response": "Say"}, "Rule Ask Say", "Say"),
    ],
    "prompt and completion": [
        ({"prompt": "Ask", "completion": "Say"}, "Ask Say", "Say"),
        ({"prompt": PAIR[:1], "completion": PAIR[1:], "images": [IMAGE]}, "Ask Say", "Say"),
    ],
    "instruction and response": [
        ({"instruction": "Ask", "input": "More", "response": "Say"}, "Ask More Say", "Say"),
        ({"INSTRUCTION": "Ask", "RESPONSE": "Say"}, "Ask Say", "Say"),
    ],
    "question and answer": [
        ({**QA, "article": "More"}, "More Ask Say", "Say"),
        ({**QA, "category": "x"}, "Ask Say", "Say"),
    ],
    "a switch or weight on a turn": [
        (
            {"messages": messages(("user", "Before", {"train": False}), ("assistant", "Earlier", {key: False})) + PAIR},
            "Before Earlier Ask Say",
            "Say",
        )
        for key in ("train", "loss")
    ],
    "pre-training text": [({"text": "First Say"}, "Say", "Say")],
}
REFUSED = {
    "preference data, under the default objective": (
        "preference data",
        [
            {"instruction": "Ask", "chosen": "a", "rejected": "b"},
            {**ALPACA, "kto_tag": True},
            {"messages": PAIR, "rejected_response": "b"},
            {"prompt": "Ask", "completion": "Say", "label": False},
        ],
    ),
    "pre-training as a lone assistant turn": ("only assistant turns", [{"messages": [ANSWER]}]),
    "grounding by `objects`": ("'objects'", [{"messages": PAIR, "objects": {"ref": ["cup"], "bbox": [[1, 2]]}}]),
    "loss on a question or on part of a turn": (
        "'turn.train",
        [
            {"messages": messages(("user", "Ask", {"train": True}), ("assistant", "Say"))},
            {"messages": messages(("user", "Ask"), ("assistant", "Say", {"train_detail": [{"begin_offset": 0}]}))},
        ],
    ),
    "reflection, and multiple choice": (
        "'corrected'|'choices'",
        [{**ALPACA, "reflection": "a", "corrected": "b"}, {**QA, "choices": ["a", "b"]}],
    ),
    "prompts without answers, and classification": (
        "fit no schema|no assistant text",
        [{"prompt": "Ask"}, {"messages": PAIR[:1], "label": 1}],
    ),
    "other column names, segments and token ids": (
        "fit no schema",
        [
            {"article": "Ask", "summary": "Say"},
            {"message_1": "Ask", "message_2": "Say"},
            {"prompt": "Ask", "generation": "Say"},
            {"instruction": "Ask", "revision": "Say"},
            {"prompt": "Ask", "completions": ["Say"], "labels": [True]},
            {"segments": [{"label": True, "text": "Say"}]},
            {"input_ids": [1, 2], "labels": [1, 2]},
        ],
    ),
}


@pytest.mark.parametrize("name", LOADS)
def test_a_format_that_loads_has_all_its_words_and_learns_the_right_ones(saved, name):
    folder = saved("qwen", "qwen3_vl")
    for row, written, learnt in LOADS[name]:
        batch = loading.one(row, processor=folder)
        assert WORDS.findall(loading.text(batch, folder)) == written.split()
        assert WORDS.findall(loading.text(batch, folder, supervised=True)) == learnt.split()


@pytest.mark.parametrize("name", REFUSED)
def test_a_format_that_is_refused_says_why(name):
    for row in REFUSED[name][1]:
        with pytest.raises(DataError, match=REFUSED[name][0]):
            loading.one(row)


def test_video_and_audio_load():
    turns = [{"role": "user", "content": "<video><audio>Ask"}, {"role": "assistant", "content": "Say"}]
    row = {"messages": turns, "videos": [clips.video(4)], "audios": [clips.sound(0.5)]}
    batch = loading.read(clips.omni_config(micro_batch_size=1), source=[row])[0]
    assert batch.num_media["video"] == batch.num_media["audio"] == 1


def test_the_docs_have_this_table():
    page = (Path(__file__).parents[2] / "docs" / "data-reference.md").read_text()
    section = page.partition("## Formats of other tools")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| (.+?) \|.*\| (loads|refused)", section, re.MULTILINE))
    assert listed == dict.fromkeys([*LOADS, "video and audio"], "loads") | dict.fromkeys(REFUSED, "refused")
