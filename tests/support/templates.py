"""TRL's chat templates, made-up chats for them, and an oracle that knows only what the templates write."""

import contextlib
import datetime
import functools
import importlib.util
import os
import re
from pathlib import Path
from types import SimpleNamespace

from mimo_loader.errors import EveryRankFault
from mimo_loader.sources.conversation import Conversation
from mimo_loader.text.chats import chats_of
from mimo_loader.text.template import Template

TRL = importlib.util.find_spec("trl")
FILES = sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja")) if TRL else []
SOURCES = {file.stem: file.read_text() for file in FILES}
CONTROL = re.compile(
    r"<[|\uff5c][^<>\s'{}]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|s|tool_call|tool_response|assistant)>|<\w+_of_\w+>"
)
# What inference stops at, from the models' generation configs.
STOP = re.compile(
    r"(<\|(im_end|end|return|call|eot|eot_id|eom_id|user|observation|content_model_end_sampling|END_RESPONSE"
    r"|END_OF_TURN_TOKEN|END_ACTION)\|>|<turn\|>|<\|tool_response>|<end_of_(turn|utterance)>|</s>|</assistant>"
    r"|<.end.of.sentence.>)$"
)
WORD = re.compile(r"(?:ask|say|mull|call|got|rule)_\d+_")
NEVER_DROPPED = r"(?:ask|say|got|rule)_\d+_"
EMPTY = re.compile(r"\s*((<think>)?\s*</think>|<\|channel>thought\n<channel\|>)\s*")
PRINTED = re.compile("""['"]text['"]""")  # a list of parts, where the template wanted a string
OPEN = re.compile(r"(<think>|<\|channel>thought)\n?\Z")
DATE = datetime.date(2025, 1, 1)


@functools.cache
def load(name):
    """Ours, and the stock way to write a chat, on a tokenizer that has the template's control strings."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    source = SOURCES[name]
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>")
    words.add_tokens(sorted({*CONTROL.findall(source)}), special_tokens=True)
    processor = SimpleNamespace(tokenizer=words, chat_template=source)

    clock = "{% macro strftime_now(f) %}{{ '01 Jan 2025' if '%b' in f else '2025-01-01' }}{% endmacro %}"

    def stock(turns, prompt=False, **options):
        """With lists of parts, or else with strings in as many roles as it takes to get all words out."""
        turns = [turn | dict.fromkeys(("reasoning", "thinking"), turn["reasoning_content"]) if "reasoning_content" in turn else turn for turn in turns]
        options |= {"chat_template": clock + source, "tokenize": False, "add_generation_prompt": prompt}
        for roles in ((), ("tool",), ("system",), ("tool", "system"), ("tool", "system", "user", "assistant")):
            given = [turn | {"content": text_of(turn)} if turn["role"] in roles else turn for turn in turns]
            with contextlib.suppress(Exception):
                text = words.apply_chat_template(given, **options)
                if not PRINTED.search(text) and {*WORD.findall(text)} >= {*re.findall(NEVER_DROPPED, str(turns))}:
                    return text
        return words.apply_chat_template(given, **options)

    return Template(processor, {}, ["<s>", "</s>"], DATE, {}), stock


def text_of(turn):
    return "".join(part["text"] for part in turn["content"])


def turns_of(plan, thought="mull_{}_"):
    """A letter for each turn: system, user, answer, call, text with a call, double call. A capital has reasoning."""
    turns = []
    for number, letter in enumerate(plan):
        kind = letter.lower()
        role, word = {"s": ("system", "rule"), "u": ("user", "ask")}.get(kind, ("assistant", "say"))
        text = f"{word}_{0 if number == plan.index('u') else number + 1}_"
        turn = {"role": role, "content": [] if kind in "cd" else [{"type": "text", "text": text}]}
        turns.append(turn | ({"reasoning_content": thought.format(number)} if letter.isupper() else {}))
        for own in range(2 * number, 2 * number + {"c": 1, "t": 1, "d": 2}.get(kind, 0)):
            call = {"id": f"{own:09}", "type": "function", "function": {"name": f"call_{own}_", "arguments": {"x": 1}}}
            next(turn for turn in turns[::-1] if turn["role"] == "assistant").setdefault("tool_calls", []).append(call)
            turns.append({"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": f"got_{own}_"}]})
    return turns


def tagged(turns):
    """With the reasoning in the answers' own text."""
    for turn in map(dict, turns):
        if thought := turn.pop("reasoning_content", ""):
            turn["content"] = [{"type": "text", "text": f"<think>\n{thought}\n</think>\n\n{text_of(turn)}"}]
        yield turn


def places_of(turns):
    return [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]


def written(name, turns, weights=None, options=None, rejected=None):
    """For each sequence, the text before each learnt answer and that answer."""
    weights = weights or [1] * len(places_of(turns))
    other = rejected and Conversation(rejected, weights=weights, options=options or {})
    conversation = Conversation(turns, weights=weights, options=options or {}, rejected=other)
    chats = chats_of(conversation, load(name)[0])
    return [[(chat.text[:a], chat.text[a:b]) for (a, b), _ in chat.learnt(chat.text)] for chat in chats]


def thinking_on(name):
    """From the model cards."""
    if name.startswith(("mistral_medium", "mistral_large")):
        return {"reasoning_effort": "high"}
    return {"thinking": True} if name.startswith("deepseekv3") else {"enable_thinking": True}


def judge(name, plan, weights=None, options=None, tags=False):
    """Asserts what must hold. Returns the reason for a refusal, or where the template contradicts itself."""
    turns, stock = turns_of(plan), load(name)[1]
    places = places_of(turns)
    weights = weights or [1] * len(places)
    given = list(tagged(turns)) if tags else turns
    try:
        sequences = written(name, given, weights, options)
    except EveryRankFault as fault:
        return {re.sub(r", which this.*|, for which.*|;.*|:.*", "", str(fault).removeprefix("the row has "))}
    places = [place for place, weight in zip(places, weights, strict=True) if weight]
    thoughts = [turns[place]["reasoning_content"] for place in places if "reasoning_content" in turns[place]]
    if tags and "mull_1_" not in stock(turns_of("uA"), **thinking_on(name)):  # tags are just text to it
        turns, options = given, options or {}
    else:
        options = (thinking_on(name) if thoughts else {}) | (options or {})
    whole, notes = stock(turns, **options), set()
    is_lossless = all(thought in whole for thought in thoughts)
    assert len(sequences) == 1 or not is_lossless
    for place, (before, learnt) in zip(places, (answer for own in sequences for answer in own), strict=True):
        assert {*WORD.findall(learnt)} == {*WORD.findall(str(turns[place]))}, learnt
        assert STOP.search(learnt) and not PRINTED.search(before + learnt), (before, learnt)
        assert not EMPTY.match(learnt), learnt
        assert {*re.findall(NEVER_DROPPED, str(turns[:place]))} <= {*WORD.findall(before)}
        prompt, alone = stock(turns[:place], True, **options), stock(turns[: place + 1], **options)
        if len(sequences) == 1 and place != places_of(turns)[-1] and not whole.startswith(alone.rstrip()):
            continue  # one sequence shows an earlier answer as history
        assert alone.rstrip().endswith((learnt, STOP.sub("", learnt))) or learnt in alone, (learnt, alone)
        if before == prompt:
            continue
        assert "mull" not in learnt, (before, prompt)
        if EMPTY.fullmatch(before, len(opened := OPEN.sub("", prompt))) and before.startswith(opened):
            continue
        assert before == opened != prompt, (before, prompt)
        notes.add("! no thought")
    return notes


def is_empty_thought(before, prompt):
    return any(EMPTY.fullmatch(before, start) for start in range(max(len(prompt) - 9, 0), len(prompt) + 1))


def judge_pair(name, plan):
    """The rejected side has no reasoning. TRL cuts a side where it parts from the generation prompt."""
    chosen, stock = turns_of(plan), load(name)[1]
    sides = [chosen, [*chosen[:-1], {"role": "assistant", "content": [{"type": "text", "text": "No"}]}]]
    try:
        sequences = written(name, chosen, [0] * (len(places_of(chosen)) - 1) + [1], rejected=sides[1])
    except EveryRankFault:
        return
    options = thinking_on(name) if plan[-1].isupper() else {}
    prompt = stock(chosen[:-1], True, **options)
    for side, [(before, learnt)] in zip(sides, sequences, strict=True):
        text = stock(side, **options)
        shared = os.path.commonprefix([prompt, text])  # noqa: RUF071 (no paths)
        if WORD.search(prompt, len(shared)):  # where TRL would score the history
            assert before == prompt and text.endswith(learnt), (before, prompt)
        else:
            assert text in (before + learnt, STOP.sub("", before + learnt)), (before, learnt, text)
            assert before in (shared, re.sub("<[^>]*$", "", shared)), (before, shared)  # a token is not cut in two
