"""Judges what nothing has read of a row: it is refused if it would change the sample, and otherwise named."""

import functools
import numbers
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import EveryRankFault
from ..storage.shard import Member
from .fields import PART, TURN
from .spelling import Spelling, is_plain, kind_by_content, kind_inside, kind_of

_PREFERENCE = re.compile(r"chosen|rejected(_\w+)?|kto_tag")
_CHANGES_MEANING = {
    *("choices", "options", "objects", "history", "corrected", "chat_template_kwargs", "candidates", "option_a", "opa"),
    *("loss_weight", "sample_weight", "loss_scale", "loss_mask"),
    *(TURN + key for key in ("train", "training", "loss", "loss_mask", "loss_weight", "loss_scale")),
    *(TURN + key for key in ("train_detail", "training_detail", "refusal", "mask", "masked", "trainable")),
    *(PART + key for key in ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "train", "text")),
    *(PART + key for key in ("resized_height", "resized_width", "min_pixels", "max_pixels", "total_pixels")),
    *(PART + key for key in ("fps", "nframes", "num_frames", "min_frames", "max_frames")),
}
# These may cut a clip, or say where it was cut from, or belong to the answer.
_TIMES = tuple(f"{holder}{edge}{end}" for holder in ("", PART) for edge in ("start", "end") for end in ("", "_time"))
_TIMES += ("offset", "segment")
_SPANS = ("timestamp", "timestamps")  # these only as lists, since a single one is usually a date
_SWITCHES = ("weight", "loss", "train")  # of a whole row, where they say not to learn it
_ANSWERS = ("response", "completion", "output", "answer")
# Naming a schema says that these are known of.
_PASSED_BY_A_NAMED_SCHEMA = {"choices", "options", "objects", "rejected", "rejected_response"}
# These tell where a row came from.
LABEL_NAME = re.compile(r"_*(id|uid|key|source|origin(al)?(_(id|url|name|source|path|file\w*))?)_*", re.IGNORECASE)


def judge(
    leftovers: Iterable[tuple[str, Any]],
    kinds: Sequence[Spelling],
    *,
    harmless: Collection[str],
    has_media: bool,
    clip_noun: str | None,
    schema_is_named: bool,
    ends_unanswered: bool,
) -> list[str]:
    """The names of the leftovers, if the row may be used without them. `harmless` ones only look like media."""
    names: dict[str, None] = {}
    clip_times = [f"{kind.noun}_{edge}" for kind in kinds if clip_noun and kind.is_timed for edge in ("start", "end")]
    for name, value in leftovers:
        names[name] = None
        tidy = name.strip().lower()
        if is_plain(value) and not _may_have_meaning(name) and tidy not in clip_times:
            continue
        if schema_is_named and tidy in _PASSED_BY_A_NAMED_SCHEMA:
            continue
        if _PREFERENCE.fullmatch(tidy) or (tidy == "label" and _is_false(value)):
            raise preference_data(name)
        if tidy in _CHANGES_MEANING or (tidy in _SWITCHES and (_is_false(value) or _is_zero(value))):
            raise _refusal(name, "changes what the row means", _fix_for(tidy))
        if clip_noun and (tidy in (*_TIMES, *clip_times) or (tidy in _SPANS and isinstance(value, list | tuple))):
            fix = f"if it cuts the clip, map its seconds to {clip_noun}_start and {clip_noun}_end with `columns`"
            raise _refusal(name, "may be a time in the row's clip", fix)
        if (name == "B" and "A" in names) or (ends_unanswered and tidy in _ANSWERS):  # options, or the last answer
            raise _refusal(name, "changes what the row means", _fix_for(tidy))
        if name in harmless or LABEL_NAME.fullmatch(tidy.rpartition(".")[2]) or (has_media and tidy.endswith("_id")):
            continue
        if isinstance(value, Member):
            if not has_media or _packs_media(value, kinds):
                raise _refusal(name, f"is {value.name}, which may hold media", "store each item as a plain file")
        # Beside the row's own media, a name deep in its metadata only says where they came from.
        elif kind := (kind_of if has_media else kind_inside)(value, kinds):
            raise _refusal(name, f"seems to hold {kind.name}", f"name it, as in columns={{{kind.noun!r}: {name!r}}}")
    return list(names)


@functools.lru_cache(1024)
def _may_have_meaning(name: str) -> bool:
    return is_preference(name) or name.strip().lower() in (
        *_CHANGES_MEANING,
        *_SWITCHES,
        *_ANSWERS,
        *_TIMES,
        "label",
        "b",
    )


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


def _fix_for(name: str) -> str:
    if name.startswith(PART) and name.endswith(("pixels", "height", "width", "fps", "frames")):
        return "set limits for all rows in processor_kwargs"
    if "loss" in name or "weight" in name or "train" in name:
        return "give weights to whole assistant turns, since only those carry loss"
    return "pass your own function as schema"


def _refusal(name: str, reason: str, fix: str) -> EveryRankFault:
    return EveryRankFault(
        "unread field", f"{name!r} {reason}, and would go unused; {fix}, or set the dataset's ignore=[{name!r}]"
    )
