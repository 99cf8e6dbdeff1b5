"""A conversation and the shapes of its media -> sequences: tokens, their loss weights, and where the media stand."""

import bisect
import datetime
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import TOO_LONG, EveryRankFault
from ..media import Shape, modalities
from ..sources.conversation import Conversation
from .chats import Chat, chats_of
from .sequence import Expansion, GridPositions, ItemShape, MediaText, Span, TokenSequence
from .template import Template
from .tokens import Tokenizer, Tokens
from .turn_marks import Range

UNLIMITED = 1 << 30
_SPARE_TOKENS = 1024  # past the limit, so that where a long text is cut cannot change the tokens that are kept
_LONGEST_REMEMBERED = 1 << 16  # characters of an expansion; a video's are long, and rarely come again
_CHARACTERS_PER_TOKEN = 8  # a first guess


class _Run(NamedTuple):
    placeholder: str
    length: int


class _Placed(NamedTuple):
    """An item in the text. Tokenising thousands of placeholders is slow, so one stands for each run of them."""

    item: int
    characters: Range
    runs: list[_Run]
    expansion: Expansion


_Expansions = dict[str, list[tuple[int, Expansion]]]  # by modality, each with its item's place among the media


class SequenceBuilder:
    """`placeholder_ids` has, for each modality, the token that its embeddings replace."""

    def __init__(
        self,
        processor: Any,
        backend: Any,
        adapters: Mapping[str, MediaText],
        fullest_shapes: Mapping[str, Shape],
        date: datetime.date,
    ) -> None:
        """`fullest_shapes` has for each modality one whose expansion has every token that can stand for an item."""
        self._adapters, stock = dict(adapters), processor.tokenizer
        self.backend = backend
        fullest = {name: self._ids(adapters[name].measure([shape])[0].text) for name, shape in fullest_shapes.items()}
        self.placeholder_ids = {name: _placeholder_in(ids, backend) for name, ids in fullest.items()}
        self._placeholder_set = set(self.placeholder_ids.values())
        options = (stock.pad_token_id, stock.eos_token_id, 0, 1)
        self.pad_id: int = next(i for i in options if i is not None and i not in self._placeholder_set)

        markers = {modalities()[name].noun: adapter.marker for name, adapter in self._adapters.items()}
        in_expansions = {token for ids in fullest.values() for token in ids}
        sources = {modalities()[name].noun: p.chat_template for name, p in self._adapters.items() if p.chat_template}
        self.template = Template(processor, markers, self._tokens_with_a_role(processor, in_expansions), date, sources)
        self._tokenizer = Tokenizer(self.backend, self.template.protected, self.template.escaper.unescape)
        self._modality_of = {adapter.marker: name for name, adapter in self._adapters.items()}
        self._markers = re.compile(f"({'|'.join(map(re.escape, self._modality_of))})")
        placeholders = (re.escape(self.backend.id_to_token(token)) for token in self._placeholder_set)
        self._run = re.compile("|".join(f"({token})(?:{token})*+" for token in placeholders))
        self._remembered = functools.lru_cache(1024)(self._shorten)

        self._bos, self._eos = stock.bos_token, stock.eos_token or ""
        adds_bos = self._bos and self.backend.encode("x").ids[0] == stock.bos_token_id
        self._document_start = self._bos if adds_bos or (self._bos and self.template.starts_with(self._bos)) else ""

    def build(self, source: Conversation, media: Sequence[ItemShape], limit: int = UNLIMITED) -> list[TokenSequence]:
        """`media` has all of the conversation's, each followed by any that it carries. `limit` cuts each sequence."""
        return self.tokenize(self.write(source), media, limit)

    def write(self, conversation: Conversation) -> Iterable[Chat]:
        """The first half of `build`."""
        if not conversation.is_document:
            return chats_of(conversation, self.template)
        text = self._document_start + self.template.render_document(conversation) + self._eos
        return [Chat(text, range(len(conversation.media)))]

    def tokenize(self, chats: Iterable[Chat], media: Sequence[ItemShape], limit: int) -> list[TokenSequence]:
        """The second half."""
        marked = [number for number, item in enumerate(media) if not item.is_carried]
        of_all, sequences = self._expand(marked, media), list[TokenSequence]()
        for chat in chats:
            own = [marked[item] for item in chat.items]
            expansions = of_all if own == marked else _checked_against(of_all, self._expand(own, media))
            try:
                sequences.append(self._sequence(chat, expansions, media, limit))
            except EveryRankFault as fault:
                if fault.cause != TOO_LONG or chat.is_of_pair or not sequences:
                    raise
                # The earlier answers stand, as they would in one sequence that is cut.
                last = sequences[-1]
                last.truncated = tuple(dict.fromkeys([*last.truncated, "answers"]))
                last.overlong = last.overlong or _overlong(f"over {limit}", limit)
                break
        return sequences

    def _sequence(self, chat: Chat, expansions: _Expansions, media: Sequence[ItemShape], limit: int) -> TokenSequence:
        (text, placed), is_document = self._place(chat.text, expansions), chat.template is None
        has_start = is_document or (self._bos and text.startswith(self._bos))
        tokens, seen = self._tokenize_enough(text, placed, limit, add_special_tokens=not has_start)
        learnt = chat.learnt(text)
        weights = self._weigh(tokens, learnt)
        self._leave_out_media(weights, tokens, placed, media, is_document)

        within = [each for each in placed if each.characters[1] <= seen]
        repeats, run_tokens = self._repeats(tokens, within)
        edges = [0, *repeats.cumsum().tolist()]  # where each token stands once the runs have their true lengths
        length = f"{edges[-1]}" if seen == len(text) else f"over {edges[-1]}"
        spans, truncated, run_starts = [], [], (edges[token] for token in run_tokens)
        for each in within:
            start, stop = (edges[token] for token in tokens.covering(each.characters))
            if start < limit < stop:
                raise EveryRankFault(
                    TOO_LONG, _overlong(length, limit, f"split one of its {media[each.item].modality}")
                )
            if stop <= limit:
                spans += self._spans(each, media, list(itertools.islice(run_starts, len(each.runs))))
                if each.expansion.is_cut:
                    truncated.append(spans[-1].modality)

        kept = bisect.bisect_left(edges, limit)
        if edges[-1] > limit:
            held = {span.item for span in spans}
            cut_off = [(media[own.item], _carried_by(own.item, media)) for own in placed if own.item not in held]
            lost = [item.modality for pair in cut_off for item in pair if item]
            if weights[kept:].any() or learnt[-1][0][1] > seen:
                lost.append("text" if is_document else "answers")
            truncated += lost or ["context"]
        ids = np.array(tokens.ids[:kept], np.int64).repeat(repeats[:kept])[:limit]
        weights = weights[:kept].repeat(repeats[:kept])[:limit]
        if not weights.any():
            raise EveryRankFault(TOO_LONG, _overlong(length, limit, "remove every answer token"))
        if chat.is_of_pair and tokens.covering(learnt[-1][0])[0] >= kept:
            raise EveryRankFault(TOO_LONG, _overlong(length, limit, "remove a side's last answer"))
        overlong = _overlong(length, limit) if edges[-1] > limit else ""
        return TokenSequence(ids, weights, spans, tuple(dict.fromkeys(truncated)), overlong)

    def filler(self) -> TokenSequence:
        """What a slot without a sample holds."""
        return TokenSequence(np.array([self.pad_id]), np.zeros(1, np.float32))

    def placeholder_runs(self, expansion: Expansion) -> list[int]:
        """The length of each unbroken run of placeholders, such as one for each tile."""
        return [run.length for run in self._shortened(expansion.text)[1]]

    def token_types(self, ids: np.ndarray) -> np.ndarray:
        types = np.zeros(ids.shape, np.int64)
        for name, token in reversed(self.placeholder_ids.items()):  # of two that share one, the first counts
            types[ids == token] = self._adapters[name].token_type
        return types

    def _expand(self, numbers: Sequence[int], media: Sequence[ItemShape]) -> _Expansions:
        items: dict[str, list[int]] = {}
        for number in numbers:
            items.setdefault(media[number].modality, []).append(number)
        expansions = {}
        for name, own in items.items():
            adapter = self._adapters[name]
            expansions[name] = list(zip(own, adapter.measure([media[number].shape for number in own]), strict=True))
            for place, number in enumerate(own):
                if carried := _carried_by(number, media):
                    expansions[name][place] = number, adapter.measure_carrying(media[number].shape, carried.shape)
        return expansions

    def _spans(self, placed: _Placed, media: Sequence[ItemShape], run_starts: list[int]) -> list[Span]:
        """The item's, and that of one that it carries."""
        item, total = media[placed.item], sum(run.length for run in placed.runs)
        grids = tuple(
            GridPositions(run_starts[b.start] - b.lead, b.positions, b.advance) for b in placed.expansion.grids
        )
        carried = _carried_by(placed.item, media)
        if carried is None:
            return [Span(placed.item, item.modality, item.shape, total, grids)]
        token = self.backend.id_to_token(self.placeholder_ids[carried.modality])
        theirs = sum(run.length for run in placed.runs if run.placeholder == token)
        return [
            Span(placed.item, item.modality, item.shape, total - theirs, grids),
            Span(placed.item + 1, carried.modality, carried.shape, theirs),
        ]

    def _place(self, text: str, expansions: _Expansions) -> tuple[str, list[_Placed]]:
        """Swap each marker for its item's expansion."""
        pieces = self._markers.split(text)  # texts, with a marker between each two
        for marker, name in self._modality_of.items():
            if (written := pieces[1::2].count(marker)) != len(expansions.get(name, ())):
                raise EveryRankFault(
                    "template",
                    f"the row has {len(expansions.get(name, ()))} {name}, and the chat template places {written}; "
                    f"keep {name} in user turns",
                )
        waiting = {name: iter(own) for name, own in expansions.items()}
        placed, at = [], 0
        for number in range(1, len(pieces), 2):
            item, expansion = next(waiting[self._modality_of[pieces[number]]])
            pieces[number], runs = self._shortened(expansion.text)
            start = at + len(pieces[number - 1])
            at = start + len(pieces[number])
            placed.append(_Placed(item, (start, at), runs, expansion))
        return "".join(pieces), placed

    def _shortened(self, text: str) -> tuple[str, list[_Run]]:
        return (self._remembered if len(text) < _LONGEST_REMEMBERED else self._shorten)(text)

    def _shorten(self, text: str) -> tuple[str, list[_Run]]:
        """The text with each run of placeholders cut to one, and the runs' lengths."""
        runs = []

        def first(run: Any) -> str:
            placeholder = run[run.lastindex]
            runs.append(_Run(placeholder, (run.end() - run.start()) // len(placeholder)))
            return placeholder

        return self._run.sub(first, text), runs

    def _tokenize_enough(
        self, text: str, placed: list[_Placed], limit: int, add_special_tokens: bool
    ) -> tuple[Tokens, int]:
        """The tokens of as many characters as it takes to pass the limit by far, and that number of characters."""
        wanted = limit + _SPARE_TOKENS
        seen = _CHARACTERS_PER_TOKEN * wanted
        while seen < len(text):
            seen = next((each.characters[1] for each in placed if each.characters[0] < seen < each.characters[1]), seen)
            tokens = self._tokenizer.tokenize(text[:seen], add_special_tokens)
            if len(tokens.ids) > wanted:
                return tokens, seen
            seen *= 2
        return self._tokenizer.tokenize(text, add_special_tokens), len(text)

    def _weigh(self, tokens: Tokens, learnt: list[tuple[Range, float]]) -> np.ndarray:
        weights = np.zeros(len(tokens.ids), np.float32)
        for characters, weight in learnt:
            weights[slice(*tokens.covering(characters))] = weight
        weights[0] = 0  # nothing comes before it to predict it from
        return weights

    def _leave_out_media(
        self, weights: np.ndarray, tokens: Tokens, placed: list[_Placed], media: Sequence[ItemShape], brackets: bool
    ) -> None:
        for each in placed:
            start, stop = each.characters
            if brackets:
                name = media[each.item].modality
                before, after = self.template.brackets(modalities()[name].noun, self._adapters[name].marker)
                start, stop = start - len(before), stop + len(after)
            weights[slice(*tokens.covering((start, stop)))] = 0

    def _repeats(self, tokens: Tokens, placed: list[_Placed]) -> tuple[np.ndarray, list[int]]:
        """How often each token stands in the sample, and which tokens stand for runs."""
        places = [place for place, token in enumerate(tokens.ids) if token in self._placeholder_set]
        runs = [run.length for each in placed for run in each.runs]
        if len(places) != len(runs):
            raise EveryRankFault("template", "the text yields a placeholder where no media are; reword it")
        repeats = np.ones(len(tokens.ids), np.int64)
        repeats[places] = runs
        return repeats, places

    def _ids(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _tokens_with_a_role(self, processor: Any, in_expansions: set[int]) -> set[str]:
        """Those that stand for media, or that the processor names, such as its `video_token`; and BOS, EOS and pad."""
        added = {i: t.content for i, t in self.backend.get_added_tokens_decoder().items() if t.content.strip()}
        named = {**vars(processor), **processor.tokenizer.special_tokens_map}
        roles = {str(value) for name, value in named.items() if name.endswith("_token") and name != "unk_token"}
        return {token for number, token in added.items() if number in in_expansions or token in roles}


def _checked_against(of_all: _Expansions, own: _Expansions) -> _Expansions:
    """A sample's media are encoded once, so an item must have the same tokens in each of its sequences."""
    for name, items in own.items():
        texts = {number: expansion.text for number, expansion in of_all[name]}
        if any(texts[number] != expansion.text for number, expansion in items):
            raise EveryRankFault(
                "template",
                f"the processor gives {name} other tokens beside further {name}, so its sequences cannot share "
                "them; give each sequence all of the row's media, or a row of its own",
            )
    return own


def _carried_by(number: int, media: Sequence[ItemShape]) -> ItemShape | None:
    return media[number + 1] if number + 1 < len(media) and media[number + 1].is_carried else None


def _placeholder_in(ids: list[int], backend: Any) -> int:
    """The added token that stands twice in a row most often, or else the commonest. Timestamps repeat digits too."""
    added = backend.get_added_tokens_decoder()
    doubled = [token for token, following in itertools.pairwise(ids) if token == following and token in added]
    return Counter(doubled or [token for token in ids if token in added] or ids).most_common(1)[0][0]


def _overlong(length: str, limit: int, harm_of_cut: str = "") -> str:
    truncate = f"('truncate' would {harm_of_cut})" if harm_of_cut else "or 'truncate'"
    return (
        f"the sample has {length} tokens, and seq_length={limit}; raise that, lower the dataset's max_image_tokens or "
        f"max_video_tokens, or set its overlong to 'shrink', 'drop' {truncate}"
    )
