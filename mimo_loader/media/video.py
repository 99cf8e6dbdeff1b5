"""How rows name video. No family takes it, so such rows are refused by name and never trained as text alone."""

import re
from typing import Any

from . import Modality


class Video(Modality):
    name = noun = "video"
    columns = ("videos", "video")
    column_words = "video|movie"
    suffixes = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv")
    signature = re.compile(rb"RIFF....AVI |\x1aE\xdf\xa3|....ftyp(iso|mp4|avc|qt  |M4V)", re.DOTALL)

    def is_decoded(self, value: Any) -> bool:
        """As `datasets` gives it: a decoder."""
        return hasattr(value, "get_frames_at")


MODALITY = Video()
