"""The limits on pixels and frames that a part gives for its own item, or a row's columns for all of its items."""

from typing import Any

from ..errors import malformed
from ..media import Modality, modalities
from ..media.budget import NO_LIMITS, Limits
from ..media.files import MediaItem
from ..media.images import MAX_PIXELS
from .clips import as_number, is_missing, is_rate
from .row import Fields, Row

_OF_SIZE = ("min_pixels", "max_pixels", "resized_height", "resized_width")
LIMIT_COLUMNS = (*_OF_SIZE, "max_frames")  # a column `nframes` would count the file's own


def limits_in(part: Fields, modality: Modality) -> Limits:
    names = (*LIMIT_COLUMNS, "nframes", "fps") if modality.has_frames else _OF_SIZE if modality.has_size else ()
    given = _take(part, names)
    if "nframes" in given and "fps" in given:
        raise malformed("a video has both `fps` and `nframes`, which each say how many frames to take; remove one")
    return Limits(**given) if given else NO_LIMITS


def with_row_limits(media: list[MediaItem], row: Row) -> list[MediaItem]:
    """A part's own key overrules the column of its name."""
    given, kinds = _take(row, LIMIT_COLUMNS), modalities()
    if is_rate(as_number(row.peek("fps"))) and any(kinds[item.modality].has_frames for item in media):
        given |= _take(row, ("fps",))
    result = []
    for item in media:
        kind, limits = kinds[item.modality], item.limits
        wanted = given.keys() if kind.has_frames else given.keys() & _OF_SIZE if kind.has_size else ()
        if added := {name: given[name] for name in wanted if not getattr(limits, name)}:
            limits = limits._replace(**added, fps_is_a_column="fps" in added)
            item = item._replace(limits=limits)
        _check(limits, kind.noun)
        result.append(item)
    return result


def _take(fields: Fields, names: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in names:
        if is_missing(value := fields.take(name)):
            continue
        number = as_number(value)
        if not (is_rate(number) if name == "fps" else 1 <= number < 1 << 31 and number.is_integer()):
            raise malformed(
                f"{fields.name_of(name)!r} is {str(value)[:40]!r}; give a positive "
                f"{'number' if name == 'fps' else 'whole number'}, or add that name to the dataset's ignore"
            )
        found[name] = number if name == "fps" else int(number)
    return found


def _check(limits: Limits, noun: str) -> None:
    least, most, height, width = limits[:4]
    if bool(height) != bool(width):
        raise malformed(f"the {noun} has only one of resized_height and resized_width; give both, or max_pixels")
    if most and least > most:
        raise malformed(f"the {noun} has min_pixels={least}, above its max_pixels={most}; lower the first")
    if (pixels := max(least, height * width)) > MAX_PIXELS:
        raise malformed(f"the {noun} is to have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}; ask for fewer")
