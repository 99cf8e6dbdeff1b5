"""Fits a sample's images and videos to their rows' limits and their dataset's budgets, and if asked to `seq_length`.

The result is a `Fit` for each, which all later steps take as part of the item's shape.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ..config import DatasetConfig
from ..errors import TOO_LONG, ConfigError, EveryRankFault
from ..media import Shape, modalities
from ..media.budget import EVERY_FRAME, NO_LIMITS, Fit, Limits
from ..media.files import Clip
from ..models.family import MediaAdapter
from ..models.processor import Processor
from ..models.search import largest
from ..models.video import VideoAdapter
from ..text.sequence import Span, TokenSequence, overlong_of

Fits = list[Fit | None]
_KEYS = {"images": ("max_image_tokens",), "video": ("max_video_tokens", "fps", "max_frames")}
_ORDINARY_IMAGES = ((1000, 1000), (750, 1000), (1000, 750), (500, 1000), (1000, 500))
_LEAST_DETAIL = 16  # tokens for an image or a frame; below that, shrinking takes frames instead


class Item(NamedTuple):
    adapter: MediaAdapter
    shape: Shape  # as stored
    limits: Limits

    def fit(self) -> Fit | None:
        """As large as its limits allow. A video loses frames only if its smallest ones are over the budget."""
        if self.limits == NO_LIMITS:
            return None
        fit, most = self.sized(), self.limits.tokens or math.inf
        if isinstance(self.adapter, VideoAdapter) and self.limits.tokens and self.tokens(fit) > most:
            return self.sized(largest(1, self.frames(fit), lambda frames: self.tokens(self.sized(frames)) <= most))
        return None if self.seen(fit) == self.shape else fit

    def sized(self, frames: int = 0, tokens: int = 0) -> Fit:
        """The arguments take the place of its own limits."""
        limits, kind = self.limits._replace(tokens=tokens or self.limits.tokens), modalities()[self.adapter.modality]
        fps = Fraction(limits.fps).limit_denominator(100_000).as_integer_ratio() if limits.fps else (0, 0)
        whole = Fit(*kind.size(self.shape), (frames or limits.max_frames) if kind.has_frames else 0, *fps)
        return self.adapter.sized(self.shape, whole, limits)

    def seen(self, fit: Fit | None) -> Shape:
        return modalities()[self.adapter.modality].fitted(self.shape, fit) if fit else self.shape

    def tokens(self, fit: Fit | None) -> float:
        return self.adapter.tokens(self.seen(fit))

    def frames(self, fit: Fit | None) -> int:
        return len(self.adapter.indices(self.seen(fit))) if isinstance(self.adapter, VideoAdapter) else 1


def limits_of(adapter: MediaAdapter, config: DatasetConfig, own: Limits, clip: Clip, header: Any) -> Limits:
    """An item's `own`, within the dataset's."""
    if not isinstance(adapter, VideoAdapter):
        return own._replace(tokens=config.max_image_tokens or 0) if adapter.modality == "images" else own
    fps = own.fps
    if own.nframes:
        fps = EVERY_FRAME
    elif (own.fps_is_a_column or header.is_frames) and header.has_rate(fps):
        fps = 0  # it describes the video
    elif own.fps_is_a_column and fps >= (config.fps or adapter.own_rate(header.shape)):
        fps = 0  # it may describe the video's source, so it never adds frames
    most = _least(own.max_frames, own.nframes)
    return own._replace(
        tokens=config.max_video_tokens or 0,
        fps=EVERY_FRAME if clip.has_no_rate else min(_least(fps, config.fps), EVERY_FRAME),
        max_frames=min(_least(most, config.max_frames or (most and adapter.most_frames)), 1 << 31),
        fps_is_a_column=False,
    )


def _least(*limits: Any) -> Any:
    return min(filter(None, limits), default=0)


def check_within(spans: Sequence[Span], items: Sequence[Item]) -> None:
    for span in spans:
        adapter, shape, limits = items[span.item]
        if 0 < limits.tokens < span.placeholders:
            raise EveryRankFault(
                "over budget",
                f"the processor makes at least {span.placeholders} tokens of {adapter.describe(shape)}, and "
                f"{_KEYS[span.modality][0]}={limits.tokens}; raise that, or crop or remove the item",
            )


def shrink(
    items: Sequence[Item], fits: Fits, seq_length: int, build: Callable[[Fits], list[TokenSequence]]
) -> tuple[Fits, list[TokenSequence]]:
    """For a sample that is too long with `fits`. All its images and frames get one cap, so the largest shrink first."""

    def capped(item: Item, fit: Fit | None, tokens: int, frames: int) -> Fit | None:
        if not modalities()[item.adapter.modality].has_size:
            return fit
        smaller = item.sized(frames) if frames < item.frames(fit) else fit
        if item.tokens(smaller) > (cap := tokens * item.frames(smaller)):
            smaller = item.sized(smaller.limit if smaller else 0, _least(cap, item.limits.tokens))
        return smaller._replace(is_shrunk=1) if smaller and item.tokens(smaller) < item.tokens(fit) else fit

    def all_capped(tokens: int, frames: int) -> Fits:
        return [capped(item, fit, tokens, frames) for item, fit in zip(items, fits, strict=True)]

    @functools.cache
    def excess(*trial: Fit | None) -> str:
        try:
            return overlong_of(build(list(trial)))
        except EveryRankFault as fault:
            if fault.cause != TOO_LONG:
                raise
            return str(fault)

    def is_short(tokens: int, frames: int) -> bool:
        return not excess(*all_capped(tokens, frames))

    if reason := excess(*all_capped(1, 1)):
        raise EveryRankFault(
            TOO_LONG,
            f"even with its images and videos at their smallest, {reason.partition('; ')[0]}; raise that or shorten "
            "the row",
        )
    frames = max(map(Item.frames, items, fits))
    if not is_short(_LEAST_DETAIL, frames):
        frames = largest(1, frames - 1, functools.partial(is_short, _LEAST_DETAIL))
    least = _LEAST_DETAIL if is_short(_LEAST_DETAIL, frames) else 1
    tokens = largest(least, seq_length, lambda tokens: is_short(tokens, frames))
    # Tiles come in large steps, so some items may yet take the next one.
    lower, higher = all_capped(tokens, frames), all_capped(tokens + 1, frames)
    count = largest(0, len(items), lambda count: not excess(*higher[:count], *lower[count:]))
    found = higher[:count] + lower[count:]
    return found, build(found)


def check_settings(config: DatasetConfig, name: str, processor: Processor) -> None:
    """Refuses what the processor can do for no row, or not for ordinary ones."""
    try:
        template = processor.builder.template.with_options(config.chat_template_kwargs)
    except EveryRankFault as fault:
        raise ConfigError(f"For {name}, {str(fault).partition(', or leave')[0]}.") from None
    if config.system is not None and not template.supports("a system turn"):
        raise ConfigError(
            f"{name} has a system prompt, which the chat template of {processor.name} would drop or refuse; remove "
            "`system`, or use another template."
        )
    for modality, keys in _KEYS.items():
        given, adapter = [key for key in keys if getattr(config, key)], processor.family.adapters.get(modality)
        if given and adapter is None:
            reason = f" ({processor.refused[modality]})" if modality in processor.refused else ""
            raise ConfigError(
                f"{given[0]}={getattr(config, given[0])} of {name} has no effect, as {processor.name} takes no "
                f"{modality}{reason}; remove it, or name a processor that does."
            )
        if adapter and (most := getattr(config, keys[0])):
            shapes = _ORDINARY_IMAGES if modality == "images" else [adapter.examples.cheapest]
            items = [Item(adapter, shape, Limits(tokens=most)) for shape in shapes]
            if (least := max(item.tokens(item.fit()) for item in items)) > most:
                raise ConfigError(
                    f"{keys[0]}={most} of {name} cannot be met: {processor.name} needs {least} tokens for an ordinary "
                    f"{modalities()[modality].noun}, however small. Raise it to that, or lower the processor's own "
                    "size or tiling in processor_kwargs."
                )
