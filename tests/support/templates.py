"""TRL's chat templates, made-up chats for them, and an oracle that knows only what the templates write."""

import contextlib
import datetime
import functools
import importlib.util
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
ROLES = {"s": ("system", "rule"), "u": ("user", "ask"), "i": ("user", "ask")}
AS_STOCK, AS_PROMPTED, SPLIT, PAIR, NO_IMAGES = (
    "one sequence",
    "one sequence, shorter or as prompted",
    "split",
    "pair",
    "images",
)
UNCOUNTED = "answers"  # whose number the template's output belies
REFUSED_PLANS = {
    "tool calls": "uca ucaua",
    "several tool calls in one answer": "uda",
    "text beside a tool call": "uta",
    "a system turn": "sua",
    "a later system turn": "uasua",
}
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
        turns = list(map(with_all_keys, turns))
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
    return "".join(part.get("text", "") for part in turn["content"])


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def turns_of(plan, thought="mull_{}_"):
    """A letter for each turn: system, user, image, answer, call, text with a call, double call. Capitals reason."""
    turns = []
    for number, letter in enumerate(plan):
        kind = letter.lower()
        role, word = ROLES.get(kind, ("assistant", "say"))
        turn = {"role": role, "content": []} if kind in "cd" else said(role, f"{word}_{number}_")
        if kind == "i":
            turn["content"].insert(0, {"type": "image"})
        if letter.isupper():
            turn["reasoning_content"] = thought.format(number)
        turns.append(turn)
        for own in range(2 * number, 2 * number + {"c": 1, "t": 1, "d": 2}.get(kind, 0)):
            call = {"id": f"{own:09}", "type": "function", "function": {"name": f"call_{own}_", "arguments": {"x": 1}}}
            turn.setdefault("tool_calls", []).append(call)
            turns.append(said("tool", f"got_{own}_") | {"tool_call_id": call["id"]})
    return turns


def with_all_keys(turn):
    thought = turn.get("reasoning_content")
    return turn | {"reasoning": thought, "thinking": thought} if thought else turn


def tagged(turns):
    """With the reasoning in the answers' own text."""
    for turn in map(dict, turns):
        if thought := turn.pop("reasoning_content", ""):
            turn |= said("assistant", f"<think>\n{thought}\n</think>\n\n{text_of(turn)}")
        yield turn


def places_of(turns):
    return [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]


def images_in(turns):
    return sum(part["type"] == "image" for turn in turns for part in turn["content"])


def chats(name, turns, weights=None, options=None, rejected=None):
    weights, media = weights or [1] * len(places_of(turns)), [object() for _ in range(images_in(turns))]
    other = rejected and Conversation(rejected, media, weights=weights, options=options or {})
    return chats_of(Conversation(turns, media, weights=weights, options=options or {}, rejected=other), load(name)[0])


def answers_of(chat):
    """The text before each learnt answer, and that answer."""
    return [(chat.text[:start], chat.text[start:stop]) for (start, stop), _ in chat.learnt(chat.text)]


def thinking_on(name):
    """From the model cards."""
    if name.startswith(("mistral_medium", "mistral_large")):
        return {"reasoning_effort": "high"}
    return {"thinking": True} if name.startswith("deepseekv3") else {"enable_thinking": True}


def judge(name, plan, weights=None, tags=False):
    """Asserts what must hold, and returns how the chat was written or why it was refused."""
    turns, stock = turns_of(plan), load(name)[1]
    weights = weights or [1] * len(places_of(turns))
    places = [place for place, weight in zip(places_of(turns), weights, strict=True) if weight]
    thoughts = [turns[place]["reasoning_content"] for place in places if "reasoning_content" in turns[place]]
    given, options = list(tagged(turns)) if tags else turns, thinking_on(name) if thoughts else {}
    if images_in(turns) and stock(turns_of("i")) == stock(turns_of("u")):
        return NO_IMAGES  # the builder counts the markers
    try:
        sequences = list(chats(name, given, weights))
    except EveryRankFault as fault:
        return judge_refusal(name, given, places, fault)
    if tags and "mull_1_" not in stock(turns_of("uA"), **options):  # tags are just text to it
        turns, options, thoughts = given, {}, []
    # A thought in tags keeps the row's own spaces.
    tidy = (lambda text: "".join(text.split())) if tags else str
    whole = stock(turns, **options)
    assert len(sequences) == 1 or not all(thought in whole for thought in thoughts)
    answers = [(chat, *answer) for chat in sequences for answer in answers_of(chat)]
    for place, (chat, before, learnt) in zip(places, answers, strict=True):
        assert {*WORD.findall(learnt)} == {*WORD.findall(str(turns[place]))}, learnt
        assert learnt.count("say_") <= 1 and learnt.count("mull_") <= 1, learnt
        assert STOP.search(learnt) and not EMPTY.match(learnt) and not PRINTED.search(before + learnt), learnt
        assert {*re.findall(NEVER_DROPPED, str(turns[:place]))} <= {*WORD.findall(before)}
        prompt, alone = stock(turns[:place], True, **options), stock(turns[: place + 1], **options)
        is_history = len(sequences) == 1 and place != places_of(turns)[-1]
        assert any(tidy(STOP.sub("", learnt)) in tidy(text) for text in (alone, whole)), (learnt, alone)
        if tidy(before) != tidy(prompt):
            assert not (thoughts and "mull" in learnt), (before, prompt)
            assert is_without_thought(before, prompt) or (is_history and whole.startswith(before)), (before, prompt)
        last = int(re.findall(r"ask_(\d+)_", chat.text)[-1])
        assert list(chat.items) == list(range(plan[: last + 1].count("i")))
    if len(sequences) > 1:
        return SPLIT
    return AS_STOCK if tidy(whole) in (tidy(sequences[0].text), tidy(STOP.sub("", sequences[0].text))) else AS_PROMPTED


def is_without_thought(before, prompt):
    """Whether the thought that the prompt opens is empty here, or left out."""
    opened = OPEN.sub("", prompt)
    return before == opened or (before.startswith(opened) and EMPTY.fullmatch(before, len(opened)))


def judge_refusal(name, turns, places, fault):
    """Asserts that its reason is true of the stock template."""
    if "has no place" not in str(fault):
        reason = re.sub(r", which this.*|, but.*", "", re.sub(r"the row has (\d+ )?", "", str(fault)))
        if reason != UNCOUNTED:
            options = thinking_on(name) if "mull_" in str(turns) else {}
            assert any(is_miswritten(name, turns_of(own), **options) for own in REFUSED_PLANS[reason].split()), fault
        return reason
    lost = []
    for place in places:
        text = load(name)[1](turns[: place + 1], **thinking_on(name))
        lost += [own not in text or "<think><think>" in text for own in re.findall(r"mull_\d+_", str(turns[place]))]
    assert any(lost)
    return "reasoning"


def is_miswritten(name, turns, **options):
    """Whether the template refuses the chat, drops or moves a word, leaves an answer open, or belies its prompt."""
    stock = functools.partial(load(name)[1], **options)
    try:
        text, prompt = stock(turns), stock(turns[:-1], True)
    except Exception:
        return True
    first = stock(turns_of("u"), True)
    opening = OPEN.sub("", first.removeprefix(stock(turns_of("u"))))
    ends = re.findall(r"say_\d+_\s*(<[^>]*>)(?=.*say_)", text, re.DOTALL)
    return (
        list(dict.fromkeys(WORD.findall(text))) != WORD.findall(str(turns))
        or not all(map(STOP.search, ends))
        or not text.startswith(OPEN.sub("", prompt))
        or text.count(opening) != prompt.count(opening)
        or (turns[1]["role"] == "assistant" and stock(turns_of("ua")).startswith(first) and first not in text)
    )


def judge_pair(name, plan):
    """The rejected side has no reasoning. As in TRL, a side is cut where it parts from the generation prompt."""
    chosen, stock = turns_of(plan), load(name)[1]
    sides, places = [chosen, [*chosen[:-1], said("assistant", "say_99_")]], places_of(chosen)
    if images_in(chosen) and stock(turns_of("i")) == stock(turns_of("u")):
        return NO_IMAGES
    try:
        sequences = chats(name, chosen, [0] * (len(places) - 1) + [1], rejected=sides[1])
    except EveryRankFault as fault:
        return judge_refusal(name, chosen, places[-1:], fault)
    options = thinking_on(name) if plan[-1].isupper() else {}
    prompt = stock(chosen[:-1], True, **options)
    for side, chat in zip(sides, sequences, strict=True):
        [(before, learnt)], text = answers_of(chat), stock(side, **options)
        assert {*WORD.findall(learnt)} == {*WORD.findall(str(side[-1]))} and before + learnt == chat.text
        assert text.endswith((learnt, STOP.sub("", learnt))) and len(chat.items) == images_in(side)
        assert before == prompt or not text.startswith(prompt), (before, prompt)
        assert before in (prompt, prompt.rstrip(), OPEN.sub("", prompt)), (before, prompt)
    return PAIR
