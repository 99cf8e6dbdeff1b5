"""Judges what nothing has read of a row.

Inside a turn, a part, a tool call or a media cell, a key is refused unless it is known to be harmless. A column is
refused if it is known to change the sample. Whatever passes is named.
"""

import datetime
import functools
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import EveryRankFault
from ..media import Modality, is_plain, modalities, modality_by_content, modality_inside, modality_of
from ..media.files import Clip
from ..storage.shard import Member
from .conversation import Conversation
from .row import PART, TURN, Ledger, Leftover, Row, tidy

PAIR_COLUMNS = ("chosen", "rejected", "rejected_response", "rejected_messages")
_PREFERENCE = re.compile(r"chosen|rejected(_\w+)?|kto_tag")
_CHANGES_MEANING = {
    *("choices", "options", "objects", "history", "corrected", "chat_template_kwargs", "candidates"),
    *("loss_weight", "sample_weight", "loss_scale", "loss_mask", "rejected_tools"),
}
_SWITCHES = ("weight", "loss", "train")  # of a whole row, where they say not to learn it
_ANSWERS = ("response", "completion", "output", "answer")
_OF_THE_QUESTION = ("instruction", "context", "article", "passage")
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

# Datasets spell times and options in endless ways.
_UNIT = r"(s|secs?|seconds?|ms|time|frame|idx|index)"
_EDGE = re.compile(rf"(.*_)?(t|time|frame|clip)?(start|begin|end|stop|onset|offset)({_UNIT}|\d+)?(_.*)?")
_NOT_IN_A_CLIP = re.compile(r"(.*_)?(date|year|day|utc|tz|timezone|answer|char|token|line|page|byte|x|y)s?(_.*)?")
_POINT = re.compile(
    r"((video|audio|clip|key|gt|relevant|temporal|first|last)_?)?"
    r"(time_?(stamp|code)?s?|ts?|t_?([012]|min|max)|[se]t|seek|((time|frame)_)?(from|to|(range|span|window|bound)s?)"
    r"|(segment|interval|moment)s?|frame|frame_?(id|idx|index|number|no)s?|frame_indices)"
    rf"(_{_UNIT})?"
)
_DURATION = re.compile(rf"((video|audio|clip|segment)_)?(duration|dur|length|len)(_{_UNIT})?")
_DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?\w*[ -][A-Za-z]{3,9}\.?,?[ -]\d{4}")
_NUMERALS = ("zero", "one", "two", "three", "four", "five")
_OPTION = re.compile(
    r"(|[aco]|op|(?:.*_)?(?:opt|option|choice|ans|answer|response|ending|sol|solution|cand|candidate|distractor|alt"
    rf"|alternative))_?(\d{{1,2}}|[a-j]|{'|'.join(_NUMERALS)})(?:_text)?"
)
_OPTION_LIST = re.compile(r"(.*_)?(opt|option|choice|candidate|ending|distractor|alternative)(s|_list|_texts?)?")


class _Objection(NamedTuple):
    reason: str
    fix: str


def judge(leftovers: Sequence[Leftover], row: Row, read: Conversation) -> list[str]:
    """The names of the leftovers, if the row may be used without them. Their meaning depends on what was `read`."""
    suspects = [left for left in leftovers if left.prefix or not is_plain(left.value) or _may_have_meaning(left.key)]
    refused = {left.name: found for left in suspects if (found := _objection(left, row, read))}
    if suspects and not row.took_prompt and any(turn["role"] == "user" for turn in read.messages):
        options = _options_among((left.key, left.value) for left in suspects if not left.prefix)
        fix = "write the options into the question with a function as schema"
        refused |= dict.fromkeys(options, _Objection("changes what the row means", fix))
    if refused:
        raise refusal(list(refused), *next(iter(refused.values())), row.ledger)
    return list(dict.fromkeys(left.name for left in leftovers))


def refusal(names: list[str], reason: str, fix: str, ledger: Ledger) -> EveryRankFault:
    """Gives the reason for the first name, and the `ignore` that settles them all."""
    ignore = [*sorted(ledger.ignored), *(name[:200] for name in names[:64])]
    return EveryRankFault(
        "unread field", f"{names[0][:200]!r} {reason}, and would go unused; {fix}, or set the dataset's ignore={ignore}"
    )


def _objection(left: Leftover, row: Row, read: Conversation) -> _Objection | None:
    key = tidy(left.key)
    if clips := [item for item in read.media if isinstance(item.source, Clip)]:
        has_open_end = any(item.source.start is not None and item.source.end is None for item in clips)
        if _is_time(left.key, left.value, has_open_end):
            noun = modalities()[clips[0].modality].noun
            return _Objection("may be a time in the row's clip", _fix_for_time(left, noun))
    if LABEL_NAME.fullmatch(left.key.strip().rpartition(".")[2]):
        return None
    return _to_inner_key(left, key, read) if left.prefix else _to_column(left, key, row, read)


def _to_inner_key(left: Leftover, key: str, read: Conversation) -> _Objection | None:
    if _NAMES.fullmatch(key):
        return None
    if modality := _media_in(left, read):
        return _Objection(f"seems to hold {modality.name}", f"give it a part of the type {modality.noun!r}")
    nouns = [modality.noun for modality in modalities().values()]
    if key in _HARMLESS or (key in _FRAME_COUNTS and left.prefix.removesuffix(".") in nouns):
        return None
    if key == "type" and left.prefix == TURN:
        return _Objection("may say what the turn holds", f"use one of {['text', *nouns]}")
    if left.prefix == PART and key.endswith(("pixels", "height", "width", "fps", "frames")):
        fix = "give an image or a video its max_pixels, resized_height and resized_width, fps, nframes or max_frames"
        return _Objection("changes what the row means", fix)
    return _Objection("may change what the row means", _fix_for(key))


def _to_column(left: Leftover, key: str, row: Row, read: Conversation) -> _Objection | None:
    name, value = left.name, left.value
    if (is_preference(name) and not read.rejected) or key == "kto_tag" or (key == "label" and _is_false(value)):
        raise preference_data(name)
    is_off = key in _SWITCHES and (_is_false(value) or _is_zero(value))
    is_lost_answer = key in _ANSWERS and bool(read.messages) and read.messages[-1]["role"] == "user"
    if key in _CHANGES_MEANING or key in PAIR_COLUMNS or is_off or is_lost_answer:
        return _Objection("changes what the row means", _fix_for(key))
    if name in row.passed_over or name in row.mapping.replaced or (read.media and key.endswith("_id")):
        return None
    if row.mapping.named and (modality := modality_of(value)) and modality.name in row.mapping.named:
        return None  # whoever names a modality's columns has said that the others are not its
    if row.exchange and _belongs_to_question(key, value, *row.exchange):
        return _Objection("seems to belong to the question", "write it into the question with a function as schema")
    if isinstance(value, Member):
        if not row.mapping.picks_members and (not read.media or _packs_media(value)):
            return _Objection(f"is {value.name}, which may hold media", "store each item as a plain file")
        return None
    modality = _media_in(left, read)
    if not modality and not read.media and _FOLDER.fullmatch(key):
        modality = next((modality for modality in modalities().values() if modality.has_frames), None)
    if modality:
        return _Objection(f"seems to hold {modality.name}", f"name it, as in columns={{{modality.noun!r}: {name!r}}}")
    return None


def _belongs_to_question(key: str, value: object, question: str, answer: str) -> bool:
    """A text that the question lacks, or a list of `answers` of which the answer only gives the place."""
    if key == "answers" and isinstance(value, list) and _MARK.fullmatch(answer):
        return all(isinstance(option, str) and option.lower() != answer.lower() for option in value)
    return key in _OF_THE_QUESTION and isinstance(value, str) and value.strip() not in question


def _media_in(left: Leftover, read: Conversation) -> Modality | None:
    """Beside the row's own media, a name deep in its metadata only says where they came from."""
    return (modality_of if read.media else modality_inside)(left.value)


@functools.lru_cache(1024)
def _may_have_meaning(column: str) -> bool:
    key = tidy(column)
    is_known = key in (*_CHANGES_MEANING, *_SWITCHES, *_ANSWERS, *_OF_THE_QUESTION, "label")
    patterns = _FOLDER, _EDGE, _POINT, _DURATION, _OPTION, _OPTION_LIST
    return is_known or is_preference(column) or any(pattern.fullmatch(key) for pattern in patterns)


def _is_false(value: object) -> bool:
    return isinstance(value, bool | np.bool_ | str) and str(value).lower() == "false"


def _is_zero(value: object) -> bool:
    return isinstance(value, numbers.Real) and value == 0


def is_preference(name: object) -> bool:
    return bool(_PREFERENCE.fullmatch(str(name).strip().lower()))


def preference_data(name: str) -> EveryRankFault:
    reason = "preference data; set objective='preference', or"
    if tidy(str(name)) in ("label", "kto_tag"):
        reason = "unpaired preference data, as for KTO, whose loss needs answers mismatched across a batch;"
    return EveryRankFault(
        "preference data",
        f"the column {name!r} changes what the row means: it marks {reason} pass a function as schema that gives the "
        "turns to learn from",
    )


def _packs_media(member: Member) -> bool:
    """Such as k.jpg.gz, or a pickled k.pngs."""
    words = {f".{word.removesuffix('s')}" for word in member.suffix.split(".")}
    named = any(words & {f".{modality.noun}", *modality.suffixes} for modality in modalities().values())
    return named or modality_by_content(member.read(16)) is not None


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


def _is_time(key: str, value: Any, has_open_end: bool) -> bool:
    """A time or a frame number in a clip, and no date. A length is one only after a start that has no end."""
    name = tidy(key)
    if _NOT_IN_A_CLIP.fullmatch(name):
        return False
    if _EDGE.fullmatch(name) or (has_open_end and _DURATION.fullmatch(name)):
        return _holds_time(value, float("inf"))
    if isinstance(value, Mapping) and _has_span(value):  # under any name, such as `metadata`
        return True
    is_span = name in ("clip", "frames") and not isinstance(value, str | numbers.Number)
    return (is_span or bool(_POINT.fullmatch(name))) and _holds_time(value, 1e7)  # a larger number is a date


def _has_span(inner: Mapping[Any, Any]) -> bool:
    """Two edges, since tools that describe a file give every one a `start_time`."""
    edges = [key for key in inner if _EDGE.fullmatch(tidy(str(key))) and not isinstance(inner[key], Mapping)]
    return sum(_is_time(str(key), inner[key], False) for key in edges) > 1


def _holds_time(value: Any, limit: float, depth: int = 2) -> bool:
    if isinstance(value, list | tuple | np.ndarray):
        # A list of objects, such as a transcript's segments, describes the whole file.
        inner = list(np.atleast_1d(value)[:2]) if isinstance(value, np.ndarray) else value[:2]
        return depth > 0 and any(_holds_time(i, limit, depth - 1) for i in inner if not isinstance(i, Mapping))
    if isinstance(value, Mapping):
        return any(_EDGE.fullmatch(tidy(str(key))) for key in value)
    if isinstance(value, bool | np.bool_ | datetime.date):
        return False
    text = str(value)[:40].strip("[(\"' ").removeprefix("PT")  # a list in a CSV cell, or ISO 8601's PT5S
    first = re.match(r"-?\d*\.?\d+", text)
    return first is not None and float(first[0]) < limit and not _DATE.match(text)


def _options_among(columns: Iterable[tuple[str, Any]]) -> list[str]:
    """Lists of options, and runs such as a0 to a4, or `Option A` to `Option D`."""
    found, runs = [], dict[str, dict[int, str]]()
    for key, value in columns:
        is_list = isinstance(value, list | tuple | Mapping) or (isinstance(value, str) and value[:1] in "[{(")
        if is_list and _OPTION_LIST.fullmatch(tidy(key)):
            found.append(key)
        elif match := _OPTION.fullmatch(tidy(key)):
            stem, mark = match.groups()
            place = _NUMERALS.index(mark) if mark in _NUMERALS else int(mark) if mark.isdigit() else 100 + ord(mark)
            runs.setdefault(stem, {})[place] = key
    return found + [key for run in runs.values() if any(place + 1 in run for place in run) for key in run.values()]
