"""A model family: a `MediaAdapter` for each modality that it takes, and its positions."""

import contextlib
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ..config import LoaderConfig
from ..device import BatchDevice
from ..errors import EveryRankFault, is_the_machines
from ..media import Shape, modalities
from ..media.budget import Fit, Limits
from ..text.sequence import MediaText, TokenSequence
from .model_config import read_model_config
from .search import scaled_down

Items = list[list[np.ndarray]]  # of each sample, decoded
Shapes = Sequence[Sequence[Shape]]  # of each sample's items


class Playable(NamedTuple):
    """A clip for a person to play."""

    content_type: str
    content: bytes


class Examples(NamedTuple):
    """The shapes of a modality's made-up items."""

    proof: Sequence[Sequence[Shape]]  # the items of each sample that an adapter is proved on
    fullest: Shape  # its expansion has every token that can stand for an item
    cheapest: Shape
    extremes: Sequence[Shape]  # their tokens show the processor's limits. States hold a digest, so never change them
    proved_apart: bool = False  # each sample in a call of its own


class MediaAdapter(MediaText):
    """One modality of one family. Every reading rank measures, and only the modality's module encodes and finishes."""

    modality: ClassVar[str]
    examples: Examples
    placeholder: str  # the token that its embeddings replace; set once it is known
    encoder_key: str  # the name of its encoder within the module
    # Of the processor's outputs, where Megatron's encoder has other names, or None for one that it does not take.
    megatron_names: Mapping[str, str | None] = {}
    # The modality whose adapter can join and finish its items among that one's own, for an encoder that takes both.
    host: str | None = None
    needs_host = False  # whether the processor itself gives the two under the same names
    pads_less = False  # whether its tensors may be only the start of the processor's, which a mask covers
    tuned = True  # whether it is written for its models, and does not run the processor's own code

    def __init__(self, family: "Family") -> None:
        self.family, self.processor = family, family.processor

    def request(self, shape: Shape) -> Any:
        """What its modality is to decode of an item."""
        return None

    def tokens(self, shape: Shape) -> float:
        """An item's placeholders, or infinity if it is refused at this size."""
        try:
            return self.count(shape)
        except EveryRankFault:  # raised again when the sample is written, if no other size is taken
            return math.inf

    def count(self, shape: Shape) -> int:
        return self.measure([shape])[0].text.count(self.placeholder)

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        """`whole` at the size that the limits ask for, within their tokens; or else with the fewest that it can have.

        By default the item is scaled down, and the processor takes it as any other of that size.
        """
        fit, fitted = whole.at(*limits.scaled(*limits.resized(*whole[:2]))), modalities()[self.modality].fitted
        return scaled_down(fit, limits.tokens, lambda own: self.tokens(fitted(shape, own))) if limits.tokens else fit

    def decode_fitted(self, decode: Callable[[Any], np.ndarray], shape: Shape) -> np.ndarray:
        """An item as if it were stored in its fitted shape. `decode` takes a request."""
        return decode(self.request(shape))

    def encode(self, decoded: np.ndarray, shape: Shape) -> Any:
        """One item's share of the work, done by a worker."""
        return decoded

    def join(self, samples: list[list[Any]]) -> Any:
        """The encoded items of each sample of a share, as they travel to the trainer."""
        return [item for items in samples for item in items]

    @abstractmethod
    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        """The processor's own tensors, under its own names."""

    def grid_fields(self, shapes: Sequence[Shape]) -> dict[str, np.ndarray]:
        """Those of `finish`'s tensors from which a model derives positions, where the items' shapes tell them."""
        return {}

    @abstractmethod
    def as_arguments(self, texts: list[str], samples: Items, shapes: Shapes) -> dict[str, Any]:
        """Each sample's text and items, as the processor takes them."""

    def as_decoded(self, example: np.ndarray, shape: Shape) -> np.ndarray:
        """An example as its modality would decode it."""
        return example

    def settings(self) -> Any:
        """All that the processor is configured with for this modality, as plain values."""
        return None

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        """An item as the model gets it, in labelled RGB pictures or clips for a person."""
        return []

    def describe(self, shape: Shape) -> str:
        """For a message, as in `an image of 3x4`."""
        return f"{self.modality} of the shape {shape}"


AdapterFactory = Callable[["Family"], MediaAdapter]  # usually an adapter's class


class Family:
    position_type: ClassVar[type | None] = None  # of positions along three axes; None where they are simply counted
    position_models: ClassVar[tuple[str, ...]] = ()  # the model types whose own positions along three axes it gives
    interleaves_sound: ClassVar[bool] = False  # whether it takes a video together with its sound
    why_untuned: ClassVar[str] = "this model has none"  # ends the refusal of what needs a tuned path
    gives_positions = False  # whether the user has written its positions

    def __init__(self, processor: Any, config: LoaderConfig) -> None:
        self.processor, self.config = processor, config  # of which it may read the keys marked `for_family`
        self.adapters: dict[str, MediaAdapter] = {}  # those that have passed their proof
        self.notes: list[str] = []  # for one rank to log

    def offers(self) -> dict[str, list[AdapterFactory]]:
        """For each modality, the adapters to try, best first. The family cannot be used without its first modality."""
        raise NotImplementedError

    @property
    def tuned(self) -> bool:
        return next(iter(self.adapters.values())).tuned

    def positions(self, sequence: TokenSequence) -> np.ndarray | None:
        """None where they are simply counted. Along three axes, text advances all of them together."""
        if self.position_type is None:
            return None
        length, spans = len(sequence.ids), sequence.spans
        positions: np.ndarray = np.empty((3, length), self.position_type)
        done, following = 0, 0.0
        for grid in (grid for span in spans for grid in span.grids):
            positions[:, done : grid.start] = np.arange(grid.start - done) + following
            following, done = following + grid.start - done, grid.start + grid.positions.shape[1]
            positions[:, grid.start : done] = (grid.positions + following)[:, : length - grid.start]
            following += grid.advance
        positions[:, done:] = np.arange(length - done) + following
        return positions

    def overrules_positions(self, sequences: Sequence[TokenSequence]) -> bool:
        """Whether those that transformers' model would derive for these could be wrong."""
        return False

    def likely_layer_types(self) -> list[str]:
        """Of the language model, as far as the processor alone can tell."""
        return []

    @functools.cached_property
    def model_config(self) -> dict[str, Any]:
        """Empty if the processor has no config.json beside it."""
        return read_model_config(self.processor, self.config)


def is_a(processor: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(processor).__mro__)


@contextlib.contextmanager
def refusing(adapter: MediaAdapter, shapes: Sequence[Shape], *others: type[Exception]) -> Iterator[None]:
    """The processor's ValueError for items of these shapes, or one of `others`, makes their row a bad sample."""
    refusals: tuple[type[Exception], ...] = (ValueError, *others)
    try:
        yield
    except refusals as error:
        if is_the_machines(error):
            raise
        noun, shown = modalities()[adapter.modality].noun, ", ".join(map(adapter.describe, shapes))
        raise EveryRankFault(f"{noun} size", f"the processor refuses {shown}: {error}; crop or remove it") from None


def media_fields(output: Any) -> dict[str, torch.Tensor]:
    """What a processor returns beside the fields that run along the text."""
    other = ("input_ids", "attention_mask", "video_metadata")
    return {name: value for name, value in output.items() if name not in other and "token_type" not in name}
