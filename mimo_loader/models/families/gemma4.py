"""Gemma 4: a clip's tokens follow from its length, so language ranks need not make its features."""

from collections.abc import Callable, Sequence
from typing import Any

from ...text.sequence import Expansion
from ..audio import GeneralAudio
from ..family import Family, MediaAdapter
from .general import General, is_a


def candidates(processor: Any) -> list[type[Family]]:
    return [Gemma4] if is_a(processor, "Gemma4Processor") else []


class Gemma4(General):
    def offers(self) -> list[tuple[str, Callable[[], MediaAdapter]]]:
        return [("audio", lambda: Gemma4Audio(self.processor, self.config)), *super().offers()]


class Gemma4Audio(GeneralAudio):
    def measure_lengths(self, lengths: Sequence[int]) -> list[Expansion]:
        frame, hop, expansions = self.extractor.frame_length, self.extractor.hop_length, []
        for length in lengths:
            count = -(-((length + frame // 2 - frame - 1) // hop + 1) // 4)  # two convolutions halve the frames
            self.check_heard(length, count > 0)
            expansions.append(Expansion(f"{self.processor.boa_token}{self.marker * count}{self.processor.eoa_token}"))
        return expansions
