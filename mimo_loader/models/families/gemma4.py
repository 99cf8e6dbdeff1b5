"""Gemma 4: a clip's tokens follow from its length, so language ranks need not make its features."""

from collections.abc import Sequence
from typing import Any

from ...text.sequence import Expansion
from ..audio import ProcessorAudio
from ..bare_images import general_images
from ..family import AdapterFactory, Family, is_a
from ..video import ProcessorVideo


def family_for(processor: Any) -> type[Family] | None:
    return Gemma4 if is_a(processor, "Gemma4Processor") else None


class Gemma4(Family):
    def offers(self) -> dict[str, list[AdapterFactory]]:
        return {"images": [general_images], "audio": [Gemma4Audio, ProcessorAudio], "video": [ProcessorVideo]}


class Gemma4Audio(ProcessorAudio):
    def measure_lengths(self, lengths: Sequence[int]) -> list[Expansion]:
        frame, hop, expansions = self.extractor.frame_length, self.extractor.hop_length, []
        for length in lengths:
            count = -(-((length + frame // 2 - frame - 1) // hop + 1) // 4)  # two convolutions halve the frames
            self.check_heard(length, count > 0)
            expansions.append(Expansion(f"{self.processor.boa_token}{self.marker * count}{self.processor.eoa_token}"))
        return expansions
