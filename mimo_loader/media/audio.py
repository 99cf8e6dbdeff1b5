"""How rows name sound. No family takes it, so such rows are refused by name and never trained as text alone."""

import re
from collections.abc import Mapping
from typing import Any

from . import Modality


class Audio(Modality):
    name = noun = "audio"
    columns = ("audios", "audio")
    column_words = "audio|speech|sound|wav|voice"
    suffixes = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus", ".aac", ".wma", ".aiff")
    signature = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|....ftypM4A", re.DOTALL)

    def is_decoded(self, value: Any) -> bool:
        """As `datasets` gives it: samples with their rate, or a decoder."""
        with_rate = isinstance(value, Mapping) and "array" in value and "sampling_rate" in value
        return with_rate or hasattr(value, "get_all_samples")


MODALITY = Audio()
