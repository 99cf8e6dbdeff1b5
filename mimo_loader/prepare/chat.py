"""One conversation -> its tokens, which of them are supervised, and where its images stand."""

import bisect
import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import BadSample
from ..sources.conversation import Conversation
from .family import Expansion, Family, Size
from .template import ESCAPED, Template

Span = tuple[int, int]


@dataclass
class Sample:
    ids: np.ndarray
    supervised: np.ndarray
    images: list[tuple[int, Expansion]] = field(default_factory=list)  # each with its first token's place
    placeholders: int = 0
    truncated: bool = False
    pixels: list[Any] = field(default_factory=list)  # resized; on encoder ranks only


class ChatEncoder:
    def __init__(self, family: Family) -> None:
        from tokenizers import Tokenizer

        self.family, tokenizer = family, family.processor.tokenizer
        # A copy, since the processor turns padding and truncation on and off in its own.
        self.definition = tokenizer.backend_tokenizer.to_str()
        self.backend = Tokenizer.from_str(self.definition)
        self.backend.no_truncation()
        self.backend.no_padding()
        self._bos = tokenizer.bos_token

        example = self.backend.encode(family.expand([(300, 400)])[0].text, add_special_tokens=False).ids
        self.placeholder_id: int = Counter(example).most_common(1)[0][0]
        self._placeholder = str(self.backend.id_to_token(self.placeholder_id))
        added = self.backend.get_added_tokens_decoder()
        control = {i for i, t in added.items() if t.special or (i in example and t.content.strip())}
        self.template = Template(family.processor, {family.marker, *(added[i].content for i in control)})
        ends = {i for i, token in added.items() if token.content == self.template.end_token}
        self._control_ids = control | ends | {self.backend.token_to_id(family.marker)}
        options = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0, 1)
        self.pad_id: int = next(i for i in options if i is not None and i != self.placeholder_id)
        self.collapse = functools.lru_cache(1024)(self._collapse)

    def encode(self, conversation: Conversation, sizes: Sequence[Size], limit: int) -> Sample:
        expansions = self.family.expand(sizes)
        text, image_spans, runs = self._place(self.template.render(conversation), expansions)
        turns = sum(message["role"] == "assistant" for message in conversation.messages)
        answer_spans = [s for n, s in enumerate(self.template.answers(text, turns)) if n not in conversation.context]
        ids, offsets = self._tokenize(text)

        places = [place for place, token in enumerate(ids) if token == self.placeholder_id]
        if len(places) != len(runs):
            raise BadSample("template", "the text yields an image placeholder where no image is; reword it")
        repeats = np.ones(len(ids), np.int64)
        repeats[places] = runs
        supervised = np.zeros(len(ids), bool)
        answers, images = _token_spans(offsets, answer_spans), _token_spans(offsets, image_spans)
        for spans, value in ((answers, True), (images, False)):
            for start, stop in spans:
                supervised[start:stop] = value
        supervised[0] = False  # nothing comes before it to predict it from

        edges = [0, *repeats.cumsum().tolist()]
        kept = []
        for (start, stop), expansion in zip(images, expansions, strict=True):
            if edges[start] < limit < edges[stop]:
                raise _too_long(edges[-1], limit, "split an image")
            if edges[stop] <= limit:
                kept.append((edges[start], expansion))
        within = bisect.bisect_left(edges, limit)
        tokens = np.array(ids[:within], np.int64).repeat(repeats[:within])[:limit]
        supervised = supervised[:within].repeat(repeats[:within])[:limit]
        begins, ends = answer_spans[0]
        first_word = _token_spans(offsets, [(begins + self.template.lead_in(text, begins), ends)])[0][0]
        if first_word >= within or not supervised.any():
            raise _too_long(edges[-1], limit, "remove every answer token")
        placeholders = sum(run for place, run in zip(places, runs, strict=True) if place < within)
        return Sample(tokens, supervised, kept, placeholders, edges[-1] > limit)

    def filler(self) -> Sample:
        return Sample(np.array([self.pad_id]), np.zeros(1, bool))

    def _place(self, text: str, expansions: list[Expansion]) -> tuple[str, list[Span], list[int]]:
        """Swap each marker for its expansion, with one token for each run of placeholders."""
        text, *rest = text.split(self.family.marker)
        if len(rest) != len(expansions):
            raise BadSample(
                "template",
                f"the row has {len(expansions)} images, and the chat template places {len(rest)}; keep images "
                "in user turns",
            )
        spans, runs = [], []
        for expansion, following in zip(expansions, rest, strict=True):
            short, lengths = self.collapse(expansion.text)
            spans.append((len(text), len(text) + len(short)))
            text += short + following
            runs += lengths
        return text, spans, runs

    def _collapse(self, text: str) -> tuple[str, list[int]]:
        """The text with each run of placeholders cut to one, and the runs' lengths."""
        run = re.compile(f"(?:{re.escape(self._placeholder)})+")
        lengths = [len(found) // len(self._placeholder) for found in run.findall(text)]
        return run.sub(lambda _: self._placeholder, text), lengths

    def _tokenize(self, escaped: str) -> tuple[list[int], list[Span]]:
        typed = not escaped.isascii() and ESCAPED.search(escaped)
        text = self.template.unescape(escaped) if typed else escaped
        encoding = self.backend.encode(text, add_special_tokens=not (self._bos and text.startswith(self._bos)))
        if not typed:
            return encoding.ids, encoding.offsets
        ids, offsets = [], []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            is_text = token in self._control_ids and ESCAPED.search(escaped, start, stop)
            spelt = self._spell(text[start:stop]) if is_text else [token]
            ids += spelt
            offsets += [(start, stop)] * len(spelt)
        return ids, offsets

    def _spell(self, text: str) -> list[int]:
        """A control token's characters as ordinary tokens."""
        # After a line break, so that no tokenizer takes it for the start of a text and adds a space.
        encoding = self._plain.encode("\n" + text, add_special_tokens=False)
        ids = [token for token, (_, stop) in zip(encoding.ids, encoding.offsets, strict=True) if stop > 1]
        if len(text) > 1 and self._control_ids.intersection(ids):
            return [token for character in text for token in self._spell(character)]
        return ids

    @functools.cached_property
    def _plain(self) -> Any:
        return type(self.backend).from_str(json.dumps({**json.loads(self.definition), "added_tokens": []}))


def _token_spans(offsets: list[Span], spans: list[Span]) -> list[Span]:
    """The tokens that overlap each span of characters."""
    count = len(offsets)
    while count and offsets[count - 1] == (0, 0):  # tokens that the tokenizer appends have no characters
        count -= 1
    return [
        (
            bisect.bisect_right(offsets, start, hi=count, key=lambda offset: offset[1]),
            bisect.bisect_left(offsets, stop, hi=count, key=lambda offset: offset[0]),
        )
        for start, stop in spans
    ]


def _too_long(length: int, limit: int, harm: str) -> BadSample:
    return BadSample(
        "too long",
        f"the sample has {length} tokens, and cutting it to seq_length={limit} would {harm}; raise "
        "seq_length, or lower the pixel limit in processor_kwargs",
    )
