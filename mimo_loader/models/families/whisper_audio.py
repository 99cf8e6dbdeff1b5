"""Qwen2-Audio, and other models' use of Whisper's features. They are made for the clip, and not for a whole window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...device import BatchDevice
from ...media import Shape
from ...text.sequence import Expansion
from ..audio import AudioAdapter, ProcessorAudio
from ..family import AdapterFactory, Family, is_a

_SPARE_HOPS = 4  # of silence after a clip; from there on, every frame is the same


def family_for(processor: Any) -> type[Family] | None:
    return Qwen2Audio if is_a(processor, "Qwen2AudioProcessor") else None


class Qwen2Audio(Family):
    def offers(self) -> dict[str, list[AdapterFactory]]:
        return {"audio": [WhisperAudio, ProcessorAudio]}


class WhisperAudio(AudioAdapter):
    """Its tensors fill the whole window, which Whisper's own encoder needs, unless `pads_less` is set."""

    encoder_key = "whisper"

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.hop: int = self.extractor.hop_length
        if getattr(self.extractor, "dither", 0):
            raise ValueError("its extractor adds random noise")

    def frames_for(self, samples: int) -> int:
        return -(-samples // self.hop)

    def tokens_for(self, frames: int) -> int:
        """After a convolution and a pooling that each halve them."""
        return ((frames - 1) // 2 - 1) // 2 + 1

    def padded(self, samples: int) -> int:
        return min(self.window, (self.frames_for(samples) + _SPARE_HOPS) * self.hop)

    def measure_lengths(self, lengths: Sequence[int]) -> list[Expansion]:
        counts = [self.tokens_for(self.frames_for(length)) for length in lengths]
        for length, count in zip(lengths, counts, strict=True):
            self.check_heard(length, count > 0 and length > self.extractor.n_fft)
        return [Expansion(self.marker * count) for count in counts]

    def encode(self, decoded: np.ndarray, shape: Shape) -> tuple[np.ndarray, int]:
        """Its features, and how many of their frames are the clip's."""
        output = self.extractor(
            decoded, sampling_rate=self.rate, max_length=self.padded(len(decoded)), return_tensors="np"
        )
        return output["input_features"][0], self.frames_for(len(decoded))

    def finish(self, joined: list[tuple[np.ndarray, int]], device: BatchDevice) -> dict[str, torch.Tensor]:
        counts = np.array([count for _, count in joined])
        width = int(counts.max()) if self.pads_less else self.window // self.hop
        result = device.empty((len(joined), len(joined[0][0]), width))
        for (features, _), out in zip(joined, result, strict=True):
            own = device.upload(features)[:, :width]
            out[:, : own.shape[1]] = own
            out[:, own.shape[1] :] = own[:, -1:]
        mask = (np.arange(width) < counts[:, None]).astype(np.int32)
        return {"input_features": result, "feature_attention_mask": device.upload(mask)}
