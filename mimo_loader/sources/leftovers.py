"""Judges what nothing has read of a row.

Inside a turn, a part, a tool call or a media cell, a key is refused unless it is known to be harmless. A column is
refused if it is of a kind that changes the sample. Whatever passes is named.
"""

import functools
import numbers
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import EveryRankFault
from ..media.spelling import Spelling, is_plain, kind_by_content, kind_inside, kind_of
from ..storage.shard import Member
from . import column_kinds
from .fields import PART, TURN, Ledger, Leftover, tidy

_PREFERENCE = re.compile(r"chosen|rejected(_\w+)?|kto_tag")
_CHANGES_MEANING = {
    *("choices", "options", "objects", "history", "corrected", "chat_template_kwargs", "candidates"),
    *("loss_weight", "sample_weight", "loss_scale", "loss_mask"),
}
_SWITCHES = ("weight", "loss", "train")  # of a whole row, where they say not to learn it
_ANSWERS = ("response", "completion", "output", "answer")
_ASKING = ("instruction", "context", "article", "passage")
_MARK = re.compile(r"\d|[A-Ja-j]")  # of an option
_FOLDER = re.compile(r"(video|frames?)_?(path|dir|folder)")
# These tell where a row came from.
LABEL_NAME = re.compile(r"_*(id|uid|key|source|origin(al)?(_(id|url|name|source|path|file\w*))?)_*", re.IGNORECASE)
_NAMES = re.compile(r"(.*_)?(id|uuid|identifier)|(file_?)?name|title")
_HARMLESS = {
    *("index", "idx", "turn", "turn_index", "metadata", "meta", "language", "lang", "license", "score", "rating"),
    *("time", "timestamp", "date", "upload_date", "created", "created_at"),
    # What an API records of a request or a reply.
    *("model", "usage", "finish_reason", "stop_reason", "status", "logprobs", "annotations", "citations"),
    *("cache_control", "signature", "is_error", "detail"),
    # What describes a file.
    *("width", "height", "size", "duration", "format", "mime_type", "media_type", "codec", "bitrate", "channels"),
    *("num_channels", "sample_rate", "sampling_rate", "num_samples", "md5", "sha256"),
}
_FRAME_COUNTS = ("fps", "frame_rate", "frames", "num_frames", "total_frames")  # a cell states them; a part asks


class RowFacts(NamedTuple):
    """What has been read of a row, which decides what its leftovers may mean."""

    passed_over: Collection[str]  # columns that only look like media, or that the config has replaced
    has_media: bool
    clip_noun: str | None  # of its first timed item
    has_open_end: bool  # whether a clip has a start and no end
    has_question: bool  # of its own
    exchange: tuple[str, str] | None  # the question and the answer, if they stood in columns
    ends_unanswered: bool


class _Objection(NamedTuple):
    reason: str
    fix: str


def judge(leftovers: Sequence[Leftover], facts: RowFacts, kinds: Sequence[Spelling], ledger: Ledger) -> list[str]:
    """The names of the leftovers, if the row may be used without them."""
    suspects = [left for left in leftovers if left.prefix or not is_plain(left.value) or _may_have_meaning(left.key)]
    refused = {left.name: found for left in suspects if (found := _objection(left, facts, kinds))}
    if facts.has_question and suspects:
        options = column_kinds.options_among((left.key, left.value) for left in suspects if not left.prefix)
        fix = "write the options into the question with a function as schema"
        refused |= dict.fromkeys(options, _Objection("changes what the row means", fix))
    if refused:
        raise refusal(list(refused), *next(iter(refused.values())), ledger)
    return list(dict.fromkeys(left.name for left in leftovers))


def refusal(names: list[str], reason: str, fix: str, ledger: Ledger) -> EveryRankFault:
    """Gives the reason for the first name, and the `ignore` that settles them all."""
    ignore = [*sorted(ledger.ignored), *(name[:200] for name in names[:64])]
    return EveryRankFault(
        "unread field", f"{names[0][:200]!r} {reason}, and would go unused; {fix}, or set the dataset's ignore={ignore}"
    )


def _objection(left: Leftover, facts: RowFacts, kinds: Sequence[Spelling]) -> _Objection | None:
    key = tidy(left.key)
    if facts.clip_noun and column_kinds.is_time(left.key, left.value, facts.has_open_end):
        return _Objection("may be a time in the row's clip", _fix_for_time(left, facts.clip_noun))
    if LABEL_NAME.fullmatch(left.key.strip().rpartition(".")[2]):
        return None
    return _to_inner_key(left, key, facts, kinds) if left.prefix else _to_column(left, key, facts, kinds)


def _to_inner_key(left: Leftover, key: str, facts: RowFacts, kinds: Sequence[Spelling]) -> _Objection | None:
    if _NAMES.fullmatch(key):
        return None
    if kind := _media_in(left, facts, kinds):
        return _Objection(f"seems to hold {kind.name}", f"give it a part of the type {kind.noun!r}")
    if key in _HARMLESS or (key in _FRAME_COUNTS and any(left.prefix == f"{kind.noun}." for kind in kinds)):
        return None
    if key == "type" and left.prefix == TURN:
        return _Objection("may say what the turn holds", f"use one of {['text', *(kind.noun for kind in kinds)]}")
    if left.prefix == PART and key.endswith(("pixels", "height", "width", "fps", "frames")):
        return _Objection("changes what the row means", "set limits for all rows in processor_kwargs")
    return _Objection("may change what the row means", _fix_for(key))


def _to_column(left: Leftover, key: str, facts: RowFacts, kinds: Sequence[Spelling]) -> _Objection | None:
    name, value = left.name, left.value
    if is_preference(name) or (key == "label" and _is_false(value)):
        raise preference_data(name)
    is_off = key in _SWITCHES and (_is_false(value) or _is_zero(value))
    if key in _CHANGES_MEANING or is_off or (facts.ends_unanswered and key in _ANSWERS):
        return _Objection("changes what the row means", _fix_for(key))
    if name in facts.passed_over or (facts.has_media and key.endswith("_id")):
        return None
    if facts.exchange and _belongs_to_question(key, value, *facts.exchange):
        return _Objection("seems to belong to the question", "write it into the question with a function as schema")
    if isinstance(value, Member):
        if not facts.has_media or _packs_media(value, kinds):
            return _Objection(f"is {value.name}, which may hold media", "store each item as a plain file")
        return None
    kind = _media_in(left, facts, kinds)
    if not kind and not facts.has_media and _FOLDER.fullmatch(key):
        kind = next((kind for kind in kinds if kind.has_frames), None)
    if kind:
        return _Objection(f"seems to hold {kind.name}", f"name it, as in columns={{{kind.noun!r}: {name!r}}}")
    return None


def _belongs_to_question(key: str, value: object, question: str, answer: str) -> bool:
    """A text that the question lacks, or a list of `answers` of which the answer only gives the place."""
    if key == "answers" and isinstance(value, list) and _MARK.fullmatch(answer):
        return all(isinstance(option, str) and option.lower() != answer.lower() for option in value)
    return key in _ASKING and isinstance(value, str) and value.strip() not in question


def _media_in(left: Leftover, facts: RowFacts, kinds: Sequence[Spelling]) -> Spelling | None:
    """Beside the row's own media, a name deep in its metadata only says where they came from."""
    return (kind_of if facts.has_media else kind_inside)(left.value, kinds)


@functools.lru_cache(1024)
def _may_have_meaning(column: str) -> bool:
    key = tidy(column)
    is_known = key in (*_CHANGES_MEANING, *_SWITCHES, *_ANSWERS, *_ASKING, "label") or bool(_FOLDER.fullmatch(key))
    return is_known or is_preference(column) or column_kinds.may_be_one(column)


def _is_false(value: object) -> bool:
    return isinstance(value, bool | np.bool_ | str) and str(value).lower() == "false"


def _is_zero(value: object) -> bool:
    return isinstance(value, numbers.Real) and value == 0


def is_preference(name: object) -> bool:
    return bool(_PREFERENCE.fullmatch(str(name).strip().lower()))


def preference_data(name: str) -> EveryRankFault:
    return EveryRankFault(
        "preference data",
        f"the column {name!r} changes what the row means: it marks preference data, as for DPO or KTO, which is "
        "not supported; pass a function as schema that gives the turns to learn from",
    )


def _packs_media(member: Member, kinds: Sequence[Spelling]) -> bool:
    """Such as k.jpg.gz, or Energon's pickled k.jpgs."""
    words = {f".{word.removesuffix('s')}" for word in member.suffix.split(".")}
    named = any(words & {f".{kind.noun}", *kind.suffixes} for kind in kinds)
    return named or kind_by_content(member.read(16), kinds) is not None


def _fix_for(key: str) -> str:
    if "loss" in key or "weight" in key or "train" in key:
        return "give weights to whole assistant turns, since only those carry loss"
    return "pass your own function as schema"


def _fix_for_time(left: Leftover, noun: str) -> str:
    if left.prefix:
        return "if it cuts the clip, give seconds as `start` and `end` beside the item"
    in_seconds = not re.search("frame|idx|index|sample|(^|_)ms", tidy(left.key))
    how = "with `columns`" if in_seconds and not isinstance(left.value, list | tuple) else "in a function as schema"
    return f"if it cuts the clip, give its seconds as {noun}_start and {noun}_end (or {noun}_duration) {how}"
