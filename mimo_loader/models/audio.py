"""What all adapters of sound share: how much is decoded, and how the processor is given it."""

import io
import wave
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import EveryRankFault
from ..media import Shape
from ..media.audio import SoundRequest, samples_at
from ..text.sequence import Expansion
from .by_processor import ByProcessor
from .family import Examples, Family, Items, MediaAdapter, Playable, Shapes

_USUAL_WINDOW = 30  # seconds, for an extractor that does not tell its own


class AudioAdapter(MediaAdapter):
    modality, encoder_key, token_type = "audio", "audio", 3
    examples = Examples(
        proof=([(19_753, 16_000), (8_000, 16_000)], [(100_001, 44_100)]),
        fullest=(8_000, 16_000),
        cheapest=(8_000, 16_000),
        extremes=((8_000, 16_000), (160_000, 16_000)),
    )

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.marker = str(self.processor.audio_token)
        self.extractor, self._cuts = self.processor.feature_extractor, family.config.long_audio == "cut"
        self.rate: int = self.extractor.sampling_rate
        self.window: int = getattr(self.extractor, "n_samples", _USUAL_WINDOW * self.rate)  # it cuts what is longer

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        lengths = [self.request(shape).samples for shape in shapes]
        pairs = zip(shapes, self.measure_lengths(lengths), strict=True)
        return [expansion._replace(is_cut=samples_at(shape, self.rate) > self.window) for shape, expansion in pairs]

    @abstractmethod
    def measure_lengths(self, lengths: Sequence[int]) -> list[Expansion]:
        """For clips of so many samples at the model's rate."""

    def check_heard(self, length: int, has_tokens: bool) -> None:
        if not has_tokens:
            raise EveryRankFault("too short", f"its {length / self.rate:.3f} s of audio give no token; remove the row")

    def request(self, shape: Shape) -> SoundRequest:
        samples = samples_at(shape, self.rate)
        if samples > self.window and not self._cuts:
            raise EveryRankFault(
                "long audio",
                f"the audio lasts {samples / self.rate:.1f} s, and the model hears only {self.window / self.rate:g}; "
                "give a start and an end, or set long_audio='cut'",
            )
        return SoundRequest(self.rate, min(samples, self.window))

    def describe(self, shape: Shape) -> str:
        return f"audio of {shape[0] / shape[1]:.2f} s"

    def as_arguments(self, texts: list[str], samples: Items, shapes: Shapes) -> dict[str, Any]:
        return {"text": texts, "audio": [clip for own in samples for clip in own], "sampling_rate": self.rate}

    def settings(self) -> dict[str, Any]:
        own = {key: value for key, value in self.extractor.to_dict().items() if isinstance(value, int | float | str)}
        return {**own, "cuts": self._cuts}

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        stored = io.BytesIO()
        with wave.open(stored, "wb") as out:
            out.setparams((1, 2, self.rate, 0, "NONE", ""))
            out.writeframes((decoded.clip(-1, 1) * 32767).astype("<i2").tobytes())
        return [(f"{len(decoded) / self.rate:.1f} s at {self.rate} Hz", Playable("audio/wav", stored.getvalue()))]


class ProcessorAudio(AudioAdapter, ByProcessor):
    def measure_lengths(self, lengths: Sequence[int]) -> list[Expansion]:
        expansions = self.measure_blanks(tuple((length, self.rate) for length in lengths))
        for length, expansion in zip(lengths, expansions, strict=True):
            self.check_heard(length, self.marker in expansion.text)
        return expansions

    def stand_in(self, shape: Shape) -> np.ndarray:
        return np.zeros(self.request(shape).samples, np.float32)
